//! Fusion and plane-type selection, judged by their text and by the reference.

mod models;

use models::{Model, Seeded};
use vttc_ir::reference::{Inputs, logits, run};
use vttc_ir::{CacheType, Encoding, Graph, Op, Part, Precision, Type, ValueId, bounds, rounding, verify};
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

#[test]
fn dense_weights_take_planes() {
    let graph = fused(&Model::trace(Encoding::BF16, 2, Model::llama));
    assert!(!graph.values().any(|value| matches!(graph[value].ty, Type::Quantised { .. })));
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
                values.push(match below(8) {
                    0 | 1 => model.linear(name, x, 64),
                    2 | 3 => model.add(Op::Add, name, &[x, y]),
                    4 => model.norm(name, x, [16, 32, 64][below(3)]),
                    5 => model.rope(name, x, None),
                    6 => {
                        let wide = model.linear(name, x, 128);
                        model.add(Op::Split { head_dim: [16, 32][below(2)], part: Part::Second }, "half", &[wide])
                    }
                    _ => {
                        let gate = model.add([Op::Silu, Op::Sigmoid][below(2)].clone(), "gate", &[x]);
                        model.add(Op::Mul, name, &[[gate, y], [y, gate]][below(2)])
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
    let plain = Model::trace(Encoding::Q8_0, 1, |model, x| {
        let activated = model.add(Op::Silu, "bare", &[x]);
        let projected = model.linear("up", activated, 64);
        let squared = model.add(Op::Mul, "squared", &[projected, projected]);
        model.linear("down", squared, 64)
    });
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
        (Precision::Balanced, None, CacheType::F16),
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
