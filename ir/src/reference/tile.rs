//! The product's inner loop: 6 rows times 16 tokens, which fills 12 of AVX2's 16 registers.

pub(super) const ROWS: usize = 6;
pub(super) const TOKENS: usize = 16;

/// One number for each token.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(align(64))]
pub(super) struct Lanes(pub [f32; TOKENS]);

/// Adds to each row's sums the product of its leading weights with the columns.
type AddTile = fn([&[f32]; ROWS], &[Lanes], &mut [Lanes; ROWS]);

pub(super) fn fastest() -> AddTile {
    #[cfg(target_arch = "x86_64")]
    if let Some(add_tile) = x86::detect() {
        return add_tile;
    }
    portable
}

fn portable(weights: [&[f32]; ROWS], columns: &[Lanes], sums: &mut [Lanes; ROWS]) {
    for (weights, sums) in weights.into_iter().zip(sums) {
        let mut partial = [0.0; TOKENS];
        for (weight, column) in weights.iter().zip(columns) {
            partial = std::array::from_fn(|token| partial[token] + weight * column.0[token]);
        }
        sums.0 = std::array::from_fn(|token| sums.0[token] + partial[token]);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m256, _mm256_add_ps, _mm256_fmadd_ps, _mm256_set1_ps, _mm256_setzero_ps};
    use std::mem::transmute;

    use super::{AddTile, Lanes, ROWS};

    pub fn detect() -> Option<AddTile> {
        // SAFETY: the function is handed out only if the CPU has both features.
        let entry: AddTile = |weights, columns, sums| unsafe { add_tile(weights, columns, sums) };
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(entry)
    }

    #[inline(always)]
    fn registers(lanes: Lanes) -> [__m256; 2] {
        // SAFETY: both types are 16 floats.
        unsafe { transmute(lanes) }
    }

    #[target_feature(enable = "avx2,fma")]
    fn add_tile(weights: [&[f32]; ROWS], columns: &[Lanes], sums: &mut [Lanes; ROWS]) {
        let mut partial = [[_mm256_setzero_ps(); 2]; ROWS];
        let [a, b, c, d, e, f] = weights;
        let count = columns.len();
        let (a, b, c, d, e, f) = (&a[..count], &b[..count], &c[..count], &d[..count], &e[..count], &f[..count]);
        for at in 0..count {
            let [left, right] = registers(columns[at]);
            for (partial, weight) in partial.iter_mut().zip([a[at], b[at], c[at], d[at], e[at], f[at]]) {
                let weight = _mm256_set1_ps(weight);
                *partial = [_mm256_fmadd_ps(weight, left, partial[0]), _mm256_fmadd_ps(weight, right, partial[1])];
            }
        }
        for (sums, partial) in sums.iter_mut().zip(partial) {
            let [left, right] = registers(*sums);
            let total = [_mm256_add_ps(left, partial[0]), _mm256_add_ps(right, partial[1])];
            // SAFETY: both types are 16 floats.
            *sums = unsafe { transmute::<[__m256; 2], Lanes>(total) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use super::*;

    #[test]
    fn both_paths_sum_small_integers_exactly() {
        let weights: [[f32; 9]; ROWS] = from_fn(|row| from_fn(|column| (row * column % 7) as f32 - 3.0));
        let columns: [Lanes; 7] = from_fn(|column| Lanes(from_fn(|token| (token * token + column) as f32)));
        let sum = |row: usize, token: usize| (0..7).map(|at| weights[row][at] * columns[at].0[token]).sum::<f32>();
        for add_tile in [portable, fastest()] {
            let mut sums = [Lanes([1.0; TOKENS]); ROWS];
            add_tile(from_fn(|row| &weights[row][..]), &columns, &mut sums);
            assert_eq!(sums, from_fn(|row| Lanes(from_fn(|token| 1.0 + sum(row, token)))));
        }
    }
}
