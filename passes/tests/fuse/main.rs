//! Fusion and plane-type selection, judged by their text and by the reference.

mod models;

use models::{Model, Seeded};
use vttc_ir::elementwise::{Function, X, Y};
use vttc_ir::reference::{Inputs, Planes, logits, outputs, run};
use vttc_ir::{CacheType, Encoding, Graph, Op, Precision, Slice, Type, ValueId, bounds, rounding, verify};
use vttc_passes::{FuseOptions, PlaneOptions, fuse, select_plane_types};

const OPTIONS: FuseOptions = FuseOptions { precision: Precision::Balanced, has_kernel: |_| true };
const TOKENS: &[u32] = &[3, 39, 0, 3, 17];

/// Fuses, and checks all that must hold of any result.
fn fused(plain: &Graph) -> Graph {
    let fused = fuse(plain, &OPTIONS).unwrap();
    verify(&fused).unwrap();
    assert!(fused.values().all(|value| fused[value].op.is_lowered()));
    let weights = Seeded::new(plain);
    assert_eq!(logits(&fused, &weights, &[TOKENS]).unwrap(), logits(plain, &weights, &[TOKENS]).unwrap(), "{fused}");
    let products =
        |graph: &Graph| graph.values().filter(|&at| matches!(graph[at].op, Op::MatMul | Op::Product)).count();
    assert!(products(&fused) <= products(plain), "a product is computed twice: {fused}");
    assert_eq!(fuse(&fused, &OPTIONS).unwrap(), fused);
    fused
}

fn hybrid() -> Graph {
    Model::trace(Encoding::Q5_1, 1, |model, x| {
        let x = model.delta_net(x);
        model.gated_attention(x)
    })
}

#[test]
fn llama() {
    insta::assert_snapshot!(fused(&Model::trace(Encoding::Q4_0, 1, Model::llama)));
}

#[test]
fn delta_net_and_gated_attention() {
    insta::assert_snapshot!(fused(&hybrid()));
}

/// The lines of the fused graph that compute an expression.
fn expressions(block: impl Fn(&mut Model, ValueId) -> ValueId) -> Vec<String> {
    let text = fused(&Model::trace(Encoding::F32, 1, block)).to_string();
    text.lines().filter_map(|line| Some(line.split_once("expression=")?.1.split(' ').next()?.into())).collect()
}

#[test]
fn expressions_compose_while_they_have_two_operands() {
    let found = expressions(|model, x| {
        let [gate, up] = ["gate", "up"].map(|name| model.linear(name, x, 64));
        let gate = model.add(Op::Elementwise(X.at_most(7.0)), "low", &[gate]);
        let gate = model.add(Op::Elementwise(X.then(Function::Silu)), "silu", &[gate]);
        let up = model.add(Op::Elementwise(X + 1.0), "raised", &[up]);
        let gated = model.add(Op::Elementwise(X * Y), "gated", &[gate, up]);
        let scaled = model.add(Op::Elementwise(X * 0.25), "scaled", &[gated]);
        model.add(Op::Elementwise(X + Y), "residual", &[x, scaled])
    });
    assert_eq!(found, ["mul(silu(min(x0,7.0)),add(x1,1.0))", "add(x0,mul(x1,0.25))"]);
}

#[test]
fn a_long_chain_is_cut_at_the_limit() {
    let chain = |model: &mut Model, x| (0..70).fold(x, |x, at| model.add(Op::Elementwise(X + at as f32), "sum", &[x]));
    assert_eq!(Vec::from_iter(expressions(chain).iter().map(|text| text.matches("add").count())), [6, 32, 32]);
}

#[test]
fn a_range_of_several_heads_joins_their_norm() {
    let graph = fused(&Model::trace(Encoding::F16, 1, |model, x| {
        let joined = model.linear("qkv", x, 160);
        let k = model.add(Op::Slice(Slice { start: 64, length: 64, stride: 160 }), "k", &[joined]);
        model.norm("k_norm", k, 32)
    }));
    assert!(graph.to_string().contains("head_dim=32 start=64 length=64 stride=160 norm=1e-6 :"), "{graph}");
}

