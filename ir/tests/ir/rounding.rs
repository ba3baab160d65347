//! The models of the narrow types.

use vttc_ir::rounding::{quantise, store};
use vttc_ir::{CacheType, Precision};

#[test]
fn each_sixteen_values_take_the_least_shift() {
    let row = |firsts: [[f32; 2]; 5]| firsts.map(|pair| [&pair[..], &[0.0; 14]].concat()).concat();
    let mut found = row([[-1016.0, 13.0], [508.0, 13.0], [254.0, 13.2], [127.0, 13.2], [128.0, 13.2]]);
    quantise(Precision::Balanced, &mut found);
    assert_eq!(found, row([[-1016.0, 16.0], [508.0, 12.0], [254.0, 14.0], [127.0, 13.0], [128.0, 14.0]]));
}

#[test]
fn the_unit_grows_until_any_64_values_stay_within_their_bound() {
    let rounded = |common: f32| {
        let mut row = [vec![1016.0], vec![common; 63], vec![2.6; 16]].concat();
        quantise(Precision::Balanced, &mut row);
        row[64]
    };
    // The sums are 3536, 4166, 13616 and 65024, so the units are 1, 2, 4 and 17.
    assert_eq!([40.0, 50.0, 200.0, 1016.0].map(rounded), [3.0, 2.0, 4.0, 0.0]);
}

#[test]
fn each_256_values_have_their_own_unit() {
    let mut found = [[16256.0, 2.6].repeat(128), vec![0.0; 256], vec![8128.0, 2.6]].concat();
    quantise(Precision::Exact, &mut found);
    assert_eq!(found, [[16256.0, 3.0].repeat(128), vec![0.0; 256], vec![8128.0, 2.5]].concat());
}

#[test]
fn caches_round_as_documented() {
    let stored = |stored, mut row: [f32; 4]| {
        store(stored, &mut row);
        row
    };
    assert_eq!(stored(CacheType::F16, [2049.0, 2051.0, -1e9, 6e-5]), [2048.0, 2052.0, -65504.0, 0.0]);
    assert_eq!(stored(CacheType::Bf16, [257.0, 259.0, -1.0, 0.0]), [256.0, 260.0, -1.0, 0.0]);
    assert_eq!(stored(CacheType::Q8_0, [-254.0, 3.2, 0.9, 100.0]), [-254.0, 4.0, 0.0, 100.0]);
}
