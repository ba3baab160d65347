//! Downloads from a hub on the loopback interface.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use tempfile::TempDir;

#[derive(Default)]
struct State {
    files: BTreeMap<&'static str, &'static str>,
    /// The head of each request, in lower case.
    requests: Vec<String>,
    /// How many more bytes of files get through.
    allowance: Option<usize>,
    /// The answer to everything; an empty one hangs up.
    fixed_answer: Option<&'static str>,
    ignores_ranges: bool,
    /// Sent after each file, unannounced.
    excess: &'static str,
}

impl State {
    /// Like the real hub, it redirects GGUF files to storage, and the others within itself.
    fn answer(&mut self, request: &str, endpoint: &str) -> String {
        self.requests.push(request.to_ascii_lowercase());
        let head = |status: &str, length: usize, more: String| {
            format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n{more}\r\n")
        };
        match self.fixed_answer {
            Some("") => return String::new(),
            Some(status) => return head(status, 0, String::new()),
            None => {}
        }
        let path = request.split(' ').nth(1).unwrap();
        let name = path.strip_prefix("/stored/").or(path.splitn(6, '/').nth(5)).unwrap();
        let Some(content) = self.files.get(name.replace("%20", " ").as_str()) else {
            return head("404 Not Found", 0, String::new());
        };
        let mut hasher = DefaultHasher::new();
        content.hash(&mut hasher);
        let (etag, size) = (format!("etag: \"{:x}\"\r\nx-repo-commit: c0ffee\r\n", hasher.finish()), content.len());
        if !path.starts_with("/stored/") && name.ends_with(".gguf") {
            let more = format!("location: {endpoint}/stored/{name}\r\nx-linked-size: {size}\r\nx-linked-{etag}");
            return head("302 Found", 0, more);
        } else if !path.starts_with("/stored/") {
            return head("307 Temporary Redirect", 0, format!("location: /stored/{name}\r\n"));
        } else if request.starts_with("HEAD") {
            return head("200 OK", size, etag);
        }
        let range = request.split_once("range: bytes=").filter(|_| !self.ignores_ranges);
        let from = range.map_or(0, |(_, range)| range.split_once('-').unwrap().0.parse().unwrap());
        let body = format!("{}{}", &content[from..], self.excess);
        let sent = body.len().min(self.allowance.unwrap_or(usize::MAX));
        self.allowance = self.allowance.map(|left| left - sent);
        let status = if from == 0 { "200 OK" } else { "206 Partial Content" };
        head(status, body.len(), format!("content-range: bytes {from}-{}/{size}\r\n", size - 1)) + &body[..sent]
    }
}

struct Nobody;

impl super::Observer for Nobody {
    fn note(&self, _: std::fmt::Arguments) {}

    fn transfer(&self, _: &str, _: u64) -> Box<dyn Fn(u64)> {
        Box::new(|_| {})
    }
}

struct Hub {
    state: Arc<Mutex<State>>,
    home: TempDir,
    variables: BTreeMap<&'static str, String>,
}

impl Hub {
    fn new(files: &[(&'static str, &'static str)]) -> Hub {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { files: files.iter().copied().collect(), ..State::default() }));
        let home = TempDir::new().unwrap();
        let variables = [("HF_ENDPOINT", endpoint.clone()), ("HF_HOME", home.path().display().to_string())].into();
        let served = state.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let request = lines.collect::<Vec<_>>().join("\n");
                stream.write_all(served.lock().unwrap().answer(&request, &endpoint).as_bytes()).unwrap();
            }
        });
        Hub { state, home, variables }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn resolve(&self, model: &str) -> Result<PathBuf, String> {
        super::resolve_with(model, &|name| self.variables.get(name).cloned(), &Nobody)
            .map_err(|error| format!("{error:#}"))
    }

    fn read(&self, model: &str) -> String {
        fs::read_to_string(self.resolve(model).unwrap()).unwrap()
    }

    #[track_caller]
    fn refuses(&self, model: &str, words: &str) {
        let error = self.resolve(model).unwrap_err();
        assert!(error.contains(words), "{error}");
    }

    fn repository(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--repo")
    }
}

const GGUF: [(&str, &str); 1] = [("m.gguf", "0123456789")];
const MODEL: &str = "hf:owner/repo/m.gguf";

#[test]
fn paths_pass_through_and_wrong_names_are_refused_before_any_request() {
    let hub = Hub::new(&GGUF);
    assert_eq!(hub.resolve("some/model.gguf").unwrap(), PathBuf::from("some/model.gguf"));
    for name in ["hf:", "hf:owner", "hf:owner/..", "hf:owner/repo/../m.gguf", "hf:owner/repo//m.gguf", "hf:a b/c"] {
        hub.refuses(name, "is not of the form");
    }
    assert!(hub.state().requests.is_empty());
}

