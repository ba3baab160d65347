//! `vttc chat`, on piped input.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use serde_json::json;

use crate::files::assert_refused;
use crate::serve::client::{CHAT, Process, Server, refusal, said, with};
use crate::serve::models::{reciting, tiny};
use crate::support::Sandbox;

fn start(sandbox: &Sandbox, arguments: &str, input: &str) -> Process {
    let mut command = sandbox.command(&format!("chat model.gguf --threads 1 {arguments}"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // It may have refused already.
    _ = child.stdin.as_mut().unwrap().write_all(input.as_bytes());
    Process(child)
}

/// The exit status, standard output and standard error.
fn chat(sandbox: &Sandbox, arguments: &str, input: &str) -> (i32, String, String) {
    let mut process = start(sandbox, arguments, input);
    drop(process.0.stdin.take());
    let status = process.status().code().unwrap();
    let read = |pipe: &mut dyn Read| std::io::read_to_string(pipe).unwrap();
    (status, read(process.0.stdout.as_mut().unwrap()), read(process.0.stderr.as_mut().unwrap()))
}

#[test]
fn turns_build_on_each_other_and_on_the_cache() {
    let sandbox = Sandbox::with_model(&tiny());
    let (status, out, notes) =
        chat(&sandbox, "--system brief -n 6 --stats", "sky\n\nriver\n/clear\nsky\n/exit\nmore\n");

    let server = Server::start(&sandbox, "model.gguf");
    let mut messages = vec![json!({"role": "system", "content": "brief"})];
    let [first, second] = ["sky", "river"].map(|text| {
        messages.push(json!({"role": "user", "content": text}));
        let answer = server.whole(CHAT, &json!({"messages": messages, "max_tokens": 6, "temperature": 0}));
        messages.push(json!({"role": "assistant", "content": answer.text}));
        answer
    });
    assert_eq!((status, out), (0, format!("{0}\n{1}\n{0}\n", first.text, second.text)));
    let numbers = |line: &str| line.split(' ').filter_map(|word| word.parse().ok()).collect();
    let counts: Vec<Vec<u64>> = notes.lines().map(numbers).collect();
    assert_eq!(counts[0], [first.tokens.0, 0, first.tokens.1]);
    assert!(counts[1][0] == second.tokens.0 && counts[1][1] >= first.tokens.0, "{notes}");
}

#[test]
fn a_full_context_is_explained() {
    let (status, out, notes) = chat(&reciting(&[b"!!", b"!!"], None), "--ctx 32", "hi\n/clear\nhi\nmore\n");
    assert_eq!((status, out.lines().count()), (1, 2));
    assert_eq!(notes.matches("the context of 32 tokens is full; start again with /clear").count(), 3, "{notes}");
}

#[test]
fn a_template_that_is_missing_or_fails_is_reported() {
    let (status, _, notes) = chat(&reciting(&[b"Hmm."], Some("")), "", "hi\n");
    assert!(status == 1 && notes.contains("no chat template"), "{notes}");
    let sandbox = reciting(&[b"Hmm."], Some("{% if think is false %}{{ raise_exception('it must') }}{% endif %}hi"));
    assert_eq!(chat(&sandbox, "--switch think=true", "hi").1, "Hmm.\n");
    for off in ["false", "False"] {
        let (status, _, notes) = chat(&sandbox, &format!("--switch think={off}"), "hi");
        assert!(status == 1 && notes.contains("it must"), "{notes}");
    }
    assert!(chat(&sandbox, "--switch tools=[]", "hi").2.contains("sets this variable itself"));
}

#[test]
fn reasoning_that_the_template_opens_is_shown_and_kept_apart() {
    let template = "{% for m in messages[1:2] if m.reasoning_content != 'Hmm.' %}{{ raise_exception('lost') }}\
        {% endfor %}<think>";
    let (status, out, notes) = chat(&reciting(&[b"Hmm.</think>Yes."], Some(template)), "", "hi\nwhy\n");
    assert_eq!((status, out), (0, "<think>Hmm.</think>Yes.\n".repeat(2)), "{notes}");
}

#[test]
fn a_template_cannot_exhaust_the_memory_or_the_stack() {
    let grow = |start: &str, times: u32, step: &str| {
        let body = format!("{{% for i in range({times}) %}}{{% set ns.x = {step} %}}{{% endfor %}}");
        format!("{{% set ns = namespace(x={start}) %}}{body}{{{{ ns.x | string | length }}}}")
    };
    for (template, reason) in [
        // Each needs over 256 MiB, and not so much more as to harm the machine if the limit were lost.
        (grow("'a'", 29, "ns.x ~ ns.x"), "256 MiB"),
        (grow("'a' * 20000", 1, "ns.x | replace('a', ns.x)"), "256 MiB"),
        (grow("'a' * 1000000", 9, "[ns.x, ns.x]"), "256 MiB"),
        (grow("[]", 99_999, "[[[[[[[[ns.x]]]]]]]]"), "it was stopped"),
        (format!("{{{{ a{} }}}}", " + a".repeat(500_000)), "chat template failed"),
        ("{{ 'a' * 2000000 }}".into(), "it wrote 2000000 bytes"),
        ("{{ raise_exception('a' * 2000000) }}".into(), "aaa"),
    ] {
        let message =
            assert_refused(&reciting(&[b"Hmm."], Some(&template)).output("run model.gguf --chat -p a"), &[reason]);
        assert!(message.len() < 2000, "{} bytes", message.len());
    }
}

#[test]
fn a_server_outlives_a_template_that_is_stopped() {
    let template = "{% if greedy %}{{ (['a' * 99000000] * 5) | join | length }}{% endif %}hi";
    let sandbox = reciting(&[b"Hmm."], Some(template));
    let server = Server::start(&sandbox, "model.gguf");
    let request = with(&said("hi"), json!({"temperature": 0}));
    let greedy = with(&request, json!({"chat_template_kwargs": {"greedy": true}}));
    assert!(refusal(server.post(CHAT, greedy), 400).contains("256 MiB"));
    assert_eq!(server.whole(CHAT, &request).text, "Hmm.");
}

#[test]
fn ctrl_c_ends_a_reply_and_sigterm_the_chat() {
    let sandbox = reciting(&[b"!!", b"!!"], None);
    let mut process = start(&sandbox, "--ctx max", "one\ntwo\nthree\nfour\n");
    let mut out = BufReader::new(process.0.stdout.take().unwrap());
    for signal in ["INT", "INT", "TERM"] {
        assert!(out.fill_buf().unwrap().starts_with(b"!!"), "an endless reply has begun");
        process.signal(signal);
        out.read_line(&mut String::new()).unwrap();
    }
    assert_eq!(process.status().code(), Some(1));
    assert_eq!(std::io::read_to_string(out).unwrap(), "");
    assert_eq!(std::io::read_to_string(process.0.stderr.take().unwrap()).unwrap(), "error: interrupted\n");
}
