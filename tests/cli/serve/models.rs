//! The smallest models that will do.

use vttc_testkit::{Config, Gguf, reciter};

use crate::support::Sandbox;

pub const CONTEXT: usize = 65536;
const HIDDEN: usize = 64;

/// One narrow block, and a context too long to fill during a test.
pub fn tiny() -> Config {
    let preset = Config::preset("qwen2-f32");
    Config { blocks: 1, hidden: HIDDEN, feed_forward: 64, heads: 1, kv_heads: 1, context: CONTEXT, ..preset }
}

/// A recurrent block, and one with attention.
pub fn tiny_hybrid() -> Config {
    Config { blocks: 2, hidden: HIDDEN, feed_forward: 64, context: CONTEXT, ..Config::preset("qwen35-f32") }
}

pub fn tiny_windowed() -> Config {
    let Config { blocks, hidden, feed_forward, heads, kv_heads, context, .. } = tiny();
    Config { blocks, hidden, feed_forward, heads, kv_heads, context, window: Some(8), ..Config::preset("llama-f32") }
}

pub fn holding(gguf: &Gguf) -> Sandbox {
    let sandbox = Sandbox::new();
    gguf.write(&sandbox.path("model.gguf")).unwrap();
    sandbox
}

/// With a [`reciter`] as `model.gguf`.
pub fn reciting(script: &[&[u8]], template: Option<&str>) -> Sandbox {
    let mut gguf = reciter(script, &[]);
    if let Some(template) = template {
        gguf.set("tokenizer.chat_template", template);
    }
    holding(&gguf)
}
