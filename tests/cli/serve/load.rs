//! Many clients at once change no answer, and leave nothing behind.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use vttc_testkit::{Config, Random};

use super::client::{Answer, CHAT, COMPLETIONS, Server, said, with};
use super::models::{tiny, tiny_hybrid};
use crate::support::Sandbox;

const CLIENTS: usize = 32;
/// Prime, so that each kind of request comes streamed, whole and dropped.
const KINDS: usize = 97;
const WARM_UP: usize = 300;

/// Prompts of many lengths that share their beginnings, so that caches are reused too.
fn request(kind: usize, longest_reply: usize) -> (&'static str, Value) {
    let (mut random, words) = (Random::new(kind as u64), ["the", "sky", "is", "blue"]);
    let text = Vec::from_iter((0..1 + random.below(20)).map(|_| words[random.below(words.len())])).join(" ");
    let common = json!({"max_tokens": 2 + random.below(longest_reply), "temperature": random.below(2), "seed": kind, "stop": "e t"});
    match kind % 2 {
        0 => (CHAT, with(&with(&common, said(&text)), json!({"logprobs": true, "top_logprobs": 2}))),
        _ => (COMPLETIONS, with(&common, json!({"prompt": text, "logprobs": 1}))),
    }
}

fn private_kib(server: &Server) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.0.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn a_thousand_requests_get_the_answers_that_they_get_alone() {
    assert_load_changes_nothing(&tiny(), 1000, 4096, 12);
}

#[test]
#[ignore = "takes several minutes"]
fn five_thousand_long_requests_get_the_answers_that_they_get_alone() {
    for config in [tiny(), tiny_hybrid()] {
        assert!(assert_load_changes_nothing(&config, 5000, 384, 200).metric("requests_set_aside_total") > 0);
    }
}

/// The pool is a quarter of the slots' contexts.
fn assert_load_changes_nothing(config: &Config, count: usize, context: usize, longest_reply: usize) -> Server {
    let sandbox = Sandbox::with_model(config);
    let server =
        Server::start(&sandbox, &format!("model.gguf --batch 8 --ctx {context} --pool {} --cores 4", 2 * context));
    let requests: Vec<_> = (0..KINDS).map(|kind| request(kind, longest_reply)).collect();
    let alone: Vec<_> = requests.iter().map(|(path, request)| server.whole(path, request)).collect();

    let send = |number: usize| {
        let ((path, request), expected) = (&requests[number % KINDS], &alone[number % KINDS]);
        if number % 10 == 9 {
            let endless = with(request, json!({"max_tokens": 4000, "ignore_eos": true, "stop": null}));
            assert_eq!(server.events(path, &endless).take(3).count(), 3);
        } else if number.is_multiple_of(3) {
            assert_eq!(server.whole(path, request), *expected, "{request}");
        } else {
            assert_eq!(Answer::of_stream(server.events(path, request)), *expected, "{request}");
        }
    };
    let [warm, after] = [0..WARM_UP, WARM_UP..count].map(|numbers| {
        let next = AtomicUsize::new(numbers.start);
        let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|number| numbers.contains(number));
        std::thread::scope(|scope| {
            for _ in 0..CLIENTS {
                scope.spawn(|| std::iter::from_fn(take).for_each(send));
            }
        });
        server.await_load(0, 0);
        private_kib(&server)
    });

    println!("private memory: {warm} KiB after {WARM_UP} requests, {after} KiB after {count}");
    // A short context may be full before the server finds its client gone.
    let [dropped, finished] = ["dropped", "finished"].map(|outcome| server.outcomes(outcome));
    assert!(dropped + finished == KINDS + count && (dropped == count / 10 || context < 4000 && dropped > 0));
    assert!(server.metric("cached_tokens_total") > 0);
    // A leak of one connection's 8 KiB buffer in every fourth request after the warm-up would pass this.
    assert!(after <= warm + (count - WARM_UP) * 2);
    server
}
