//! Small plain graphs, written as the tracers write them, with seeded weights.

use std::collections::HashMap;
use std::ops::Range;

use vttc_ir::blocks::{decode_row, random_blocks};
use vttc_ir::elementwise::{Function, X, Y};
use vttc_ir::{
    Attention, AttentionOptions, CacheType, DeltaRule, Encoding, Gain, Graph, Op, Pairing, Rope, RopeScaling, Slice,
    ValueId, Weights,
};

const WIDTH: usize = 64;
const HEAD: usize = 32;
const NORM: Op = Op::RmsNorm { epsilon: 1e-6 };

pub struct Model {
    pub graph: Graph,
    /// Of the matrices that are added from now on.
    pub encoding: Encoding,
    prefix: String,
}

impl Model {
    /// The embedding, `block` repeated, and a tied head.
    pub fn trace(encoding: Encoding, blocks: usize, block: impl Fn(&mut Model, ValueId) -> ValueId) -> Graph {
        let mut graph = Graph::default();
        let token = graph.add(Op::Token, "token", &[]).unwrap();
        let table = graph.add(Op::Weight { encoding, rows: 40, columns: WIDTH }, "token_embd.weight", &[]).unwrap();
        let table = graph.add(Op::Dequant, "token_embd_dequant", &[table]).unwrap();
        let mut model = Model { graph, encoding, prefix: String::new() };
        let mut x = model.add(Op::Gather, "token_embd", &[token, table]);
        for index in 0..blocks {
            model.prefix = format!("blk.{index}.");
            x = block(&mut model, x);
        }
        model.prefix.clear();
        let x = model.norm("output_norm", x, WIDTH);
        model.add(Op::MatMul, "output", &[x, table]);
        model.graph
    }

    pub fn add(&mut self, op: Op, name: &str, operands: &[ValueId]) -> ValueId {
        self.graph.add(op, format!("{}{name}", self.prefix), operands).unwrap()
    }

    pub fn vector(&mut self, name: &str, columns: usize) -> ValueId {
        self.add(Op::Weight { encoding: Encoding::F32, rows: 1, columns }, name, &[])
    }

    pub fn norm(&mut self, name: &str, x: ValueId, length: usize) -> ValueId {
        let weights = self.vector(&format!("{name}.weight"), length);
        self.add(NORM, name, &[x, weights])
    }

    pub fn linear(&mut self, name: &str, x: ValueId, rows: usize) -> ValueId {
        let weight = Op::Weight { encoding: self.encoding, rows, columns: self.graph[x].ty.width() };
        let weight = self.add(weight, &format!("{name}.weight"), &[]);
        let matrix = self.add(Op::Dequant, &format!("{name}_dequant"), &[weight]);
        self.add(Op::MatMul, name, &[x, matrix])
    }

    pub fn rope(&mut self, name: &str, x: ValueId, divisors: Option<ValueId>) -> ValueId {
        let divided = divisors.is_some();
        let rope = Rope {
            rotary: 16,
            pairing: Pairing::Halves,
            base: 1e4,
            divided,
            scaling: RopeScaling::None,
            gain: Gain::None,
        };
        self.add(Op::Rope { head_dim: HEAD, rope }, name, &[&[x], divisors.as_slice()].concat())
    }

    fn attend(&mut self, q: ValueId, k: ValueId, v: ValueId) -> ValueId {
        let k = self.add(Op::Store(CacheType::F32), "k_cache", &[k]);
        let v = self.add(Op::Store(CacheType::F32), "v_cache", &[v]);
        let kv_heads = self.graph[k].ty.width() / HEAD;
        let shape = Attention {
            heads: 2,
            kv_heads,
            head_dim: HEAD,
            options: AttentionOptions { scale: 0.25, ..AttentionOptions::usual(HEAD) },
        };
        self.add(Op::Attention(shape), "attention", &[q, k, v])
    }

