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
/// The pool leaves each running request one page to grow into, so only replies that outgrow two can exhaust it.
const LONG_REPLY: usize = 300;

/// Prompts of many lengths that share their beginnings, so that caches are reused too.
fn request(kind: usize, long_kinds: usize) -> (&'static str, Value) {
    let (mut random, words) = (Random::new(kind as u64), ["the", "sky", "is", "blue"]);
    let text = Vec::from_iter((0..1 + random.below(20)).map(|_| words[random.below(words.len())])).join(" ");
    let short =
        json!({"max_tokens": 2 + random.below(12), "temperature": random.below(2), "seed": kind, "stop": "e t"});
    let long = json!({"max_tokens": LONG_REPLY, "ignore_eos": true, "stop": null});
    let common = if kind < long_kinds { with(&short, long) } else { short };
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
    assert_load_changes_nothing(&tiny(), 1000, 4096, 0);
}

#[test]
#[ignore = "takes several minutes"]
fn five_thousand_long_requests_get_the_answers_that_they_get_alone() {
    for config in [tiny(), tiny_hybrid()] {
        assert_load_changes_nothing(&config, 5000, 384, 4);
    }
}

/// The pool is a quarter of the slots' contexts. The first `long_kinds` kinds have long replies, and come together.
fn assert_load_changes_nothing(config: &Config, count: usize, context: usize, long_kinds: usize) {
    let sandbox = Sandbox::with_model(config);
    let server =
        Server::start(&sandbox, &format!("model.gguf --batch 8 --ctx {context} --pool {} --cores 4", 2 * context));
    let requests: Vec<_> = (0..KINDS).map(|kind| request(kind, long_kinds)).collect();
    let alone: Vec<_> = requests.iter().map(|(path, request)| server.whole(path, request)).collect();

    let send = |number: usize| {
        // Each comes twice in a row, since recurrent state is not kept for as long as the kinds take to come round.
        let kind = number / 2 % KINDS;
        let ((path, request), expected) = (&requests[kind], &alone[kind]);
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

    let set_aside = server.metric("requests_set_aside_total");
    println!("private memory: {warm} KiB after {WARM_UP} requests, {after} KiB after {count}; {set_aside} set aside");
    // A short context may be full before the server finds its client gone.
    let [dropped, finished] = ["dropped", "finished"].map(|outcome| server.outcomes(outcome));
    assert!(dropped + finished == KINDS + count && (dropped == count / 10 || context < 4000 && dropped > 0));
    assert!(server.metric("cached_tokens_total") > 0);
    // A leak of one connection's 8 KiB buffer in every fourth request after the warm-up would pass this.
    assert!(after <= warm + (count - WARM_UP) * 2);
    assert_eq!(set_aside > 0, long_kinds > 0);
}
