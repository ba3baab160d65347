use std::path::Path;

use serde::Deserialize;

/// What llama.cpp generated greedily from one prompt, with the weights expanded to f32.
#[derive(Clone, Debug, Deserialize)]
pub struct Run {
    pub prompt: String,
    pub prompt_ids: Vec<u32>,
    pub ids: Vec<u32>,
    /// The natural logarithm of each id's probability.
    pub logprobs: Vec<f32>,
}

#[derive(Deserialize)]
struct Answers {
    runs: Vec<Run>,
}

/// llama.cpp's answers for a preset. `tests/data/answers/README.md` says how they are made.
pub fn answers(preset: &str) -> Vec<Run> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/data/answers/{preset}.json"));
    let text = std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    serde_json::from_str::<Answers>(&text).unwrap_or_else(|error| panic!("{}: {error}", path.display())).runs
}
