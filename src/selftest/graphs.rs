//! The graphs of the self-test. Experts, state-space layers and drafts have none.

use vttc_ir::Encoding::{self, F32, Q4_0, Q4_K};
use vttc_ir::elementwise::{Function, X, Y};
use vttc_ir::{
    Attention, AttentionOptions, CacheType, DeltaRule, Gain, Op, Pairing, Rope, RopeScaling, Slice, ValueId,
};

use super::sketch::Sketch;

/// Not a whole number of bands.
pub const VOCABULARY: usize = 40;

fn embedded(encoding: Encoding, width: usize) -> (Sketch, ValueId) {
    let mut sketch = Sketch::new();
    let table = sketch.weight(encoding, VOCABULARY, width, 1.0);
    let x = sketch.gather(table);
    (sketch, x)
}

/// A table and a matrix at each of two widths. Where the type allows it, both end in a partial tile.
pub fn products(encoding: Encoding) -> Sketch {
    let (wide, narrow) = if encoding.block_weights() == 256 { (512, 256) } else { (576, 96) };
    let (mut s, x) = embedded(encoding, wide);
    let x = s.norm(x, wide);
    let x = s.project(x, encoding, narrow);
    let table = s.weight(encoding, VOCABULARY, narrow, 1.0);
    let addend = s.gather(table);
    let x = s.op(Op::Elementwise(X + Y), &[x, addend]);
    let x = s.project(x, encoding, narrow);
    s.with_head(x, encoding, VOCABULARY)
}

/// Products whose terms and sums lie on both sides of the least normal f32, which is about 1e-38.
pub fn underflow() -> Sketch {
    let mut s = Sketch::new();
    let (table, matrix) = (s.weight(F32, VOCABULARY, 64, 1e-19), s.weight(F32, 64, 64, 2e-19));
    let x = s.gather(table);
    let x = s.multiply(x, matrix);
    s.with_head(x, F32, VOCABULARY)
}

/// Gated attention with normalised queries. The two ways of pairing RoPE take turns among the caches.
pub fn attention(cache: CacheType) -> Sketch {
    let (heads, head_dim) = (2, 64);
    let pairing = if matches!(cache, CacheType::F32 | CacheType::Bf16) { Pairing::Adjacent } else { Pairing::Halves };
    let rope =
        Rope { rotary: head_dim, pairing, base: 1e4, divided: false, scaling: RopeScaling::None, gain: Gain::None };
    let (mut s, x) = embedded(Q4_0, 64);
    let [both, keys, values] = [2 * heads, 1, 1].map(|count| s.project(x, Q4_0, count * head_dim));
    let [queries, gate] = [0, 1].map(|which| s.op(Op::Slice(Slice::of_pairs(which, head_dim)), &[both]));
    let queries = s.norm(queries, head_dim);
    let [queries, keys] = [queries, keys].map(|x| s.op(Op::Rope { head_dim, rope }, &[x]));
    let [keys, values] = [keys, values].map(|x| s.op(Op::Store(CacheType::F32), &[x]));
    let op = Attention { heads, kv_heads: 1, head_dim, options: AttentionOptions::usual(head_dim) };
    let x = s.op(Op::Attention(op), &[queries, keys, values]);
    let gate = s.op(Op::Elementwise(X.sigmoid()), &[gate]);
    let x = s.op(Op::Elementwise(X * Y), &[gate, x]);
    let x = s.project(x, Q4_0, 64);
    s.with_head(x, Q4_0, VOCABULARY)
}

/// Heads of 64 go in chunks, and those of 32 a token at a time.
pub fn recurrence(head_dim: usize) -> Sketch {
    let op = DeltaRule { key_heads: 1, value_heads: 64 / head_dim, head_dim, epsilon: 1e-6, grouped: false };
    let channels = 2 * head_dim + 64;
    let (mut s, x) = embedded(Q4_0, 64);
    let [joined, gate] = [channels, 64].map(|rows| s.project(x, Q4_0, rows));
    let [alpha, beta] = [(); 2].map(|()| s.project(x, F32, op.value_heads));
    let taps = s.weight(F32, channels, 4, 0.5);
    let joined = s.op(Op::ConvSilu, &[joined, taps]);
    let [decay, bias] = [(); 2].map(|()| s.vector(op.value_heads, 0.1));
    let x = s.op(Op::DeltaRule(op), &[joined, alpha, beta, decay, bias]);
    let gate = s.op(Op::Elementwise(X.then(Function::Silu)), &[gate]);
    let x = s.op(Op::Elementwise(X * Y), &[gate, x]);
    let x = s.project(x, Q4_0, 64);
    s.with_head(x, Q4_0, VOCABULARY)
}

/// A product with a band for every core, all of which the next one sums.
pub fn wide(cores: usize) -> Sketch {
    let (mut s, x) = embedded(Q4_0, 32);
    let x = s.project(x, Q4_0, 32 * cores);
    s.with_head(x, Q4_0, VOCABULARY)
}

/// A chain of the least ops that there are, with a barrier after each.
pub fn chain(length: usize) -> Sketch {
    let (mut s, x) = embedded(Q4_K, 256);
    let vector = s.vector(256, 1.0);
    let x = (0..length).fold(x, |x, _| s.op(Op::Elementwise(X + Y), &[x, vector]));
    s.with_head(x, Q4_K, VOCABULARY)
}

/// One large Q4_K product, which is the head.
pub fn stream(rows: usize, columns: usize) -> Sketch {
    let (s, x) = embedded(Q4_K, columns);
    s.with_head(x, Q4_K, rows)
}

/// On several chips, an exchange follows each.
pub fn products_in_a_row(length: usize) -> Sketch {
    let (mut s, x) = embedded(Q4_K, 256);
    let x = (0..length).fold(x, |x, _| s.project(x, Q4_K, 256));
    s.with_head(x, Q4_K, VOCABULARY)
}

/// Many logits, from as few weights as can be.
pub fn long_head(logits: usize) -> Sketch {
    let mut s = Sketch::new();
    let table = s.weight(Q4_0, logits, 32, 1.0);
    let x = s.gather(table);
    s.with_head(x, Q4_0, logits)
}
