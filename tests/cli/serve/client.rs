//! A server of the test's own on loopback, and a client for it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use ureq::http::Response;
use ureq::{Agent, Body};

use crate::support::Sandbox;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
/// Only there so that a broken server cannot hang a test.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A child that does not outlive its test.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, name: &str) {
        assert!(Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.0.id())).status().unwrap().success());
    }

    pub fn status(&mut self) -> ExitStatus {
        eventually("the process ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let pause = Duration::from_millis(5);
    for _ in 0..PATIENCE.as_millis() / pause.as_millis() {
        if holds() {
            return;
        }
        std::thread::sleep(pause);
    }
    panic!("waited in vain until {what}");
}

pub struct Server {
    pub process: Process,
    pub address: String,
    pub agent: Agent,
}

impl Server {
    pub fn start(sandbox: &Sandbox, arguments: &str) -> Server {
        Server::of(&mut sandbox.command(&format!("serve --port 0 --threads 1 {arguments}")))
    }

    pub fn of(command: &mut Command) -> Server {
        let mut process = Process(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
        let mut line = String::new();
        BufReader::new(process.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let Some(address) = line.trim().strip_prefix("listening on http://") else {
            panic!("no server: {}", std::io::read_to_string(process.0.stderr.take().unwrap()).unwrap());
        };
        assert!(address.starts_with("127.0.0.1:"), "{address}");
        let config = Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE));
        Server { process, address: address.into(), agent: config.max_idle_connections(0).build().into() }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn get(&self, path: &str) -> Response<Body> {
        self.agent.get(self.url(path)).call().unwrap()
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Response<Body> {
        self.agent.post(self.url(path)).content_type("application/json").send(body.to_string()).unwrap()
    }

    /// Sends a request and reads nothing.
    pub fn open(&self, path: &str, request: &Value) -> TcpStream {
        let (mut stream, body) = (TcpStream::connect(&self.address).unwrap(), request.to_string());
        let head = format!("POST {path} HTTP/1.1\r\nHost: {}\r\nContent-Length: {}\r\n\r\n", self.address, body.len());
        stream.write_all((head + &body).as_bytes()).unwrap();
        stream
    }

    pub fn metric(&self, name: &str) -> usize {
        let (text, start) = (self.get("/metrics").into_body().read_to_string().unwrap(), format!("vttc_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap()
    }

    pub fn outcomes(&self, outcome: &str) -> usize {
        self.metric(&format!("requests_total{{outcome=\"{outcome}\"}}"))
    }

    pub fn await_load(&self, running: usize, waiting: usize) {
        eventually(&format!("{running} run and {waiting} wait"), || {
            (self.metric("requests_running"), self.metric("requests_waiting")) == (running, waiting)
        });
    }

    pub fn whole(&self, path: &str, request: &Value) -> Answer {
        let response = self.post(path, request);
        let (status, body) = (response.status(), json_of(response));
        assert_eq!(status, 200, "{body}");
        Answer::gather([body])
    }

    /// The data of each event. The request is under way when this returns.
    pub fn events(&self, path: &str, request: &Value) -> impl Iterator<Item = String> + use<> {
        let response =
            self.post(path, with(request, json!({"stream": true, "stream_options": {"include_usage": true}})));
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let lines = BufReader::new(response.into_body().into_reader()).lines();
        lines.filter_map(|line| line.unwrap().strip_prefix("data: ").map(String::from))
    }

    /// The answer, which must be the same streamed and whole.
    pub fn both(&self, path: &str, request: &Value) -> Answer {
        let whole = self.whole(path, request);
        assert_eq!(Answer::of_stream(self.events(path, request)), whole, "{request}");
        whole
    }
}

/// All of a response that must not depend on how or when it was served.
#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub text: String,
    pub reasoning: String,
    /// Names and arguments.
    pub calls: Vec<(String, String)>,
    /// An entry for each token: the chat route's own, or the completions route's token, logprob, top and offset.
    pub logprobs: Vec<Value>,
    pub finish: String,
    /// Of the prompt and of the completion.
    pub tokens: (u64, u64),
}

impl Answer {
    pub fn of_stream(events: impl Iterator<Item = String>) -> Answer {
        let mut events: Vec<_> = events.collect();
        assert_eq!(events.pop().unwrap(), "[DONE]");
        Answer::gather(events.iter().map(|event| serde_json::from_str(event).unwrap()))
    }

    fn gather(bodies: impl IntoIterator<Item = Value>) -> Answer {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let mut answer = Answer::default();
        for body in bodies {
            let (choice, usage) = (&body["choices"][0], &body["usage"]);
            let message = choice.get("delta").unwrap_or(&choice["message"]);
            answer.text += &text(choice.get("text").unwrap_or(&message["content"]));
            answer.reasoning += &text(&message["reasoning_content"]);
            answer.finish += &text(&choice["finish_reason"]);
            for call in list(&message["tool_calls"]) {
                assert!(choice.get("delta").is_none() || call["index"] == answer.calls.len(), "{call}");
                answer.calls.push((text(&call["function"]["name"]), text(&call["function"]["arguments"])));
            }
            let logprobs = &choice["logprobs"];
            answer.logprobs.extend(list(&logprobs["content"]));
            answer.logprobs.extend((0..list(&logprobs["tokens"]).len()).map(|index| {
                json!(["tokens", "token_logprobs", "top_logprobs", "text_offset"].map(|key| &logprobs[key][index]))
            }));
            if let Some(prompt) = usage["prompt_tokens"].as_u64() {
                answer.tokens = (prompt, usage["completion_tokens"].as_u64().unwrap());
            }
        }
        answer
    }
}

pub fn json_of(response: Response<Body>) -> Value {
    serde_json::from_str(&response.into_body().read_to_string().unwrap()).unwrap()
}

/// The message of an error that must have this status, and OpenAI's shape.
pub fn refusal(response: Response<Body>, status: u16) -> String {
    let (found, body) = (response.status(), json_of(response));
    assert_eq!(found, status, "{body}");
    let keys: Vec<_> = body["error"].as_object().unwrap().keys().collect();
    assert_eq!(keys, ["message", "type", "param", "code"]);
    body["error"]["message"].as_str().unwrap().into()
}

pub fn with(request: &Value, more: Value) -> Value {
    let mut request = request.clone();
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

pub fn said(text: &str) -> Value {
    json!({"messages": [{"role": "user", "content": text}]})
}
