//! Each bound holds for the op done in a device's order, and breaks when its accumulator is narrowed to bf16.

use half::{bf16, f16};
use vttc_ir::blocks::{Fields, random_blocks, unpack};
use vttc_ir::bounds::Bounded;
use vttc_ir::elementwise::{Function, X, Y};
use vttc_ir::{
    Attention, AttentionOptions, CacheType, DeltaRule, Encoding, Heads, Op, Precision, Rowwise, Type, rounding,
};

use crate::support::{Case, ROPE, decoded, matrix, numbers, plane};

/// What an accumulator keeps of a sum.
type Keep = fn(f32) -> f32;

#[track_caller]
fn assert_separates(what: &str, bounded: &Bounded, device: impl Fn(Keep) -> Vec<f32>) {
    let sound = bounded.worst_ratio(&device(|sum| sum));
    let narrowed = bounded.worst_ratio(&device(|sum| bf16::from_f32(sum).to_f32()));
    println!("{what}: {sound:.4} of the bound, and {narrowed:.0} with bf16");
    assert!(sound <= 1.0 && narrowed > 1.0, "{what}");
}

/// This and `reciprocal` are nearly as wrong as a device may be.
fn exp(x: f32) -> f32 {
    f32::from_bits(x.clamp(-86.0, 88.0).exp().to_bits() + 3)
}

fn reciprocal(x: f32) -> f32 {
    f32::from_bits(x.recip().to_bits() - 2)
}

fn sigmoid(x: f32) -> f32 {
    reciprocal(1.0 + exp(-x))
}

fn dot(x: &[f32], y: &[f32]) -> f32 {
    x.iter().zip(y).map(|(x, y)| x * y).sum()
}

#[test]
fn block_product() {
    for columns in [256, 5120, 17408] {
        let (encoding, rows) = (Encoding::Q4_K, 64);
        let bytes = random_blocks(encoding, 1, rows * columns, 0.02);
        let integers: Vec<f32> = numbers(2, columns).iter().map(|x| (x * 500.0).round()).collect();
        let unit = 0.0137;
        let x: Vec<f32> = integers.iter().map(|x| x * unit).collect();
        let quantised = Type::Quantised { width: columns, precision: Precision::Exact };
        let weights = (Type::Matrix { encoding, rows, columns }, &decoded(encoding, &bytes)[..]);
        let block = |bytes: &[u8], integers: &[f32]| {
            let mut fields = Fields::default();
            unpack(encoding, bytes, &mut fields);
            let (mut scaled, mut minimums) = (0.0, 0.0);
            for (j, (x, weights)) in integers.chunks(32).zip(fields.weights.map(f32::from).chunks(32)).enumerate() {
                scaled += f32::from(fields.scales[j]) * dot(x, weights);
                minimums += f32::from(fields.mins[j]) * x.iter().sum::<f32>();
            }
            let half = |at: usize| f16::from_bits(fields.halves[at]).to_f32();
            half(0) * unit * scaled - half(1) * unit * minimums
        };
        let bounded = Case::new(Op::Product, &[(quantised, &x), weights]).bound(0..1);
        assert_separates(&format!("Q4_K product of {columns}"), &bounded, |keep| {
            let row =
                |row: &[u8]| row.chunks(144).zip(integers.chunks(256)).fold(0.0, |sum, (w, x)| keep(sum + block(w, x)));
            bytes.chunks(encoding.row_bytes(columns)).map(row).collect()
        });
    }
}

#[test]
fn dense_product() {
    let (x, weights) = (numbers(1, 4096), numbers(2, 64 * 4096));
    let bounded = Case::new(Op::Product, &[(plane(4096), &x), (matrix(64, 4096), &weights)]).bound(0..1);
    assert_separates("dense product", &bounded, |keep| {
        let lane = |row: &[f32], lane| (lane..4096).step_by(32).fold(0.0, |sum, at: usize| keep(sum + row[at] * x[at]));
        weights.chunks(4096).map(|row| (0..32).map(|index| lane(row, index)).sum()).collect()
    });
}

#[test]
fn norms_and_gates() {
    let (x, y) = (numbers(1, 5120).iter().map(|x| x * 60.0).collect::<Vec<_>>(), numbers(2, 5120));
    let check = |kind: Rowwise, second, element: &dyn Fn(f32, f32) -> f32| {
        let case = Case::new(Op::Rowwise { kind: kind.clone(), quantise: None }, &[(plane(5120), &x), (second, &y)]);
        assert_separates(&format!("{kind:?}"), &case.bound(0..1), |keep| {
            x.iter().zip(&y).map(|(&x, &y)| keep(element(x, y))).collect()
        });
    };
    let scale = reciprocal((dot(&x, &x) / 5120.0 + 1e-6).sqrt());
    check(Rowwise::RmsNorm { epsilon: 1e-6 }, matrix(1, 5120), &|x, weight| x * weight * scale);
    check(Rowwise::Elementwise(X.then(Function::Silu) * Y), plane(5120), &|gate, x| gate * x * sigmoid(gate));
    check(Rowwise::Elementwise(X.sigmoid() * Y), plane(5120), &|gate, x| x * sigmoid(gate));
    check(Rowwise::Elementwise(X + Y), plane(5120), &|x, y| x + y);
}

