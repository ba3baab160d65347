//! Block decoding against ggml's.

use std::ffi::c_void;

use vttc_ir::Encoding;
use vttc_ir::blocks::{Fields, is_decodable, random_blocks, unpack};
use xxhash_rust::xxh3::xxh3_64;

use crate::support::{Random, decoded};

fn decodable() -> impl Iterator<Item = Encoding> {
    Encoding::all().filter(|&encoding| is_decodable(encoding))
}

/// Random bytes, which reach every codebook entry and every kind of scale, then blocks of one byte or two alternating.
fn trial_bytes(encoding: Encoding) -> Vec<u8> {
    let mut random = Random(encoding as u64);
    let mut bytes: Vec<u8> = (0..encoding.row_bytes(1 << 18)).map(|_| random.below(256) as u8).collect();
    for (even, odd) in (0..=255).flat_map(|byte| [byte, 0x00, 0x80, 0x83, 0x7b, 0xfb].map(|odd| (byte, odd))) {
        bytes.extend([even, odd].iter().cycle().take(encoding.block_bytes()));
    }
    // All ones, but for a finite half at each place and at its multiples.
    for at in 0..encoding.block_bytes() - 1 {
        bytes.extend((0..encoding.block_bytes()).map(|byte| if byte % (at + 2) == at + 1 { 0xfb } else { 0xff }));
    }
    bytes
}

/// A hash of each type's decoded trial bytes. The payload of a NaN depends on the compiler, so all count as one.
fn hashes(decode: impl Fn(Encoding, &[u8]) -> Vec<f32>) -> String {
    let line = |encoding| {
        let values = decode(encoding, &trial_bytes(encoding));
        let bits: Vec<u8> = values.iter().flat_map(|&x| if x.is_nan() { [255; 4] } else { x.to_le_bytes() }).collect();
        format!("{encoding} {:016x}\n", xxh3_64(&bits))
    };
    decodable().filter(|&encoding| encoding != Encoding::F32).map(line).collect()
}

#[test]
fn decoding_has_the_bits_of_ggml() {
    assert_eq!(hashes(decoded), include_str!("ggml-hashes.txt"));
}

/// `GGML_BASE=/path/to/libggml-base.so cargo test -p vttc-ir -- --ignored remake`. The file is from ggml 0.12.0.
#[test]
#[ignore = "needs a build of ggml, and rewrites ggml-hashes.txt"]
fn remake_the_hashes_with_ggml() {
    let path = std::env::var("GGML_BASE").expect("GGML_BASE should be the path of libggml-base");
    // SAFETY: loading ggml only fills its tables.
    let library = unsafe { libloading::Library::new(path) }.unwrap();
    let theirs = hashes(|encoding, bytes| {
        let symbol = match encoding {
            Encoding::F16 => "ggml_fp16_to_fp32_row".into(),
            Encoding::BF16 => "ggml_bf16_to_fp32_row".into(),
            _ => format!("dequantize_row_{}", encoding.name().to_lowercase().replace("_k", "_K")),
        };
        let mut values = vec![0.0; bytes.len() / encoding.block_bytes() * encoding.block_weights()];
        // SAFETY: all these functions have this signature, and both buffers hold the count that is passed.
        unsafe {
            let decode = library.get::<unsafe extern "C" fn(*const c_void, *mut f32, i64)>(symbol.as_bytes()).unwrap();
            decode(bytes.as_ptr().cast(), values.as_mut_ptr(), values.len() as i64);
        }
        values
    });
    std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/ir/ggml-hashes.txt"), &theirs).unwrap();
    assert_eq!(hashes(decoded), theirs);
}

#[test]
fn unpacking_leaves_nothing_of_the_block_before() {
    for encoding in decodable().filter(|encoding| !encoding.is_dense()) {
        let block = random_blocks(encoding, 1, encoding.block_weights(), 1.0);
        let mut used = Fields { weights: [1; 256], scales: [1; 16], mins: [1; 16], halves: [1; 16] };
        let mut fresh = Fields::default();
        unpack(encoding, &block, &mut used);
        unpack(encoding, &block, &mut fresh);
        assert_eq!(used, fresh, "{encoding}");
    }
}

#[test]
fn random_blocks_are_centred_and_have_the_spread_asked_for() {
    for (encoding, spread) in decodable().flat_map(|encoding| [0.01, 0.7].map(|spread| (encoding, spread))) {
        let values = decoded(encoding, &random_blocks(encoding, 5, 1 << 16, spread));
        let mean = |power| values.iter().map(|x| (x / spread).powi(power)).sum::<f32>() / values.len() as f32;
        // There are at least 2048 independent scales, so 0.1 is over four standard errors.
        assert!(mean(1).abs() < 0.1 && (mean(2).sqrt() - 1.0).abs() < 0.1, "{encoding}: {} {}", mean(1), mean(2));
        assert_ne!(random_blocks(encoding, 5, 256, spread), random_blocks(encoding, 6, 256, spread));
    }
}
