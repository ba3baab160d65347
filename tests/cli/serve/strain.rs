//! Connections that are silent, half closed or from other sites, a lack of resources, and a plan that is written over.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Command;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};

use super::client::{Answer, CHAT, COMPLETIONS, PATIENCE, Server, eventually, refusal, said, with};
use super::models::{CONTEXT, reciting, tiny};
use crate::support::Sandbox;

fn lasting(tokens: usize) -> Value {
    json!({"prompt": "river", "max_tokens": tokens, "ignore_eos": true, "temperature": 0})
}

fn send(server: &Server, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(&server.address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).and_then(|()| stream.write_all(bytes)).unwrap();
    stream
}

fn head(length: usize) -> String {
    format!("POST {COMPLETIONS} HTTP/1.1\r\nHost: here\r\nContent-Length: {length}\r\n\r\n")
}

/// All until the server closes the connection.
fn rest(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn silent_connections_make_room_for_others() {
    let (sandbox, mut shell) = (Sandbox::with_model(&tiny()), Command::new("sh"));
    let script = "ulimit -n 128 && exec \"$0\" serve model.gguf --port 0 --threads 1 --ctx max";
    let server = Server::of(shell.current_dir(sandbox.path("")).args(["-c", script, env!("CARGO_BIN_EXE_vttc")]));
    let running = server.open(COMPLETIONS, &lasting(CONTEXT));
    server.await_load(1, 0);
    let waiting = server.events(COMPLETIONS, &lasting(3));

    let starts = [String::new(), "POST /v1/comp".into(), head(100) + "{", "GET /health HTTP/1.1\r\n\r\n".into()];
    let mut silent: Vec<_> = (0..300).map(|index| send(&server, starts[index % 4].as_bytes())).collect();
    assert_eq!(server.get("/health").status(), 200);
    // A server that had only timed the first ones out would have answered this one with a 408.
    assert_eq!(rest(silent.swap_remove(2)), "");
    server.await_load(1, 1);
    drop(running);
    assert_eq!(Answer::of_stream(waiting).tokens.1, 3);
    assert_eq!(server.whole(CHAT, &with(&said("hi"), json!({"max_tokens": 1}))).tokens.1, 1);
}

#[test]
fn silent_connections_time_out() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf");
    let starts = [String::new(), "POST /v1/comp".into(), head(100) + "{", "GET /health HTTP/1.1\r\n\r\n".into()];
    let answers = starts.map(|start| send(&server, start.as_bytes())).map(rest);
    assert_eq!(
        answers.map(|answer| answer.split(' ').nth(1).map(String::from)),
        [None, None, Some("408".into()), Some("200".into())]
    );
}

#[test]
fn large_bodies_are_bounded_in_total_and_shut_no_small_one_out() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf");
    let unfinished = head(8 << 20) + &" ".repeat((8 << 20) - 1);
    let streams: Vec<_> = (0..17).map(|_| send(&server, unfinished.as_bytes())).collect();
    streams.iter().for_each(|stream| stream.set_nonblocking(true).unwrap());
    let status = |stream: &TcpStream| {
        let mut start = [0; 12];
        stream.peek(&mut start).ok().map(|_| start)
    };
    eventually("one is refused", || streams.iter().any(|stream| status(stream).is_some()));
    assert_eq!(streams.iter().find_map(status), Some(*b"HTTP/1.1 503"));
    assert_eq!(server.whole(COMPLETIONS, &lasting(1)).tokens.1, 1);
    drop(streams);
    let large = lasting(1).to_string() + &" ".repeat(8_000_000);
    eventually("there is room again", || server.post(COMPLETIONS, &large).status() == 200);
}

#[test]
fn a_lack_of_descriptors_is_the_servers_fault() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf");
    assert_eq!(rest(send(&server, b"GET /health HTTP/1.0\r\n\r\n")).split(' ').nth(1), Some("200"));
    let process = server.process.0.id();
    // Room for the connection, but not for the pipes to the template's process.
    let most = Some(fs::read_dir(format!("/proc/{process}/fd")).unwrap().count() as u64 + 2);
    prlimit(Pid::from_raw(process as i32), Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    assert!(refusal(server.post(CHAT, said("hi")), 500).contains("Too many open files"));
}

