//! The quantiser and the product of every registered type, each against its own bound.

use vttc_ir::reference::{Inputs, evaluate};
use vttc_ir::{Encoding, Precision, Weights};

use super::*;

/// What a product with bf16 operands may err by, as a share of Σ|a·w| + |result|.
const BF16_ENVELOPE: f32 = 1.05 / 256.0;

struct Magnitudes<'a>(&'a Model);

impl Weights for Magnitudes<'_> {
    fn decode_rows(&self, name: &str, rows: std::ops::Range<usize>, out: &mut [f32]) {
        self.0.decode_rows(name, rows, out);
        out.iter_mut().for_each(|weight| *weight = weight.abs());
    }
}

/// The worst ratios for `ffn_down` with `columns`: of the quantiser and the product to their bounds, then of the product
/// and of both together to the envelope. The first step has five rows and the next two have one.
fn ratios(encoding: Encoding, columns: usize, precision: Precision) -> [f32; 4] {
    // A narrow model whose `ffn_down` has that many columns.
    let config = Config {
        blocks: 1,
        hidden: 96,
        heads: 1,
        kv_heads: 1,
        head_dim: 32,
        feed_forward: columns,
        encoding: Arc::new(move |name, _| if name.contains("ffn_down") { encoding } else { Encoding::Q8_0 }),
        ..Config::preset("llama-f32")
    };
    let mut rig = Rig::new(&config, Options { precision, ..Options::default() });
    let recording = rig.record(5, 2, &mut |_| {});
    let bisection = rig.bisect(&recording);
    let [gated, down] = ["blk.0.ffn_gated", "blk.0.ffn_down"].map(|name| {
        let op = bisection.ops.iter().find(|op| op.name == name).unwrap();
        assert!(op.ratio.unwrap() <= 1.0, "{name} of {encoding}, {columns} columns, {precision}: {:?}", op.ratio);
        op
    });

    let rows = |value: vttc_ir::ValueId| &recording.rows[value.index()].values;
    let residual = rows(rig.graph.operands(down.value)[2]);
    let product = |x: &[f32], addend: &[f32], weights: &dyn Weights| {
        let inputs = Inputs { spans: std::slice::from_ref(&(0..7)), tokens: &[], planes: &[x, addend] };
        evaluate(&rig.graph, down.value, inputs, weights).unwrap()
    };
    let zeros = vec![0.0; residual.len()];
    let unquantised = product(&gated.expected, &zeros, &rig.model);
    let terms = product(&gated.expected.iter().map(|x| x.abs()).collect::<Vec<_>>(), &zeros, &Magnitudes(&rig.model));
    let of_envelope = |expected: &dyn Fn(usize) -> f32| {
        let envelope = |at: usize| BF16_ENVELOPE * (terms[at] + unquantised[at].abs());
        (0..terms.len()).map(|at| (rows(down.value)[at] - expected(at)).abs() / envelope(at)).fold(0.0, f32::max)
    };
    let (alone, both) = (of_envelope(&|at| down.expected[at]), of_envelope(&|at| residual[at] + unquantised[at]));
    [gated.ratio.unwrap(), down.ratio.unwrap(), alone, both]
}

#[test]
fn every_type_stays_inside_the_bounds_of_its_quantiser_and_its_product() {
    for encoding in vttc_kernels::registry::supported() {
        let columns = [32, 256, 576, 768, 5120].into_iter().filter(|columns| columns % encoding.block_weights() == 0);
        let columns = columns.chain((encoding == Encoding::Q4_K).then_some(17408));
        let cells = [Precision::Balanced, Precision::Exact].map(|precision| {
            let each = columns.clone().map(|columns| ratios(encoding, columns, precision));
            let [quantiser, product, alone, both] =
                each.fold([0.0; 4], |worst: [f32; 4], next| std::array::from_fn(|at| worst[at].max(next[at])));
            let is_plane = encoding == Encoding::F32 || encoding.is_dense() && precision == Precision::Exact;
            let quantiser = if is_plane { "none".into() } else { format!("{quantiser:.3}") };
            format!("{quantiser} | {product:.3} | {alone:.0e} | {both:.2}")
        });
        println!("| {encoding} | {} |", cells.join(" | "));
    }
}
