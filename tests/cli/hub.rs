//! `hf:` models, from a hub of the test's own.

mod mock;

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Output;

use serde_json::{Value, json};
use vttc_ir::Encoding;
use vttc_testkit::{Config, Gguf, Tensor};

use self::mock::{COMMIT, Fault, Hub};
use crate::files::{answer, assert_refused, small};
use crate::support::Sandbox;

const MODEL: &str = "hf:owner/repo/m-Q8_0.gguf";
const NEXT_COMMIT: &str = "0123456789012345678901234567890123456789";
const BUSY: Fault = Fault::Status("503 Service Unavailable\r\nretry-after: 0");
/// What the first request for a header asks for.
const FIRST_PIECE: u64 = 64 << 10;

/// A hub that has the sandbox's `model.gguf` as [`MODEL`], and an empty cache.
struct User {
    hub: Hub,
    sandbox: Sandbox,
    variables: Vec<(&'static str, &'static str)>,
}

impl User {
    fn new() -> User {
        let user = User { hub: Hub::new(), sandbox: Sandbox::with_model(&small("llama-f32")), variables: Vec::new() };
        user.hub.add("m-Q8_0.gguf", user.local_bytes());
        assert!(user.local_bytes().len() as u64 > FIRST_PIECE + 10_000);
        user
    }

    fn local_bytes(&self) -> Vec<u8> {
        fs::read(self.sandbox.path("model.gguf")).unwrap()
    }

    fn output(&self, arguments: &str) -> Output {
        let mut command = self.sandbox.command(arguments);
        command.env_clear().env("HOME", self.sandbox.path("")).env("HF_HOME", "~/home");
        command.env("HF_ENDPOINT", self.hub.endpoint()).envs(self.variables.clone()).output().unwrap()
    }

    #[track_caller]
    fn ok(&self, arguments: &str) -> String {
        let output = self.output(arguments);
        assert!(output.status.success(), "vttc {arguments}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{arguments} --json"))).unwrap()
    }

    #[track_caller]
    fn refused(&self, model: &str, words: &[&str]) -> String {
        assert_refused(&self.output(&format!("compile {model} -o plan.bin")), words)
    }

    /// The hub's model answers as the local one does.
    #[track_caller]
    fn runs(&self, model: &str, local: &str) {
        let runs = self.json(&format!("run {model} -p Once -n 3 --ignore-eos --threads 1"))["runs"].take();
        assert_eq!(runs, answer(&self.sandbox, local));
    }

    fn cache(&self, path: &str) -> PathBuf {
        self.sandbox.path("home/hub/models--owner--repo").join(path)
    }

    fn cached_bytes(&self) -> Vec<u8> {
        fs::read(self.cache(&format!("snapshots/{COMMIT}/m-Q8_0.gguf"))).unwrap()
    }

    fn plant(&self, faults: &[Fault]) {
        self.hub.state().faults = faults.iter().copied().collect();
    }

    /// The bytes of files that have been sent since the last call.
    fn sent(&self) -> u64 {
        std::mem::take(&mut self.hub.state().sent)
    }

    /// Adds a model of 30 billion weights, whose header is as long as those of real ones. Returns its size.
    fn add_large(&self, name: &str, encoding: Encoding) -> u64 {
        const BLOCKS: usize = 35;
        let (hidden, feed_forward, vocabulary): (usize, usize, usize) = (8192, 24_576, 1024);
        let config = Config {
            blocks: BLOCKS,
            hidden: 128,
            feed_forward: 96,
            heads: 1,
            kv_heads: 1,
            head_dim: 128,
            vocabulary,
            ..small("llama-f32")
        };
        let mut gguf: Gguf = config.gguf();
        gguf.set("llama.embedding_length", hidden);
        gguf.set("llama.feed_forward_length", feed_forward);
        gguf.set("llama.attention.head_count", hidden / 128);
        gguf.set("llama.attention.head_count_kv", hidden / 128);
        gguf.set("general.description", "-".repeat(11_000_000).as_str());
        for tensor in &mut gguf.tensors {
            let grown = |length| {
                [(128, hidden), (96, feed_forward)].iter().find(|pair| pair.0 == length).map_or(length, |pair| pair.1)
            };
            let shape: Vec<usize> = tensor.shape.iter().copied().map(grown).collect();
            *tensor = Tensor::new(&tensor.name, &shape, if shape.len() > 1 { encoding } else { Encoding::F32 });
        }
        let size = |tensor: &Tensor| tensor.encoding().row_bytes(tensor.shape.iter().product());
        let header = gguf.header(size);
        let total = (header.len() + gguf.tensors.iter().map(size).sum::<usize>()) as u64;
        let mut local = fs::File::create(self.sandbox.path(name)).unwrap();
        local.write_all(&header).and_then(|()| local.set_len(total)).unwrap();
        self.hub.add_padded(name, header, total);
        total
    }
}