#[test]
fn every_output_is_kept() {
    let mut plain = Model::trace(Encoding::Q4_0, 1, Model::llama);
    // Each but the logits would be absorbed by its reader.
    for (output, name) in
        [("logits", "output"), ("hidden", "output_norm"), ("down", "blk.0.ffn_down"), ("act", "blk.0.silu")]
    {
        let value = plain.values().find(|&value| plain[value].name == name).unwrap();
        plain.add_output(output, value);
    }
    let (graph, _) = select_plane_types(&fused(&plain), &PlaneOptions::default());
    let [before, after] = [&plain, &graph].map(|graph| outputs(graph, &Seeded::new(&plain), &[TOKENS], &Planes::new()));
    assert_eq!(before.as_ref().unwrap().len(), 4);
    assert_eq!(before, after);
}

#[test]
fn f32_weights_take_planes_and_16_bit_ones_fine_integers() {
    let precisions = |encoding: Encoding, options: &FuseOptions| -> Vec<Precision> {
        let graph = fuse(&Model::trace(encoding, 1, Model::llama), options).unwrap();
        let precision =
            |value| if let Type::Quantised { precision, .. } = graph[value].ty { Some(precision) } else { None };
        graph.values().filter_map(precision).collect()
    };
    let exact = FuseOptions { precision: Precision::Exact, ..OPTIONS };
    assert_eq!([precisions(Encoding::F32, &OPTIONS), precisions(Encoding::BF16, &exact)], [[]; 2]);
    assert_eq!(precisions(Encoding::BF16, &OPTIONS), [Precision::Fine; 5]);
}

#[test]
fn every_block_of_a_deep_model_fuses_alike() {
    let count = |blocks| fuse(&Model::trace(Encoding::Q8_0, blocks, Model::llama), &OPTIONS).unwrap().value_count();
    assert_eq!(count(300) - count(0), 300 * (count(1) - count(0)));
}

/// Operands are picked at random, so values are shared, repeated and dropped in ways that no tracer does.
#[test]
fn random_graphs_keep_their_logits() {
    for seed in 0..150u64 {
        let plain = Model::trace(Encoding::Q8_0, 1, |model, x| {
            let mut state = seed;
            let mut below = |limit: usize| {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                (state >> 33) as usize % limit
            };
            let mut values = vec![x];
            for step in 0..14 {
                let [x, y] = [2, 5].map(|reach| values[values.len() - 1 - below(values.len().min(reach))]);
                let name = &format!("step{step}");
                model.encoding = [Encoding::Q4_1, Encoding::F16][below(2)];
                values.push(match below(10) {
                    0 | 1 => model.linear(name, x, 64),
                    2 | 3 => model.add(Op::Elementwise(X + Y), name, &[x, y]),
                    4 => model.norm(name, x, [16, 32, 64][below(3)]),
                    5 => model.rope(name, x, None),
                    6 => {
                        let wide = model.linear(name, x, 128);
                        model.add(Op::Slice(Slice::of_pairs(below(2), [16, 32, 64][below(3)])), "half", &[wide])
                    }
                    7 | 8 => {
                        let unary = [X * 0.5, X.at_least(0.0) * X, X.then(Function::Silu)];
                        model.add(Op::Elementwise(unary[below(3)].clone()), name, &[x])
                    }
                    _ => {
                        let gate = model.add(
                            [Op::Elementwise(X.then(Function::Silu)), Op::Elementwise(X.sigmoid())][below(2)].clone(),
                            "gate",
                            &[x],
                        );
                        model.add(Op::Elementwise(X * Y), name, &[[gate, y], [y, gate]][below(2)])
                    }
                });
            }
            values[values.len() - 1]
        });
        fused(&plain);
    }
}

#[test]
fn one_error_lists_every_unsupported_tensor() {
    let options = FuseOptions { has_kernel: |encoding| encoding == Encoding::Q8_0, ..OPTIONS };
    let plain = Model::trace(Encoding::Q4_0, 1, |model, x| {
        model.encoding = Encoding::Q8_0;
        model.delta_net(x)
    });
    insta::assert_snapshot!(fuse(&plain, &options).unwrap_err());
}

