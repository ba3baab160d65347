//! After two bytes that are not read, an input is a model's name and what a hub on loopback answers, in order. The
//! client may fail, but must not panic, hang, write outside its cache or pass on what steers a terminal.
#![no_main]

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::{LazyLock, Mutex};

use serde_json::{Value, json};
use tempfile::TempDir;
use vttc_hub::{Found, Observer};

/// JSON is padded, so that it can change and still have the length that an earlier answer gave.
const INDEX_BYTES: usize = 200;

static ANSWERS: Mutex<VecDeque<Value>> = Mutex::new(VecDeque::new());
static HOME: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

/// With these in place of the C library's, the pauses between retries take no time.
#[unsafe(no_mangle)]
extern "C" fn nanosleep() -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn clock_nanosleep() -> i32 {
    0
}

fn start_hub() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let variables = [
        ("HF_ENDPOINT", format!("http://{address}")),
        ("HF_HUB_CACHE", HOME.path().join("hub").display().to_string()),
        ("HF_HUB_OFFLINE", "0".into()),
        ("HF_TOKEN", "none".into()),
    ];
    // SAFETY: there is no other thread yet.
    variables.into_iter().for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
            let answer = ANSWERS.lock().unwrap().pop_front().unwrap_or(json!({"status": 404}));
            _ = stream.write_all(http(&answer, &address).as_bytes());
        }
    });
}

/// Its `status` and its `body`, with its other fields as headers.
fn http(answer: &Value, address: &str) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let mut head = format!("HTTP/1.1 {} \r\nconnection: close\r\n", answer["status"].as_u64().unwrap_or(200));
    for (name, value) in answer.as_object().into_iter().flatten().filter(|(name, _)| *name != "body") {
        let value = text(value).replace(char::is_control, "");
        // In each of its forms, a redirect leads back to this hub and nowhere else.
        let starts = [format!("http://{address}/"), format!("//{address}/"), "/r/".into(), "r/".into()];
        let start = if name == "location" { &starts[value.len() % starts.len()] } else { "" };
        if !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-') {
            head += &format!("{name}: {start}{value}\r\n");
        }
    }
    let padding = " ".repeat(if answer["body"].is_object() { INDEX_BYTES } else { 0 });
    format!("{head}\r\n{}{padding}", answer.get("body").map(text).unwrap_or_default())
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let file = |etag: &str, size: usize| json!({"x-repo-commit": "c0", "etag": etag, "content-length": size});
    let large =
        json!({"status": 302, "location": "s", "x-repo-commit": "c0", "x-linked-etag": "\"e\"", "x-linked-size": 4});
    let (body, none, moved) =
        (json!({"body": "GGUF"}), json!({"status": 404}), json!({"status": 307, "location": "a?b"}));
    let names =
        ["m-Q4_0.gguf", "m-UD-Q4_0.gguf", "d/m-F16-00001-of-00002.gguf", "d/m-F16-00002-of-00002.gguf", "mmproj.gguf"];
    let listing = json!({"body": {"sha": "c0", "siblings": names.map(|name| json!({"rfilename": name}))}});
    let limited = json!({"status": 429, "ratelimit": "\"api\";r=0;t=5", "retry-after": 1});
    let (cut, rest) = (
        json!({"content-length": 4, "body": "GG"}),
        json!({"status": 206, "content-range": "bytes 2-3/4", "body": "UF"}),
    );
    let (index, empty) = (json!({"body": {"weight_map": {"a": "s.safetensors"}}}), json!({"body": {}}));
    let hashed = file("9e26dfeeb6e641a33dae4961196235bdb965b21b", 2);
    let (small, listed) = (file("t", 2), file("i", INDEX_BYTES));
    let checkpoint =
        json!([hashed, hashed, small, none, none, none, none, none, listed, index, large, empty, empty, body]);
    let inputs = [
        ("hf:o/r/m.gguf", json!([moved, large, large, limited, moved, cut, rest]), true),
        ("hf:o/r@refs/pr/1:f16", json!([listing, large, file("W/\"f\"", 4), body, body]), true),
        ("hf:o/r", checkpoint, true),
        ("hf:o/r", json!([none, listing]), true),
        ("hf://o/r@a%2Fb:Q4_0", json!([{"status": 503}, listing, {"status": 403, "x-error-code": "GatedRepo"}]), false),
    ];
    inputs.into_iter().map(|(name, answers, ends_well)| {
        let input = json!({"name": name, "answers": answers});
        assert_eq!(fetch(&input), ends_well, "{input}");
        format!("  {input}").into_bytes()
    })
}

struct Terminal;

impl Observer for Terminal {
    fn note(&self, message: std::fmt::Arguments) {
        vttc_fuzz::assert_printable(&message.to_string());
    }

    fn progress(&self, what: &str, _: u64) -> Box<dyn Fn(u64)> {
        self.note(format_args!("{what}"));
        Box::new(|_| {})
    }
}

/// Whether it ends well. The second try meets what the first has left in the cache.
fn fetch(input: &Value) -> bool {
    let name = input["name"].as_str().unwrap_or_default().replace(char::is_control, "");
    *ANSWERS.lock().unwrap() = input["answers"].as_array().cloned().unwrap_or_default().into();
    let attempt = || match vttc_hub::find(&name, &Terminal)? {
        Found::Choices(names) => Ok(names.concat()),
        Found::Model(mut model) => {
            model.bytes();
            model.outline(&vttc_frontend::holds_header, &Terminal)?;
            model.download(&Terminal).map(|path| path.display().to_string())
        }
    };
    let outcomes = [attempt(), attempt()];
    for outcome in &outcomes {
        Terminal.note(format_args!("{}", outcome.as_ref().map_or_else(|error| format!("{error:#}"), String::clone)));
    }
    _ = std::fs::remove_dir_all(HOME.path().join("hub"));
    assert!(HOME.path().read_dir().unwrap().next().is_none(), "something is outside the cache");
    outcomes[0].is_ok()
}

vttc_fuzz::mutate_json!("hub/src");

libfuzzer_sys::fuzz_target!(
    init: {
        start_hub();
        vttc_fuzz::seed("hub", seeds());
    },
    |input: &[u8]| {
        if let Some(input) = input.get(2..).and_then(|json| serde_json::from_slice(json).ok()) {
            fetch(&input);
        }
    }
);