#[test]
fn a_report_on_17_gb_transfers_only_the_header() {
    let user = User::new();
    assert!(user.add_large("large-Q4_K.gguf", Encoding::Q4_K) > 17_000_000_000);
    assert_eq!(user.ok("report hf:owner/repo:q4_k"), user.sandbox.ok("report large-Q4_K.gguf"));
    let sent = user.sent();
    assert!((11_000_000..16_000_000).contains(&sent), "{sent}");
    assert!(!user.cache("").exists());
}

#[test]
fn what_cannot_run_is_refused_before_its_download() {
    let user = User::new();
    assert!(user.add_large("large-BF16.gguf", Encoding::BF16) > 50_000_000_000);
    let mut strange = small("llama-f32").gguf();
    strange.set("general.architecture", "strange");
    user.hub.add("strange.gguf", strange.to_bytes());

    assert_refused(&user.output("run hf:owner/repo:BF16 -p Once"), &["does not fit"]);
    assert!(user.sent() < 16_000_000);
    user.refused("hf:owner/repo/strange.gguf", &["cannot use hf:owner/repo/strange.gguf", "`strange`"]);
    assert_eq!(user.sent(), FIRST_PIECE);
    // Scoring another engine's tokens needs no card, so only the size of the file is in the way.
    assert_refused(
        &user.output("check hf:owner/repo:BF16 --against run.json"),
        &["plain HTTP", "hf download owner/repo"],
    );
    assert!(!user.cache("").exists());
}

#[test]
fn a_gguf_repository_gives_a_table_or_a_list() {
    let user = User::new();
    let mut strange = small("llama-f32").gguf();
    strange.set("general.architecture", "strange, and a few bytes longer than the alignment");
    user.hub.add("m-Q1_X.gguf", strange.to_bytes());
    user.hub.add("config.json", b"{}".into());
    user.hub.add("mmproj-F16.gguf", b"GGUF".into());

    let (table, alone) = (user.json("report hf:owner/repo"), user.sandbox.json("report model.gguf"));
    let row = json!({
        "name": "hf:owner/repo:Q8_0",
        "bytes": user.local_bytes().len(),
        "fits": true,
        "largest_context": alone["largest_context"],
        "decode_tokens_per_s": alone["estimate"]["decode_tokens_per_s"],
        "refusal": null,
    });
    assert_eq!(table["quantisations"][0], row);
    assert!(table["quantisations"][1]["refusal"].as_str().unwrap().contains("strange"));
    assert_eq!((table["quantisations"].as_array().unwrap().len(), user.sent()), (2, 2 * FIRST_PIECE));
    let text = user.ok("report hf:owner/repo --ctx 1024k --batch 64");
    let verdicts: Vec<_> = text.lines().skip(1).take(2).map(|line| line.split_whitespace().nth(3).unwrap()).collect();
    assert_eq!(verdicts, ["no", "refused"], "{text}");

    let list = "choose one of\n  hf:owner/repo:Q1_X\n  hf:owner/repo:Q8_0\n";
    user.refused("hf:owner/repo", &[list]);
    user.refused("hf:owner/repo:Q4_0", &["it has no Q4_0", list]);
    user.runs("hf:owner/repo:Q8_0", "model.gguf");
}