#[test]
fn a_sharded_checkpoint_lands_in_the_usual_layout() {
    let index = r#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}}"#;
    let wanted = [
        ("config.json", "config"),
        ("tokenizer.json", "tokenizer"),
        ("chat_template.jinja", "template"),
        ("model.safetensors.index.json", index),
        ("one.safetensors", "1"),
        ("two.safetensors", "2"),
    ];
    let hub = Hub::new(&[&wanted[..], &GGUF].concat());
    let folder = hub.resolve("hf:owner/repo").unwrap();
    assert_eq!(folder, hub.repository().join("snapshots/c0ffee"));
    assert_eq!(fs::read_to_string(hub.repository().join("refs/main")).unwrap(), "c0ffee");
    assert_eq!(folder.read_dir().unwrap().count(), wanted.len());
    for (name, content) in wanted {
        assert!(folder.join(name).read_link().unwrap().starts_with("../../blobs"));
        assert_eq!(fs::read_to_string(folder.join(name)).unwrap(), content);
    }
}

#[test]
fn an_index_cannot_name_files_outside_the_repository() {
    let index = ("model.safetensors.index.json", r#"{"weight_map": {"a": "../one.safetensors"}}"#);
    Hub::new(&[("config.json", "c"), ("tokenizer.json", "t"), index])
        .refuses("hf:owner/repo", "outside the repository");
}

#[test]
fn any_part_brings_the_whole_split() {
    let hub = Hub::new(&[("q 4/m-00001-of-00002.gguf", "first"), ("q 4/m-00002-of-00002.gguf", "second")]);
    assert_eq!(hub.read("hf:owner/repo/q 4/m-00002-of-00002.gguf"), "second");
    let first = hub.repository().join("snapshots/c0ffee/q 4/m-00001-of-00002.gguf");
    assert_eq!(fs::read_to_string(first).unwrap(), "first");
}

#[test]
fn an_interrupted_download_shows_nothing_and_resumes() {
    for ignores_ranges in [false, true] {
        let hub = Hub::new(&GGUF);
        hub.state().allowance = Some(4);
        hub.refuses(MODEL, "the download will resume");
        assert!(!hub.repository().join("snapshots").exists() && !hub.repository().join("refs").exists());

        hub.state().allowance = Some(if ignores_ranges { 10 } else { 6 });
        hub.state().ignores_ranges = ignores_ranges;
        assert_eq!(hub.read(MODEL), "0123456789");
        assert_eq!(hub.repository().join("blobs").read_dir().unwrap().count(), 1);
    }
}

#[test]
fn a_file_of_the_wrong_size_is_not_kept() {
    let hub = Hub::new(&GGUF);
    hub.state().excess = "!";
    hub.refuses(MODEL, "more than the 10 bytes");
    hub.state().excess = "";
    assert_eq!(hub.read(MODEL), "0123456789");
}

#[test]
fn cached_files_need_no_download_and_no_network() {
    let mut hub = Hub::new(&GGUF);
    hub.state().fixed_answer = Some("");
    hub.refuses(MODEL, "cannot reach");
    hub.state().fixed_answer = None;
    hub.resolve(MODEL).unwrap();
    hub.state().allowance = Some(0);
    for answer in [None, Some(""), Some("503 Service Unavailable")] {
        hub.state().fixed_answer = answer;
        assert_eq!(hub.read(MODEL), "0123456789");
    }

    hub.state().requests.clear();
    hub.variables.insert("HF_HUB_OFFLINE", "1".into());
    assert_eq!(hub.read(MODEL), "0123456789");
    hub.refuses("hf:owner/repo/other.gguf", "HF_HUB_OFFLINE is set: other.gguf has not been downloaded");
    assert!(hub.state().requests.is_empty());
}

#[test]
fn refusals_say_what_to_do() {
    let hub = Hub::new(&GGUF);
    hub.refuses("hf:owner/repo/M.gguf", "no M.gguf in it");
    hub.refuses("hf:owner/repo", "name one: hf:OWNER/REPO/FILE.gguf");
    for (answer, words) in [
        ("401 Unauthorized\r\nx-error-code: GatedRepo", "gated: accept its terms"),
        ("401 Unauthorized", "does not exist, or is private"),
        ("200 OK\r\nx-repo-commit: ../up\r\netag: abc", "check HF_ENDPOINT"),
    ] {
        hub.state().fixed_answer = Some(answer);
        hub.refuses(MODEL, words);
    }
}

#[test]
fn the_token_comes_from_its_variable_or_else_its_file() {
    let mut hub = Hub::new(&GGUF);
    let sent = |hub: &Hub, token: &str| {
        hub.state().requests.clear();
        hub.resolve(MODEL).unwrap();
        hub.state().requests[0].lines().any(|line| line == format!("authorization: bearer {token}"))
    };
    fs::write(hub.home.path().join("token"), "stored\n").unwrap();
    assert!(sent(&hub, "stored"));
    hub.variables.insert("HF_TOKEN", "given".into());
    assert!(sent(&hub, "given"));
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let order = [
        ("HF_HUB_CACHE", "/v"),
        ("HF_HOME", "/v/hub"),
        ("XDG_CACHE_HOME", "/v/huggingface/hub"),
        ("HOME", "/v/.cache/huggingface/hub"),
    ];
    for (first, (_, cache)) in order.iter().enumerate() {
        let variable = |name: &str| order[first..].iter().any(|(set, _)| *set == name).then(|| "/v".into());
        assert_eq!(super::Settings::read(&variable).unwrap().cache, PathBuf::from(cache));
    }
}
