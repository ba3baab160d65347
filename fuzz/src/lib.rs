//! What the targets share.

use std::path::Path;

use vttc_codegen_tt::{Compiled, Context, Error, Options, Source};
use vttc_frontend::Model;
use vttc_ir::Encoding;
use vttc_testkit::Config;

/// Puts valid inputs in a target's corpus. libFuzzer reads that after the target's `init`.
pub fn seed(target: &str, inputs: impl IntoIterator<Item = Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    std::fs::create_dir_all(&corpus).unwrap();
    for (index, input) in inputs.into_iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{index}")), input).unwrap();
    }
}

/// A preset with the fewest weights that it can have.
pub fn tiny(preset: &str) -> Config {
    let config = Config::preset(preset).with_encoding(Encoding::Q4_0);
    let blocks = if preset.starts_with("qwen35") { 2 } else { 1 };
    Config { blocks, hidden: 32, feed_forward: 32, heads: 2, kv_heads: 1, vocabulary: 300, ..config }
}

pub fn compile(model: &Model, chips: u32) -> Result<Compiled, Error> {
    let source = Source {
        name: &model.name,
        architecture: &model.architecture,
        module: &model.module,
        context_limit: model.context_limit,
        vocabulary: serde_json::to_vec(&model.vocabulary).unwrap(),
        skipped: Vec::new(),
    };
    let options = Options { chips, cores: 3, slots: 2, context: Context::Positions(32), ..Options::default() };
    vttc_codegen_tt::compile(source, &options)
}
