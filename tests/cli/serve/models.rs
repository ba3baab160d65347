//! The smallest models that will do.

use vttc_testkit::{Config, Tensor, Value};

use crate::support::Sandbox;

pub const CONTEXT: usize = 65536;
const HIDDEN: usize = 64;

/// One narrow block, and a context too long to fill during a test.
pub fn tiny() -> Config {
    let preset = Config::preset("qwen2-f32");
    Config { blocks: 1, hidden: HIDDEN, feed_forward: 64, heads: 1, kv_heads: 1, context: CONTEXT, ..preset }
}

/// A model that answers any prompt with these tokens and then ends its turn. If a token comes twice, it goes round.
///
/// Its block adds nothing, so its embedding and its head are a table from each token to the next.
pub fn reciting(script: &[&[u8]], template: Option<&str>) -> Sandbox {
    const VOCABULARY: usize = 1024;
    let mut gguf = Config { vocabulary: VOCABULARY, ..tiny() }.gguf();
    let array = |key: &str| match gguf.get(key) {
        Some(Value::Array(elements)) => elements.clone(),
        other => panic!("{key} is {other:?}"),
    };
    let (mut tokens, mut types) = (array("tokenizer.ggml.tokens"), array("tokenizer.ggml.token_type"));
    let text = |token: &Value| if let Value::Text(text) = token { text.clone() } else { panic!("{token:?}") };
    let find = |tokens: &[Value], start: &str| tokens.iter().position(|token| text(token).starts_with(start)).unwrap();

    let (mut embedding, mut head) = (vec![0.0; VOCABULARY * HIDDEN], vec![0.0; VOCABULARY * HIDDEN]);
    let (mut ids, mut next) = (Vec::new(), find(&tokens, "<|im_end|>"));
    for piece in script {
        // The first 256 tokens spell the bytes.
        let spelling = Value::Text(piece.iter().map(|&byte| text(&tokens[usize::from(byte)])).collect());
        let id = tokens.iter().position(|token| *token == spelling).unwrap_or_else(|| find(&tokens, "[PAD"));
        (tokens[id], types[id]) = (spelling, Value::I32(1));
        if ids.contains(&id) {
            next = id;
            break;
        }
        ids.push(id);
    }
    for (id, row) in embedding.chunks_mut(HIDDEN).enumerate() {
        row[ids.iter().position(|&other| other == id).map_or(0, |place| place + 1)] = 1.0;
    }
    for (place, id) in ids.into_iter().chain([next]).enumerate() {
        head[id * HIDDEN + place] = 8.0;
    }

    gguf.set("tokenizer.ggml.tokens", Value::Array(tokens));
    gguf.set("tokenizer.ggml.token_type", Value::Array(types));
    if let Some(template) = template {
        gguf.set("tokenizer.chat_template", template);
    }
    let nothing = vec![0.0; HIDDEN * HIDDEN];
    for (name, values) in [
        ("token_embd.weight", embedding),
        ("output.weight", head),
        ("output_norm.weight", vec![1.0; HIDDEN]),
        ("blk.0.attn_output.weight", nothing.clone()),
        ("blk.0.ffn_down.weight", nothing),
    ] {
        let tensor = gguf.tensor_mut(name);
        *tensor = Tensor::f32(name, &tensor.shape, &values);
    }
    let sandbox = Sandbox::new();
    gguf.write(&sandbox.path("model.gguf")).unwrap();
    sandbox
}
