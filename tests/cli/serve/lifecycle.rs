//! Clients that wait, leave or stall, a device that fails, and signals.

use std::io::Write;

use serde_json::{Value, json};
use vttc_plan::{Plan, PlanWriter};

use super::client::{Answer, COMPLETIONS, Server, eventually, refusal, with};
use super::models::{CONTEXT, reciting, tiny};
use crate::support::Sandbox;

fn lasting(tokens: usize) -> Value {
    json!({"prompt": "river", "max_tokens": tokens, "ignore_eos": true, "temperature": 0})
}

#[test]
fn a_full_queue_refuses_and_a_dropped_client_makes_room() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf --ctx max --queue 1");
    for stream in [false, true] {
        let endless = with(&lasting(CONTEXT), json!({"stream": stream}));
        let running = server.open(COMPLETIONS, &endless);
        server.await_load(1, 0);
        let waiting = server.open(COMPLETIONS, &endless);
        server.await_load(1, 1);
        let response = server.post(COMPLETIONS, &endless);
        assert_eq!(response.headers()["retry-after"], "1");
        refusal(response, 429);

        drop(waiting);
        server.await_load(1, 0);
        let next = server.events(COMPLETIONS, &lasting(3));
        drop(running);
        assert_eq!(Answer::of_stream(next).tokens.1, 3);
    }
    assert_eq!(["dropped", "queue_full", "finished"].map(|outcome| server.outcomes(outcome)), [4, 2, 2]);
}

#[test]
fn a_client_that_does_not_read_holds_nobody_up() {
    // 8 MB, where Linux buffers at most 4 for a socket's writer.
    let (word, tokens) = ("long".repeat(512), 4000);
    let server = Server::start(&reciting(&[word.as_bytes(); 2], None), "model.gguf --batch 1");
    let stalled = server.events(COMPLETIONS, &lasting(tokens));
    assert_eq!(server.whole(COMPLETIONS, &lasting(1)).text, word);
    assert_eq!(server.outcomes("finished"), 2);
    assert!(Answer::of_stream(stalled).text == word.repeat(tokens));
}

#[test]
fn a_signal_drains() {
    let sandbox = Sandbox::with_model(&tiny());
    for signal in ["TERM", "INT"] {
        let mut server = Server::start(&sandbox, "model.gguf --ctx max");
        let expected = server.whole(COMPLETIONS, &lasting(20));
        let running = server.events(COMPLETIONS, &lasting(CONTEXT));
        let waiting = server.events(COMPLETIONS, &lasting(20));
        server.process.signal(signal);
        eventually("/health turns bad", || server.get("/health").status() == 503);
        assert!(refusal(server.post(COMPLETIONS, lasting(1)), 503).contains("shutting down"));
        // Long enough for a server that did not wait to have gone.
        std::thread::sleep(std::time::Duration::from_millis(250));
        server.await_load(1, 1);
        drop(running);
        assert_eq!(Answer::of_stream(waiting), expected);
        assert!(server.process.status().success());
    }
}

#[test]
fn a_failed_device_ends_open_requests_and_turns_health_bad() {
    let sandbox = Sandbox::with_model(&tiny());
    sandbox.ok("compile model.gguf -o good.plan --ctx 64 --cores 2");
    // The checker does not read machine code, so this plan loads, and faults when it starts.
    let plan = Plan::open(&sandbox.path("good.plan")).unwrap();
    let mut sections = plan.sections.clone();
    sections.code.fill(0xff);
    let mut writer = PlanWriter::new(std::fs::File::create(sandbox.path("bad.plan")).unwrap(), &sections).unwrap();
    writer.write_all(plan.data().unwrap()).unwrap();
    writer.finish().unwrap();

    for stream in [false, true] {
        let mut server = Server::start(&sandbox, "bad.plan --device emu");
        assert_eq!((server.get("/health").status().as_u16(), server.metric("healthy")), (200, 1));
        let message = if stream {
            let events: Vec<_> = server.events(COMPLETIONS, &lasting(5)).collect();
            assert_eq!(events.len(), 1, "{events:?}");
            serde_json::from_str::<Value>(&events[0]).unwrap()["error"]["message"].as_str().unwrap().into()
        } else {
            refusal(server.post(COMPLETIONS, lasting(5)), 503)
        };
        assert!(message.contains("the device failed"), "{message}");
        assert_eq!(refusal(server.get("/health"), 503), message);
        assert_eq!(refusal(server.post(COMPLETIONS, lasting(5)), 503), message);
        assert_eq!((server.metric("healthy"), server.outcomes("failed")), (0, 1));
        server.process.signal("TERM");
        assert_eq!(server.process.status().code(), Some(1));
    }
}
