//! An input is the header of a GGUF file. A model that is accepted must tokenize, and compile or be refused.
#![no_main]

use std::collections::BTreeSet;
use std::sync::Mutex;

use vttc_codegen_tt::Error;
use vttc_frontend::open_gguf_bytes;
use vttc_ir::Op;

/// Room for the weights of every seed.
const DATA_BYTES: usize = 1 << 18;

/// Compiling is slow, so each graph goes through it once.
static COMPILED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    ["llama-f32", "llama3-f32", "qwen2-f32", "yarn", "linear", "qwen35-f32"].into_iter().map(|preset| {
        let header = vttc_fuzz::tiny(preset).gguf().header(|tensor| tensor.data.len());
        open_gguf_bytes(with_data(&header)).unwrap();
        header
    })
}

fn with_data(header: &[u8]) -> Vec<u8> {
    [header, &[0; DATA_BYTES]].concat()
}

libfuzzer_sys::fuzz_target!(init: vttc_fuzz::seed("gguf", seeds()), |header: &[u8]| {
    // The others are files that were cut off.
    let file = if header.len() % 8 == 7 { header.to_vec() } else { with_data(header) };
    let model = match open_gguf_bytes(file) {
        Ok(model) => model,
        Err(error) => return assert!(!error.to_string().contains('\x1b'), "a file steers the terminal"),
    };
    vttc_ir::verify_module(&model.module).unwrap();
    for node in model.module.main().values().map(|value| &model.module.main()[value]) {
        if let Op::Weight { encoding, rows, columns } = node.op {
            assert_eq!(model.rows(&node.name, 0..rows).len(), rows * encoding.row_bytes(columns));
        }
    }
    let tokenizer = vttc_text::Tokenizer::new(model.vocabulary.clone()).unwrap();
    assert!(tokenizer.encode("Once <s>é".as_bytes()).unwrap().iter().all(|&id| (id as usize) < tokenizer.len()));

    let key = xxhash_rust::xxh3::xxh3_64(format!("{} {}", model.context_limit, model.module).as_bytes());
    if COMPILED.lock().unwrap().insert(key) {
        match vttc_fuzz::compile(&model, 1) {
            Ok(compiled) => {
                _ = compiled.write(std::io::empty(), &|name, rows| model.rows(name, rows), &|_| Ok(()));
            }
            Err(bug @ (Error::Invalid { .. } | Error::Unsound(_))) => panic!("{bug}"),
            Err(_) => {}
        }
    }
});