#[test]
fn a_half_closed_request_is_answered() {
    let server = Server::start(&reciting(&[b"Yes", b"Yes"], None), "model.gguf --ctx max");
    let running = server.open(COMPLETIONS, &lasting(CONTEXT));
    server.await_load(1, 0);
    let streams = [false, true].map(|stream| server.open(COMPLETIONS, &with(&lasting(1), json!({"stream": stream}))));
    streams.iter().for_each(|stream| stream.shutdown(Shutdown::Write).unwrap());
    // The server has doubted that the first client is there, and has sent it a byte.
    streams[0].peek(&mut [0]).unwrap();
    server.await_load(1, 2);
    drop(running);
    for answer in streams.map(rest) {
        assert!(answer.starts_with("HTTP/1.1 200 OK\r\n") && answer.contains(r#""text":"Yes""#), "{answer}");
    }
}

#[test]
fn a_client_that_has_read_all_and_left_loses_its_place_in_the_queue() {
    let server = Server::start(&Sandbox::with_model(&tiny()), "model.gguf --ctx max");
    let _running = server.open(COMPLETIONS, &lasting(CONTEXT));
    server.await_load(1, 0);
    let waiting = server.events(COMPLETIONS, &lasting(1));
    server.await_load(1, 1);
    drop(waiting);
    server.await_load(1, 0);
    assert_eq!((server.outcomes("dropped"), server.outcomes("finished")), (1, 0));
}

#[test]
fn only_named_sites_may_call() {
    let sandbox = Sandbox::with_model(&tiny());
    let server = Server::start(&sandbox, "model.gguf --api-key k --allow-origin HTTPS://App.example:443/");
    let ask = |method: &str, headers: &[(&str, &str)]| {
        let (path, body) =
            if method == "GET" { ("/v1/models", String::new()) } else { (COMPLETIONS, lasting(1).to_string()) };
        let mut request = ureq::http::Request::builder().method(method).uri(server.url(path));
        for (name, value) in headers.iter().chain((method != "OPTIONS").then_some(&("x-api-key", "k"))) {
            request = request.header(*name, *value);
        }
        match method {
            "POST" => server.agent.run(request.body(body).unwrap()).unwrap(),
            _ => server.agent.run(request.body(()).unwrap()).unwrap(),
        }
    };
    let (own, named, other) = (server.url(""), ("origin", "https://app.example"), ("origin", "https://other.example"));
    let site = |site| ("sec-fetch-site", site);
    for (headers, status) in [
        (&[][..], 200),
        (&[("origin", &*own)], 200),
        (&[named, site("cross-site")], 200),
        (&[other, site("same-origin")], 200),
        (&[other, ("x-forwarded-host", "other.example")], 200),
        (&[other], 403),
        (&[("origin", "null")], 403),
        (&[other, site("same-site")], 403),
        (&[site("cross-site")], 403),
    ] {
        assert_eq!(["GET", "POST"].map(|method| ask(method, headers).status().as_u16()), [status; 2], "{headers:?}");
    }
    let link = [site("cross-site"), ("sec-fetch-mode", "navigate")];
    assert_eq!(["GET", "POST"].map(|method| ask(method, &link).status().as_u16()), [200, 403]);

    let wish = [("access-control-request-method", "POST"), ("access-control-request-headers", "authorization")];
    assert!(refusal(ask("OPTIONS", &[other, wish[0]]), 403).contains("--allow-origin"));
    let preflight = ask("OPTIONS", &[named, wish[0], wish[1]]);
    assert!(preflight.status() == 200 && preflight.headers()["access-control-allow-headers"] == "authorization");
    for response in [preflight, ask("POST", &[named])] {
        assert_eq!(response.headers()["access-control-allow-origin"], named.1);
    }
}

#[test]
fn a_plan_that_is_written_over_fails_the_server_and_one_that_is_renamed_over_does_not() {
    let sandbox = reciting(&[b"Yes", b"Yes"], None);
    let (plan, compile) = (sandbox.path("plan.bin"), "compile model.gguf -o plan.bin --ctx max");
    sandbox.ok(compile);
    let server = Server::start(&sandbox, "plan.bin");
    sandbox.ok(compile);
    assert_eq!(server.whole(COMPLETIONS, &lasting(1)).text, "Yes");

    let bytes = fs::read(&plan).unwrap();
    for truncates in [true, false] {
        fs::write(&plan, &bytes).unwrap();
        let mut server = Server::start(&sandbox, "plan.bin");
        let mut events = server.events(COMPLETIONS, &lasting(CONTEXT));
        events.next().unwrap();
        let mut file = fs::File::options().write(true).truncate(truncates).open(&plan).unwrap();
        file.write_all(&vec![0; if truncates { 0 } else { bytes.len() }]).unwrap();

        let mut events: Vec<Value> = events.map(|event| event.parse().unwrap()).collect();
        let message = events.pop().unwrap()["error"]["message"].take();
        assert!(message.as_str().unwrap().contains("plan.bin has changed"), "{message}");
        assert!(events.iter().all(|event| event["choices"][0]["text"] == "Yes"));
        assert_eq!(refusal(server.get("/health"), 503), message);
        server.process.signal("TERM");
        assert_eq!(server.process.status().code(), Some(1));
    }
}
