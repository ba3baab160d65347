//! The compiler against the plan checker: what it makes passes, and what is corrupted does not.

mod concepts;
mod exchanges;
mod experts;
mod fitting;
mod mutations;
mod rules;
mod schedule;
mod shapes;

use vttc_codegen_tt::{Compiled, Context, Error, Options, Source};
use vttc_frontend::Model;
use vttc_testkit::{Config, Gguf};

fn compile(gguf: &Gguf, options: &Options) -> (Model, Result<Compiled, Error>) {
    let model = vttc_frontend::open_gguf_bytes(gguf.to_bytes()).unwrap();
    let compiled = compile_model(&model, options);
    (model, compiled)
}

fn compile_model(model: &Model, options: &Options) -> Result<Compiled, Error> {
    let source = Source {
        name: &model.name,
        architecture: &model.architecture,
        module: &model.module,
        context_limit: model.context_limit,
        vocabulary: Vec::new(),
        skipped: Vec::new(),
    };
    vttc_codegen_tt::compile(source, options)
}

/// A hybrid model with one block of each kind, on four cores.
fn hybrid() -> (Model, Compiled) {
    hybrid_on(1)
}

fn hybrid_on(chips: u32) -> (Model, Compiled) {
    hybrid_with(chips, 4)
}

fn hybrid_with(chips: u32, cores: u32) -> (Model, Compiled) {
    let config = Config { blocks: 2, feed_forward: 256, vocabulary: 300, ..Config::preset("qwen35-q4_k_m") };
    let options = Options { chips, cores, slots: 2, context: Context::Positions(64), ..Options::default() };
    let (model, compiled) = compile(&config.gguf(), &options);
    (model, compiled.unwrap())
}
