//! A model with a scripted reply.

use crate::{Config, Gguf, Tensor, Value};

const HIDDEN: usize = 64;

/// A model that answers any prompt with these tokens and then ends its turn. If a token comes twice, it goes round. Those
/// that are also in `control` are control tokens.
///
/// Its block adds nothing, so its embedding and its head are a table from each token to the next.
pub fn reciter(script: &[&[u8]], control: &[&str]) -> Gguf {
    const VOCABULARY: usize = 1024;
    let narrow =
        Config { blocks: 1, hidden: HIDDEN, feed_forward: 64, heads: 1, kv_heads: 1, ..Config::preset("qwen2-f32") };
    let mut gguf = Config { vocabulary: VOCABULARY, context: 65536, ..narrow }.gguf();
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
        let is_control = control.iter().any(|token| token.as_bytes() == *piece);
        (tokens[id], types[id]) = (spelling, Value::I32(if is_control { 3 } else { 1 }));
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
    gguf
}