    /// Llama 3's block, with Qwen2's bias on the queries.
    pub fn llama(&mut self, x: ValueId) -> ValueId {
        let h = self.norm("attn_norm", x, WIDTH);
        let [q, k, v] = ["q", "k", "v"].map(|name| self.linear(name, h, WIDTH));
        let (bias, divisors) = (self.vector("q.bias", WIDTH), self.vector("rope_freqs", 8));
        let q = self.add(Op::Elementwise(X + Y), "q_biased", &[q, bias]);
        let (q, k) = (self.rope("q_rope", q, Some(divisors)), self.rope("k_rope", k, Some(divisors)));
        let attended = self.attend(q, k, v);
        let output = self.linear("attn_output", attended, WIDTH);
        let x = self.add(Op::Elementwise(X + Y), "attn_residual", &[x, output]);
        let h = self.norm("ffn_norm", x, WIDTH);
        let [gate, up] = ["ffn_gate", "ffn_up"].map(|name| self.linear(name, h, 96));
        let gate = self.add(Op::Elementwise(X.then(Function::Silu)), "silu", &[gate]);
        let gated = self.add(Op::Elementwise(X * Y), "ffn_gated", &[gate, up]);
        let down = self.linear("ffn_down", gated, WIDTH);
        self.add(Op::Elementwise(X + Y), "ffn_residual", &[down, x])
    }

    /// Qwen3.5's attention. With one KV head, the keys' norm spans their whole row.
    pub fn gated_attention(&mut self, x: ValueId) -> ValueId {
        let both = self.linear("q", x, 2 * WIDTH);
        let q = self.add(Op::Slice(Slice::of_pairs(0, HEAD)), "q_first", &[both]);
        let gate = self.add(Op::Slice(Slice::of_pairs(1, HEAD)), "q_second", &[both]);
        let [k, v] = ["k", "v"].map(|name| self.linear(name, x, HEAD));
        let (q, k) = (self.norm("q_norm", q, HEAD), self.norm("k_norm", k, HEAD));
        let (q, k) = (self.rope("q_rope", q, None), self.rope("k_rope", k, None));
        let attended = self.attend(q, k, v);
        let gate = self.add(Op::Elementwise(X.sigmoid()), "sigmoid", &[gate]);
        let gated = self.add(Op::Elementwise(X * Y), "attn_gated", &[attended, gate]);
        self.linear("attn_output", gated, WIDTH)
    }

    /// Qwen3.5's DeltaNet, with dense alpha and beta.
    pub fn delta_net(&mut self, x: ValueId) -> ValueId {
        let h = self.norm("ssm_in", x, WIDTH);
        let (qkv, gate) = (self.linear("qkv", h, 4 * HEAD), self.linear("gate", h, WIDTH));
        let encoding = std::mem::replace(&mut self.encoding, Encoding::F16);
        let [alpha, beta] = ["alpha", "beta"].map(|name| self.linear(name, h, 2));
        self.encoding = encoding;
        let taps = self.add(Op::Weight { encoding: Encoding::F32, rows: 4 * HEAD, columns: 4 }, "taps", &[]);
        let qkv = self.add(Op::ConvSilu, "conv", &[qkv, taps]);
        let [a, dt] = ["a", "dt"].map(|name| self.vector(name, 2));
        let shape = DeltaRule { key_heads: 1, value_heads: 2, head_dim: HEAD, epsilon: 1e-6, grouped: false };
        let mixed = self.add(Op::DeltaRule(shape), "delta_rule", &[qkv, alpha, beta, a, dt]);
        let (mixed, gate) =
            (self.norm("ssm_norm", mixed, HEAD), self.add(Op::Elementwise(X.then(Function::Silu)), "silu", &[gate]));
        let gated = self.add(Op::Elementwise(X * Y), "ssm_gated", &[mixed, gate]);
        self.linear("ssm_out", gated, WIDTH)
    }
}

pub struct Seeded(HashMap<String, (Encoding, Vec<u8>)>);

impl Seeded {
    pub fn new(graph: &Graph) -> Seeded {
        let tensor = |value: ValueId| {
            let Op::Weight { encoding, rows, columns } = graph[value].op else { return None };
            let bytes = random_blocks(encoding, value.index() as u64, rows * columns, 0.3);
            Some((graph[value].name.clone(), (encoding, bytes)))
        };
        Seeded(graph.values().filter_map(tensor).collect())
    }
}

impl Weights for Seeded {
    fn decode_rows(&self, name: &str, rows: Range<usize>, out: &mut [f32]) {
        let (encoding, bytes) = &self.0[name];
        let row = encoding.row_bytes(out.len() / rows.len());
        decode_row(*encoding, &bytes[rows.start * row..rows.end * row], out);
    }
}
