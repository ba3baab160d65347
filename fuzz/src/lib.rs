//! What the targets share.

mod json;

use std::fs::File;
use std::io::{Cursor, Write};
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

pub use json::JsonMutator;
use vttc_codegen_tt::{Compiled, Context, Error, Options, Source};
use vttc_frontend::Model;
use vttc_ir::{Encoding, Module};
use vttc_plan::{CheckedPlan, Plan};
use vttc_runtime::{Device, Engine, HostOptions};
use vttc_testkit::{Architecture, Config};

/// Puts valid inputs in a target's corpus. libFuzzer reads that after the target's `init`.
pub fn seed(target: &str, inputs: impl IntoIterator<Item = Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    std::fs::create_dir_all(&corpus).unwrap();
    for (index, input) in inputs.into_iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{index}")), input).unwrap();
    }
}

/// Skips slow work while it has had over a third of the time. An input that is run alone always gets it.
pub fn now_and_then(work: impl FnOnce()) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    static SPENT: Mutex<Duration> = Mutex::new(Duration::ZERO);
    let (mut spent, before) = (SPENT.lock().unwrap(), START.elapsed());
    if *spent * 3 <= before {
        work();
        *spent += START.elapsed() - before;
    }
}

#[track_caller]
pub fn assert_printable(message: &str) {
    assert!(!message.contains(|it: char| it.is_control() && it != '\n'), "this could steer a terminal: {message:?}");
}

/// A preset with few weights.
pub fn tiny(preset: &str) -> Config {
    let config = Config::preset(preset).with_encoding(Encoding::Q4_0);
    let blocks = match config.architecture {
        Architecture::Qwen35(_) => 2,
        // Their blocks are of several kinds.
        Architecture::Family(_) => config.blocks,
        _ => 1,
    };
    Config { blocks, hidden: 32, feed_forward: 32, heads: 2, kv_heads: 1, vocabulary: 300, ..config }
}

pub fn open(config: &Config) -> Model {
    vttc_frontend::open_gguf_bytes(config.gguf().to_bytes()).unwrap()
}

/// Those of a small plan.
pub fn options() -> Options {
    Options { cores: 3, slots: 2, context: Context::Positions(32), ..Options::default() }
}

/// Drafts come from the model's own block if it has one, and else by lookup.
pub fn compile(model: &Model, options: &Options) -> Result<Compiled, Error> {
    let mut module = model.module.clone();
    if let (Ok(block), 1..) = (&model.draft_block, options.drafts) {
        module.add(Module::DRAFTER, block.graph.clone());
    }
    let source = Source {
        name: &model.name,
        architecture: &model.architecture,
        module: &module,
        context_limit: model.context_limit,
        vocabulary: serde_json::to_vec(&model.vocabulary).unwrap(),
        skipped: Vec::new(),
    };
    vttc_codegen_tt::compile(source, options)
}

/// The bytes of a plan's file.
pub fn plan_bytes(model: &Model, options: &Options) -> Vec<u8> {
    let (compiled, out) = (compile(model, options).unwrap(), Cursor::new(Vec::new()));
    compiled.write(out, &|name, rows| model.rows(name, rows), &|_| Ok(())).unwrap().into_inner()
}

pub fn file_of(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// On one thread of the host. `None` if the plan is refused.
pub fn load(file: &File) -> Option<(Arc<CheckedPlan>, Engine)> {
    let plan = Arc::new(vttc_plan::check(Plan::map(file).ok()?).ok()?);
    let mut options = HostOptions::default();
    options.threads = 1;
    let engine = Engine::load(plan.clone(), Device::Host(options), &mut |_| Ok(())).ok()?;
    Some((plan, engine))
}
