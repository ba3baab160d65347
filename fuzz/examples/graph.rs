//! An input is a module as text. One that parses must print as text that parses to the same, and be verified or
//! refused.
#![no_main]

use vttc_ir::Module;

const TEXTS: [&str; 4] = [
    include_str!("../../ir/tests/ir/every-op.txt"),
    include_str!("../../ir/tests/ir/format-1.txt"),
    include_str!("../../ir/tests/ir/mixture.txt"),
    include_str!("../../ir/tests/ir/module.txt"),
];
const PRESETS: [&str; 6] =
    ["qwen35moe-q4_k_m", "nemotron-f32", "deepseek2-f32", "gpt-oss-f32", "gemma4-moe-f32", "mistral3-f32"];

fn seeds() -> Vec<Vec<u8>> {
    let mut texts = Vec::from(TEXTS.map(String::from));
    for preset in PRESETS {
        let options = vttc_codegen_tt::Options { chips: 2, ..vttc_fuzz::options() };
        let notes = vttc_fuzz::compile(&vttc_fuzz::open(&vttc_fuzz::tiny(preset)), &options).unwrap().notes;
        texts.extend(notes.graphs.into_iter().take(1).map(|(_, text)| text).chain(notes.split));
    }
    let start = |text: &str, lines| text.split_inclusive('\n').take(lines).collect::<String>().into_bytes();
    texts.iter().flat_map(|text| [4, 8, 16, 32, 64, 128].map(|lines| start(text, lines))).collect()
}

libfuzzer_sys::fuzz_target!(init: vttc_fuzz::seed("graph", seeds()), |text: &str| {
    if let Ok(module) = text.parse::<Module>() {
        // Compared as text, since a constant may be NaN.
        let printed = module.to_string();
        assert_eq!(printed.parse::<Module>().unwrap().to_string(), printed);
        _ = vttc_ir::verify_module(&module).map_err(|violations| violations.to_string());
    }
});