#[test]
fn one_error_lists_every_op_that_stays_plain() {
    // Neither op reads its matrix through a `dequant`.
    let plain = r#"
        v0 = token() : token "token"
        v1 = weight() encoding=F32 rows=4 columns=4 : F32[4x4] "table"
        v2 = gather(v0, v1) : f32[4] "row"
        v3 = matmul(v2, v1) : f32[4] "logits"
    "#;
    let plain: Graph = plain.parse().unwrap();
    insta::assert_snapshot!(fuse(&plain, &OPTIONS).unwrap_err());
}

#[test]
fn plane_decisions() {
    let (_, decisions) = select_plane_types(&fused(&hybrid()), &PlaneOptions::default());
    let lines = decisions.iter().map(|d| format!("{:28}{:11}{:.1e} {}\n", d.name, d.dtype, d.relative_error, d.reason));
    insta::assert_snapshot!(lines.collect::<String>());
}

#[test]
fn the_cache_follows_the_budget_unless_set_by_hand() {
    let graph = fused(&hybrid());
    for (precision, cache, expected) in [
        (Precision::Exact, None, CacheType::F32),
        (Precision::Exact, Some(CacheType::Bf16), CacheType::Bf16),
        (Precision::Balanced, Some(CacheType::Q8_0), CacheType::Q8_0),
    ] {
        let (selected, _) = select_plane_types(&graph, &PlaneOptions { precision, cache });
        verify(&selected).unwrap();
        let types: Vec<Type> = selected.values().map(|value| selected[value].ty).collect();
        assert_eq!(types.iter().filter(|&&ty| ty == Type::Cache { width: 32, stored: expected }).count(), 2);
        assert!(types.contains(&Type::Quantised { width: 64, precision }));
    }
}

#[test]
fn the_cache_is_of_integers_unless_all_weights_are_f32() {
    let integers = [CacheType::Int12 { head_dim: 32 }, CacheType::Int8 { head_dim: 32 }];
    for (encoding, expected) in [(Encoding::F16, integers), (Encoding::F32, [CacheType::F16; 2])] {
        let graph = fused(&Model::trace(encoding, 1, Model::llama));
        let (selected, _) = select_plane_types(&graph, &PlaneOptions::default());
        verify(&selected).unwrap();
        assert_eq!(selected.to_string().parse::<Graph>().unwrap().to_string(), selected.to_string());
        let stored = |value| if let Type::Cache { stored, .. } = selected[value].ty { Some(stored) } else { None };
        assert_eq!(selected.values().filter_map(stored).collect::<Vec<_>>(), expected);
    }
}

/// This is bisection, with the reference and its roundings standing in for a device.
#[test]
fn only_the_op_with_a_planted_fault_breaks_its_bound() {
    let plain = hybrid();
    let weights = Seeded::new(&plain);
    let (graph, _) = select_plane_types(&fused(&plain), &PlaneOptions::default());
    let computed: Vec<ValueId> = graph.values().filter(|&value| !graph.operands(value).is_empty()).collect();
    for &faulty in &computed {
        let mut seen = vec![Vec::new(); graph.value_count()];
        let mut device = |value: ValueId, rows: &mut [f32]| {
            rounding::round(graph[value].ty, rows);
            if value == faulty {
                rows.iter_mut().for_each(|x| *x *= 1.02);
            }
            seen[value.index()] = rows.to_vec();
        };
        run(&graph, &weights, &[TOKENS], None, &mut device).unwrap();
        let is_broken = |&value: &ValueId| {
            let operands = graph.operands(value).into_iter().map(|operand| seen[operand.index()].as_slice());
            let planes: Vec<&[f32]> = operands.filter(|plane| !plane.is_empty()).collect();
            let span = 0..TOKENS.len();
            let inputs = Inputs { spans: &[span], tokens: TOKENS, planes: &planes };
            bounds::bound(&graph, value, inputs, &weights).unwrap().worst_ratio(&seen[value.index()]) > 1.0
        };
        assert_eq!(computed.iter().copied().filter(is_broken).collect::<Vec<_>>(), [faulty], "{}", graph[faulty].name);
    }
}