#[test]
fn heads() {
    let (x, weights) = (numbers(1, 256), numbers(2, 16));
    let op = Heads { norm: Some(1e-6), rope: Some(ROPE), ..Heads::identity(16) };
    let bounded = Case::new(Op::Heads(op), &[(plane(256), &x), (matrix(1, 16), &weights)]).bound(77..78);
    assert_separates("heads", &bounded, |keep| {
        let head = |x: &[f32]| {
            let scale = reciprocal((keep(dot(x, x)) / 16.0 + 1e-6).sqrt());
            let mut x: Vec<f32> = x.iter().zip(&weights).map(|(x, weight)| x * weight * scale).collect();
            for ([a, b], (cos, sin)) in x.as_chunks_mut().0.iter_mut().zip(ROPE.angles(77, None)) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
            x
        };
        x.chunks(16).flat_map(head).collect()
    });
}

#[test]
fn narrow_types_use_most_of_their_bound_and_no_more() {
    let mut x = numbers(1, 2 * 576);
    x[300] = 1000.0;
    x[576..832].fill(0.0);
    let quantisers = [Precision::Balanced, Precision::Exact]
        .map(|precision| Op::Rowwise { kind: Rowwise::Elementwise(X), quantise: Some(precision) });
    let stores = [CacheType::F16, CacheType::Bf16, CacheType::Q8_0]
        .map(|stored| Op::Heads(Heads { store: Some(stored), ..Heads::identity(64) }));
    for op in quantisers.into_iter().chain(stores) {
        let case = Case::new(op, &[(plane(576), &x)]);
        let mut rounded = x.clone();
        rounding::round(case.result_type(), &mut rounded);
        let bounded = case.bound(0..2);
        let ratio = bounded.worst_ratio(&rounded);
        assert!((0.9..=1.0).contains(&ratio), "{}: {ratio}", case.result_type());
        rounded[7] = f32::NAN;
        assert_eq!(bounded.worst_ratio(&rounded), f32::INFINITY);
    }
}

#[test]
fn attention() {
    for positions in [20, 1000] {
        let shape = Attention {
            heads: 1,
            kv_heads: 1,
            head_dim: 128,
            options: AttentionOptions { scale: 0.2, ..AttentionOptions::usual(128) },
        };
        let (query, keys, values) = (numbers(1, 128), numbers(2, positions * 128), numbers(3, positions * 128));
        let cache = Type::Cache { width: 128, stored: CacheType::F32 };
        let case = Case::new(Op::Attention(shape), &[(plane(128), &query), (cache, &keys), (cache, &values)]);
        assert_separates(&format!("attention over {positions}"), &case.bound(positions - 1..positions), |keep| {
            let (mut highest, mut total, mut mixed) = (f32::MIN, 0.0, vec![0.0; 128]);
            for (keys, values) in keys.chunks(16 * 128).zip(values.chunks(16 * 128)) {
                let scores: Vec<f32> = keys.chunks(128).map(|key| dot(&query, key) * shape.options.scale).collect();
                let raised = scores.iter().copied().fold(highest, f32::max);
                let shrink = exp(std::mem::replace(&mut highest, raised) - raised);
                let weights: Vec<f32> = scores.iter().map(|score| exp(score - highest)).collect();
                total = total * shrink + weights.iter().sum::<f32>();
                for (entry, mixed) in mixed.iter_mut().enumerate() {
                    let terms = weights.iter().zip(values.chunks(128)).map(|(weight, value)| weight * value[entry]);
                    *mixed = keep(*mixed * shrink + terms.sum::<f32>());
                }
            }
            mixed.iter().map(|mixed| mixed * reciprocal(total)).collect()
        });
    }
}

#[test]
fn convolution() {
    let (x, taps) = (numbers(1, 4 * 64), numbers(2, 64 * 4));
    let bounded = Case::new(Op::ConvSilu, &[(plane(64), &x), (matrix(64, 4), &taps)]).bound(3..4);
    assert_separates("convolution", &bounded, |keep| {
        let sum = |channel: usize| {
            (0..4).rev().fold(0.0, |sum, at| keep(sum + taps[channel * 4 + at] * x[at * 64 + channel]))
        };
        (0..64).map(sum).map(|sum| sum * sigmoid(sum)).collect()
    });
}

#[test]
fn delta_rule() {
    for (tokens, rate) in [(2, -1.0), (100, -1.0), (100, -0.001)] {
        let shape = DeltaRule { key_heads: 1, value_heads: 1, head_dim: 128, epsilon: 1e-6, grouped: false };
        let (joined, alpha, beta) = (numbers(1, tokens * 384), numbers(2, tokens), numbers(3, tokens));
        let operands = [
            (plane(384), &joined[..]),
            (plane(1), &alpha),
            (plane(1), &beta),
            (matrix(1, 1), &[rate]),
            (matrix(1, 1), &[0.5]),
        ];
        let bounded = Case::new(Op::DeltaRule(shape), &operands).bound(0..tokens);
        assert_separates(&format!("delta rule over {tokens} at rate {rate}"), &bounded, |keep| {
            let unit = |x: &[f32]| x.iter().map(|entry| entry * reciprocal(dot(x, x).sqrt())).collect::<Vec<_>>();
            let (mut state, mut out) = (vec![0.0; 128 * 128], Vec::new());
            for (token, row) in joined.chunks(384).enumerate() {
                let (query, key) = (unit(&row[..128]), unit(&row[128..256]));
                let decay = exp(rate * (1.0 + exp(alpha[token] + 0.5)).ln());
                for (column, value) in state.chunks_mut(128).zip(&row[256..]) {
                    let delta = sigmoid(beta[token]) * (value - decay * dot(column, &key));
                    column.iter_mut().zip(&key).for_each(|(state, key)| *state = keep(*state * decay + key * delta));
                    out.push(dot(column, &query) / 128f32.sqrt());
                }
            }
            out
        });
    }
}
