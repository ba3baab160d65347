//! Short kernels as assembly, so that a change to the lowering can be read in review.

use vttc_ir::Rowwise as Kind;
use vttc_kernels::ops::rowwise::{NormFactor, Rowwise};
use vttc_kernels::ops::terms::Terms;
use vttc_kernels::{Kernel, Operand, Reach, Route, RowSet, Shape, disassemble};

/// Each operand lies as its declaration needs: in the core's own L1, or else spread over four cores.
fn assembly(kernel: &dyn Kernel) -> String {
    let shape = |operand: Operand| {
        let (reach, spread) = if operand.route == Route::Local { (Reach::Leader, 1) } else { (Reach::Cores, 4) };
        Shape { reach, spread, record_bytes: operand.records.bytes.unwrap_or(64) }
    };
    let built = kernel.build(kernel.operands().into_iter().map(shape).collect());
    disassemble(0, &built.assemble(&bumpalo::Bump::new()))
}

#[test]
fn the_factor_of_a_norm() {
    let kind = Kind::RmsNorm { epsilon: 1e-6 };
    let norm = Rowwise { kind, width: 64, quantise: None, tokens: 1, vector: true, row_set: RowSet::All, cores: 1 };
    insta::assert_snapshot!(assembly(&NormFactor(norm)));
}

#[test]
fn the_sum_of_two_tiles_terms() {
    insta::assert_snapshot!(assembly(&Terms { first: 0, width: 256, tiles: 2, tokens: 1 }));
}