#[test]
fn shards_and_parts_are_outlined_and_then_land_in_the_usual_layout() {
    let (user, config) = (User::new(), Config { vocabulary: 2048, ..small("qwen2-f32") }.with_encoding(Encoding::F32));
    let [checkpoint, split] = ["repo", "split"].map(|name| user.sandbox.path(name));
    [&checkpoint, &split].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    config.write_safetensors(&checkpoint, 2).unwrap();
    config.gguf().write_split(&split, "m-F32", 2).unwrap();
    user.hub.add_folder("", &checkpoint);
    user.hub.add_folder("f 32/", &split);

    for (model, local, folder) in
        [("hf:owner/repo", "repo", &checkpoint), ("hf:owner/repo:F32", "split/m-F32-00002-of-00002.gguf", &split)]
    {
        let files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
        let size = |file: &PathBuf| file.metadata().unwrap().len();
        let needed =
            |file: &PathBuf| if file.extension().unwrap() == "json" { size(file) } else { size(file).min(FIRST_PIECE) };
        let bench = |model| format!("bench {model} --device emu --only decode --cores 2");
        assert_eq!(user.ok(&format!("report {model}")), user.sandbox.ok(&format!("report {local}")));
        assert_eq!(user.ok(&bench(model)), user.sandbox.ok(&bench(local)));
        assert_eq!(user.sent(), 2 * files.iter().map(needed).sum::<u64>());
        user.runs(model, local);
        assert_eq!(user.sent(), files.iter().map(size).sum::<u64>(), "no byte comes twice");
    }
    assert_eq!(fs::read_to_string(user.cache("refs/main")).unwrap(), COMMIT);
    let link = |name: &str| user.cache(&format!("snapshots/{COMMIT}/{name}")).read_link().unwrap();
    assert!(link("config.json").starts_with("../../blobs"));
    assert!(link("f 32/m-F32-00001-of-00002.gguf").starts_with("../../../blobs"));

    let user = User::new();
    user.hub.add_folder("", &checkpoint);
    user.hub.add("model.safetensors.index.json", br#"{"weight_map": {"a": "../one.safetensors"}}"#.into());
    user.refused("hf:owner/repo", &["outside the repository"]);
    user.plant(&[Fault::Damage; 2]);
    user.refused("hf:owner/repo", &["index.json", "another hash"]);
}

#[test]
fn cuts_refusals_and_damage_end_in_the_right_file() {
    let (cut, limited) = (Fault::CutAfter(1000), Fault::Status("429 Too Many Requests\r\nratelimit: \"api\";r=0;t=0"));
    for (faults, said) in [
        (&[cut; 80][..], ""),
        (&[BUSY, BUSY, BUSY, BUSY, BUSY, cut, BUSY, Fault::IgnoreRange, cut, Fault::IgnoreRange], "503"),
        (&[limited], "trying again in 1 s"),
        (&[Fault::Status("500 Internal Server Error"), Fault::CutAfter(0)], "trying again in 2 s"),
        (&[Fault::Damage], ""),
    ] {
        let user = User::new();
        user.plant(faults);
        let output = user.output(&format!("compile {MODEL} -o plan.bin"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && message.contains(said), "{message}");
        assert!(user.cached_bytes() == user.local_bytes());
        assert_eq!(user.cache("blobs").read_dir().unwrap().count(), 1);
    }
}

#[test]
fn a_download_that_gives_up_shows_nothing_and_resumes_unless_it_is_damaged() {
    for damaged in [false, true] {
        let (user, whole) = (User::new(), Fault::CutAfter(u64::MAX));
        user.plant(&[&[whole, Fault::CutAfter(1000)][..], &[BUSY; 6]].concat());
        user.refused(MODEL, &["the download will resume", "503"]);
        assert!(!user.cache("snapshots").exists() && !user.cache("refs").exists());
        let partial = user.cache("blobs").read_dir().unwrap().next().unwrap().unwrap().path();
        if damaged {
            fs::write(&partial, vec![7; FIRST_PIECE as usize + 1000]).unwrap();
        }
        user.sent();
        user.runs(MODEL, "model.gguf");
        let size = user.local_bytes().len() as u64;
        assert_eq!(user.sent(), size - 1000 + if damaged { size } else { 0 });
    }
    let user = User::new();
    user.plant(&[Fault::Damage; 3]);
    user.refused(MODEL, &["another hash", "was not kept"]);
    assert!(!user.cache("snapshots").exists());
    user.plant(&[Fault::Status("429 Too Many Requests\r\nretry-after: 86400")]);
    user.refused(MODEL, &["429", "a pause of 86400 s"]);
}

#[test]
fn a_cached_model_needs_no_hub_and_no_right_to_write() {
    let mut user = User::new();
    user.runs("hf:owner/repo:Q8_0", "model.gguf");
    user.sent();
    for answer in [None, Some(""), Some("503 Service Unavailable")] {
        user.hub.state().fixed_answer = answer;
        user.hub.state().requests.clear();
        user.runs(MODEL, "model.gguf");
        assert_eq!((user.sent(), user.hub.state().requests.len()), (0, 1));
    }

    // Permissions would not stop root, so a file stands where the locks' folder should be.
    user.hub.state().fixed_answer = None;
    user.hub.state().branches.insert("main", NEXT_COMMIT);
    user.hub.add("other.gguf", user.local_bytes());
    fs::remove_dir_all(user.cache("../.locks")).and_then(|()| fs::write(user.cache("../.locks"), "")).unwrap();
    user.runs(MODEL, "model.gguf");
    user.refused("hf:owner/repo/other.gguf", &["cannot write to the cache", "HF_HOME"]);
    assert_eq!(fs::read_to_string(user.cache("refs/main")).unwrap(), COMMIT);

    user.hub.state().requests.clear();
    user.runs(&format!("hf:owner/repo@{COMMIT}:Q8_0"), "model.gguf");
    user.variables.push(("HF_HUB_OFFLINE", "1"));
    user.runs("hf:owner/repo:q8_0", "model.gguf");
    user.refused("hf:owner/repo/other.gguf", &["HF_HUB_OFFLINE is set: other.gguf has not been downloaded"]);
    assert!(user.hub.state().requests.is_empty());
}

#[test]
fn revisions_and_renamed_repositories_are_followed_and_the_token_stays_with_the_hub() {
    let mut user = User::new();
    user.hub.state().branches.insert("refs%2Fpr%2F7", NEXT_COMMIT);
    fs::create_dir(user.sandbox.path("home")).unwrap();
    fs::write(user.sandbox.path("home/token"), "stored\n").unwrap();
    for (model, token) in [("hf:former/name/m-Q8_0.gguf", "stored"), ("hf:owner/repo@refs/pr/7:Q8_0", "given")] {
        user.runs(model, "model.gguf");
        let requests = std::mem::take(&mut user.hub.state().requests);
        assert!(requests.iter().any(|request| request.contains(" /contents/")));
        for request in requests {
            assert_eq!(request.contains(&format!("bearer {token}")), !request.contains(" /contents/"), "{request}");
        }
        user.variables.push(("HF_TOKEN", "given"));
    }
    assert_eq!(fs::read_to_string(user.cache("refs/refs/pr/7")).unwrap(), NEXT_COMMIT);
    assert!(!user.cache("refs/main").exists());
}

#[test]
fn refusals_say_what_to_do() {
    let user = User::new();
    user.refused("hf:owner", &["is not of the form"]);
    assert!(user.hub.state().requests.is_empty());
    user.refused("hf:owner/repo/M.gguf", &["no M.gguf in it"]);
    user.refused("hf:owner/repo@v9/m-Q8_0.gguf", &["no such branch"]);
    user.refused("hf:owner/other", &["does not exist, or is private"]);
    for (answer, words) in [
        ("401 Unauthorized\r\nx-error-code: GatedRepo", "gated: accept its terms"),
        ("200 OK\r\nx-repo-commit: ../up\r\netag: abc", "check HF_ENDPOINT"),
        ("307 Temporary Redirect\r\nlocation: again", "redirects without end"),
    ] {
        user.hub.state().fixed_answer = Some(answer);
        user.refused(MODEL, &[words]);
    }
}
