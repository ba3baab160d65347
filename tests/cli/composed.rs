//! Slices and expressions that no preset has, against the reference and on every device.

use std::fs::{self, File};

use vttc_codegen_tt::{Compiled, Error, Options, Source};
use vttc_ir::elementwise::{Function, X, Y};
use vttc_ir::{Encoding, Graph, Module, Op, Slice, ValueId, blocks};

use crate::files::{answer, small};
use crate::support::{Sandbox, chip_name};

fn add(graph: &mut Graph, op: Op, operands: &[ValueId]) -> ValueId {
    graph.add(op, format!("n{}", graph.value_count()), operands).unwrap()
}

fn weight(graph: &mut Graph, encoding: Encoding, rows: usize, columns: usize) -> ValueId {
    add(graph, Op::Weight { encoding, rows, columns }, &[])
}

fn norm(graph: &mut Graph, x: ValueId, length: usize) -> ValueId {
    let vector = weight(graph, Encoding::F32, 1, length);
    add(graph, Op::RmsNorm { epsilon: 1e-6 }, &[x, vector])
}

fn linear(graph: &mut Graph, x: ValueId, rows: usize) -> ValueId {
    let matrix = weight(graph, Encoding::Q8_0, rows, graph[x].ty.width());
    let matrix = add(graph, Op::Dequant, &[matrix]);
    add(graph, Op::MatMul, &[x, matrix])
}

/// `block` takes a plane of 768 values.
fn model(block: impl Fn(&mut Graph, ValueId) -> ValueId) -> Graph {
    let mut graph = Graph::default();
    let g = &mut graph;
    let (token, table) = (add(g, Op::Token, &[]), weight(g, Encoding::Q8_0, 300, 768));
    let table = add(g, Op::Dequant, &[table]);
    let x = add(g, Op::Gather, &[token, table]);
    let x = block(g, x);
    let x = linear(g, x, 64);
    let x = norm(g, x, 64);
    linear(g, x, 300);
    graph
}

fn compile(module: &Module) -> Result<Compiled, Error> {
    let vocabulary = vttc_frontend::open_gguf_bytes(small("llama-f32").gguf().to_bytes()).unwrap().vocabulary;
    let (name, vocabulary) = ("composed", serde_json::to_vec(&vocabulary).unwrap());
    let source = Source { name, architecture: name, module, context_limit: 32, vocabulary, skipped: vec![] };
    vttc_codegen_tt::compile(source, &Options { cores: 3, ..Options::default() })
}

fn assert_runs(graph: &Graph) {
    let tensor = |value: ValueId| {
        let Op::Weight { encoding, rows, columns } = graph[value].op else { return None };
        let bytes = blocks::random_blocks(encoding, value.index() as u64, rows * columns, 0.5);
        Some((graph[value].name.as_str(), (encoding.row_bytes(columns), bytes)))
    };
    let tensors: std::collections::HashMap<_, _> = graph.values().filter_map(tensor).collect();
    let rows = |name: &str, rows: std::ops::Range<usize>| {
        let (row_bytes, bytes) = &tensors[name];
        &bytes[rows.start * row_bytes..rows.end * row_bytes]
    };
    let sandbox = Sandbox::new();
    let compiled = compile(&Module::new(graph.clone())).unwrap();
    compiled.write(File::create(sandbox.path("plan")).unwrap(), &rows, &|_| Ok(())).unwrap();
    assert_plan_runs(&sandbox);
}

/// Each op is inside its bound on the host, and the other devices give the host's bits.
fn assert_plan_runs(sandbox: &Sandbox) {
    fs::write(sandbox.path("prompts"), "Once upon a time").unwrap();
    assert_eq!(sandbox.json("check plan --prompts prompts -n 2 --bisect")["passed"], true);
    // A step that ends inside its second octet of rows, and a step of one.
    let prompt = "5,91,7,200,33,4,18,299,1";
    let run = |device: &str| {
        sandbox.json(&format!("run plan --ids {prompt} -n 2 --ignore-eos --device {device}"))["runs"].take()
    };
    for device in ["emu:1", chip_name()] {
        assert_eq!(run(device), run("host"), "{device}");
    }
}

#[test]
fn slices_that_cross_records() {
    assert_runs(&model(|g, x| {
        // One long range, and two heads from each of two runs.
        let range = add(g, Op::Slice(Slice { start: 224, length: 512, stride: 768 }), &[x]);
        let heads = add(g, Op::Slice(Slice { start: 96, length: 256, stride: 384 }), &[x]);
        let heads = norm(g, heads, 128);
        add(g, Op::Elementwise(X * Y), &[range, heads])
    }));
}

#[test]
fn expressions_with_every_primitive() {
    assert_runs(&model(|g, x| {
        let up = linear(g, x, 96);
        let up = add(g, Op::Elementwise(X.at_least(-7.0).at_most(7.0) + 1.0), &[up]);
        let (gate, scales) = (linear(g, x, 96), weight(g, Encoding::F32, 1, 96));
        let gate = add(g, Op::Elementwise((X * Y).then(Function::Silu)), &[gate, scales]);
        let gated = add(g, Op::Elementwise(X * (X * 1.702).sigmoid() * Y), &[gate, up]);
        let x = linear(g, gated, 96);
        add(g, Op::Elementwise(X.at_least(0.0) * X), &[x])
    }));
}

#[test]
fn a_model_with_gelu() {
    let config = small("llama-f32");
    let (sandbox, mut gguf) = (Sandbox::with_model(&config), config.gguf());
    gguf.set("llama.hidden_activation", "gelu_pytorch_tanh");
    gguf.write(&sandbox.path("gelu.gguf")).unwrap();
    assert!(sandbox.ok("dump gelu.gguf --after fuse").contains("expression=mul(gelu_tanh(x0),x1) quantise="));
    assert_ne!(answer(&sandbox, "gelu.gguf"), answer(&sandbox, "model.gguf"));
    sandbox.ok("compile gelu.gguf -o plan --ctx 32 --cores 3");
    assert_plan_runs(&sandbox);
}

#[test]
fn what_no_command_can_do_is_refused_by_name() {
    let refusal = |graph: &Graph| compile(&Module::new(graph.clone())).err().unwrap().to_string();
    let unaligned = model(|g, x| add(g, Op::Slice(Slice { start: 8, length: 64, stride: 768 }), &[x]));
    assert!(refusal(&unaligned).contains("n4: it takes a slice from 8 of each 768 values"));

    let mut graph = model(|_, x| x);
    let mut module = Module::new(graph.clone());
    module.add("draft", graph.clone());
    assert!(compile(&module).err().unwrap().to_string().ends_with("also has `draft`"));

    let (embedding, logits) = (graph.values().nth(3).unwrap(), graph.logits().unwrap());
    graph.add_output("hidden", embedding);
    graph.add_output(Graph::LOGITS, logits);
    assert!(refusal(&graph).contains("hidden: a plan takes only tokens, and gives only logits"));
}
