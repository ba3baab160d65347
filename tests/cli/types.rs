//! The product kernel: every weight type against the host, IQ3_XXS against ggml, and the cost of Q4_K.

use std::sync::Arc;

use vttc_codegen_tt::{Options, Source};
use vttc_emulator::Emulator;
use vttc_ir::blocks::{Fields, decode_row, random_blocks, unpack};
use vttc_ir::{Encoding, Graph, Module, Op};
use vttc_plan::activations::Activations;
use vttc_plan::{CheckedPlan, Plan, Work};
use vttc_runtime::{Device, Engine, HostOptions, Job, Pause};

use crate::support::{Sandbox, chip, chip_name};

/// The self-test uses each type as a table and as a matrix, for many tokens and for one, and compares every op's output.
/// The types with blocks of 32 have 576 and 96 columns.
#[test]
fn every_type_passes_the_self_test_on_the_simulator() {
    let output = Sandbox::new().json(&format!("devices --selftest --device {}", chip_name()));
    let checks = output["selftest"]["checks"].as_array().unwrap();
    assert!(checks.iter().all(|check| check["outcome"] == "passed"), "{checks:?}");
    assert!(checks[0]["name"].as_str().unwrap().contains("minus-zero"));
    for encoding in vttc_kernels::registry::supported() {
        assert!(checks.iter().any(|check| check["name"] == format!("{encoding} products and embedding")), "{encoding}");
    }
    let [bandwidth, barrier] = [0, 1].map(|index| &output["selftest"]["measurements"][index]);
    assert!(bandwidth["measured"].is_null() && barrier["measured"].is_null(), "ttsim has no clock");
    assert!((1.0..=512.0).contains(&bandwidth["emulated"].as_f64().unwrap()), "{bandwidth}");
    assert!(barrier["emulated"].as_f64().unwrap() > 0.0);
}

/// A plan whose logits are one product with `matrix`. With a second slot, a prompt's head takes many tokens.
fn one_product(encoding: Encoding, rows: usize, columns: usize, matrix: &[u8]) -> Arc<CheckedPlan> {
    products(encoding, [rows, columns], matrix, &["logits"])
}

/// The same with a norm and a product for each name. With more than one the matrix must be square.
fn products(encoding: Encoding, [rows, columns]: [usize; 2], matrix: &[u8], names: &[&str]) -> Arc<CheckedPlan> {
    let mut graph = Graph::default();
    let mut add = |op: Op, name: &str, operands: &[_]| graph.add(op, name, operands).unwrap();
    let token = add(Op::Token, "token", &[]);
    let vector = add(Op::Weight { encoding: Encoding::F32, rows: 1, columns }, "vector", &[]);
    let mut x = None;
    for name in names {
        let weight = add(Op::Weight { encoding, rows, columns }, &format!("{name}.matrix"), &[]);
        let weight = add(Op::Dequant, &format!("{name}.values"), &[weight]);
        let input = x.unwrap_or_else(|| add(Op::Gather, "row", &[token, weight]));
        let input = add(Op::RmsNorm { epsilon: 1e-6 }, &format!("{name}.norm"), &[input, vector]);
        x = Some(add(Op::MatMul, name, &[input, weight]));
    }

    let (name, module) = ("one product", &Module::new(graph));
    let source = Source { name, architecture: name, module, context_limit: 128, vocabulary: vec![], skipped: vec![] };
    let compiled = vttc_codegen_tt::compile(source, &Options { cores: 2, slots: 2, ..Options::default() }).unwrap();
    let (vector, row_bytes) = (1f32.to_le_bytes().repeat(columns), encoding.row_bytes(columns));
    let rows = |name: &str, rows: std::ops::Range<usize>| {
        if name == "vector" { &vector[..] } else { &matrix[rows.start * row_bytes..rows.end * row_bytes] }
    };
    let file = tempfile::tempfile().unwrap();
    compiled.write(&file, &rows, &|_| Ok(())).unwrap();
    Arc::new(vttc_plan::check(Plan::map(&file).unwrap()).unwrap())
}

/// The difference between two widths leaves out the start, the barriers and the sampler. Taking it at two heights
/// leaves out the embedding and the norm too.
#[test]
fn q4_k_takes_at_most_a_twentieth_of_an_instruction_per_weight() {
    let ([low, high], [narrow, wide]) = ([256, 1280], [512, 2560]);
    let instructions = |rows: usize, columns: usize| {
        let plan = one_product(Encoding::Q4_K, rows, columns, &random_blocks(Encoding::Q4_K, 2, rows * columns, 0.05));
        let emulator = Emulator::new(vttc_emulator::Options::default());
        let probe = emulator.probe();
        let mut engine = Engine::load(plan, Device::Chip(Box::new(emulator)), &mut |_| Ok(())).unwrap();
        engine.generate(&Job::new(vec![1], 1)).unwrap();
        probe.executed().iter().map(|riscv| riscv.instructions).sum::<u64>()
    };
    let widening = |rows: usize| instructions(rows, wide) - instructions(rows, narrow);
    let per_weight = (widening(high) - widening(low)) as f64 / ((high - low) * (wide - narrow)) as f64;
    println!("Q4_K: {per_weight:.4} instructions per weight (emulated)");
    // A matrix instruction meets 256 weights, so no kernel can do with fewer.
    assert!((1.0 / 256.0..=0.05).contains(&per_weight), "{per_weight}");
}

const BLOCK_BYTES: usize = 98;

/// ggml's `block_q8_K`, less its sums.
struct Block {
    scale: f32,
    values: [i8; 256],
}

/// Rows of IQ3_XXS with scales below 2, then activations, from a linear congruential generator.
fn operands(rows: usize, blocks: usize) -> (Vec<u8>, Vec<Block>) {
    let mut state = blocks as u32;
    let mut next = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
    };
    let matrix = (0..rows * blocks * BLOCK_BYTES).map(|at| next() & if at % BLOCK_BYTES == 1 { 0xBF } else { 0xFF });
    let matrix = matrix.collect();
    let block = |_| Block {
        scale: (1.0 + f32::from(next())) / 3000.0,
        values: std::array::from_fn(|_| next().cast_signed().max(-127)),
    };
    (matrix, (0..blocks).map(block).collect())
}

/// The arithmetic of ggml's scalar dot product: an exact integer for each block, scaled and added up in order.
fn ggml_dot(row: &[u8], x: &[Block]) -> f32 {
    let (mut sum, mut fields, mut scale) = (0.0, Fields::default(), [0.0]);
    for (block, x) in row.chunks(BLOCK_BYTES).zip(x) {
        unpack(Encoding::IQ3_XXS, block, &mut fields);
        decode_row(Encoding::F16, &block[..2], &mut scale);
        let term =
            |at: usize| i32::from(fields.weights[at]) * i32::from(fields.scales[at / 32]) * i32::from(x.values[at]);
        sum += scale[0] * x.scale * (0..256).map(term).sum::<i32>() as f32;
    }
    0.25 * sum
}

/// The answers are those of `ggml_vec_dot_iq3_xxs_q8_K_generic` (llama.cpp f5e6915, GCC, `-ffp-contract=off`).
#[test]
fn our_account_of_ggmls_dot_product_gives_its_answers() {
    for (blocks, bits) in [(1, 0x3EF0_D0B1), (2, 0xC518_CFCD), (7, 0xC5F2_5EA5), (20, 0xC5FB_9820)] {
        let (row, x) = operands(1, blocks);
        assert_eq!(ggml_dot(&row, &x).to_bits(), bits, "{blocks} blocks");
    }
}

/// A record with the block as its first token, and the same shift throughout. IQ3_XXS has no use for the sums.
fn record(block: &Block, layout: Activations, shift: i32) -> Vec<u8> {
    let mut bytes = vec![0; layout.record_bytes() as usize];
    for (column, &value) in (0..).zip(&block.values) {
        let (slice, within) = (column / 16, column as usize % 16);
        if layout.tokens == 1 {
            let bits = (f32::from(value) * 2f32.powi(shift - 125)).to_bits() >> 16;
            bytes[Activations::lone_slice(0, slice) as usize..].as_chunks_mut().0[within] = (bits as u16).to_le_bytes();
        } else {
            let row = layout.row(0, slice, 0) as usize;
            bytes[row] = 8 + shift as u8;
            bytes[layout.rows() as usize + 16 * row + within] = value.unsigned_abs() | value as u8 & 0x80;
        }
    }
    bytes[layout.unit_offset(0) as usize..].as_chunks_mut().0.fill((block.scale / 2f32.powi(shift)).to_le_bytes());
    bytes
}

/// Steps through a prompt, puts `x` in place of the start of the first product's input, and returns the bits of its first result.
fn planted_product(plan: &Arc<CheckedPlan>, device: Device, prompt: usize, x: &[Block], shift: i32) -> Vec<u32> {
    let commands: Vec<_> = plan.manifest().commands().collect();
    let (rows, mut result) = (plan.manifest().vocabulary_size, Vec::new());
    let mut inspect = |pause: &mut Pause| {
        if let Some((next, Work::Product(product))) = commands.get(pause.command + 1).map(|next| (next, next.work)) {
            for (index, block) in (0..).zip(x) {
                pause.write(next.operands[2].buffer, index, &record(block, product.activations(), shift))?;
            }
        }
        if commands[pause.command].work.product().is_some() {
            for index in 0..rows.div_ceil(256) {
                let bytes = pause.read(commands[pause.command].operands[3].buffer, index)?;
                result.extend(bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)));
            }
        }
        Ok(())
    };
    let mut engine = Engine::load(plan.clone(), device, &mut |_| Ok(())).unwrap();
    engine.set_eager(true);
    engine.submit(&Job::new(vec![0; prompt], 1)).unwrap();
    while !engine.is_idle() {
        engine.poll_inspecting(&mut inspect).unwrap();
    }
    result.truncate(rows as usize);
    result
}

#[test]
fn iq3_xxs_equals_ggmls_dot_product_given_its_activations() {
    let shapes = [2, 32, 75, 300].into_iter().flat_map(|rows| [1, 2, 3, 7, 20].map(|blocks| (rows, blocks)));
    for (index, (rows, blocks)) in shapes.enumerate() {
        let (matrix, x) = operands(rows, blocks);
        let expected: Vec<u32> = matrix.chunks(blocks * BLOCK_BYTES).map(|row| ggml_dot(row, &x).to_bits()).collect();
        let plan = one_product(Encoding::IQ3_XXS, rows, 256 * blocks, &matrix);
        // The kernels for one token and for many take turns, and so do the shifts.
        let (prompt, shift) = (if index % 2 == 0 { 1 } else { 8 }, index as i32 / 2 % 4);
        let host = planted_product(&plan, Device::Host(HostOptions::default()), prompt, &x, shift);
        assert_eq!(host, expected, "host, {rows} rows of {blocks} blocks");
        assert_eq!(
            planted_product(&plan, Device::Chip(chip()), prompt, &x, shift),
            expected,
            "{rows} rows, {blocks} blocks"
        );
    }
}

/// A span's sum times its scale comes closest to what the chip's multiply-add holds exactly when every field is at its
/// limit. The first row is such a one, and makes the activations, which are then all at their limit too.
#[test]
fn the_largest_sums_and_the_least_scales_agree() {
    let (rows, columns) = (64, 512);
    for (encoding, floats) in [(Encoding::Q4_K, 0..4), (Encoding::Q5_K, 0..4), (Encoding::Q6_K, 208..210)] {
        let mut matrix = random_blocks(encoding, 3, rows * columns, 0.05);
        for (index, block) in matrix.chunks_mut(encoding.block_bytes()).enumerate().take(72) {
            let row = index / 2;
            let (codes, scales) = [(0xFF, 0xFF), (0x00, 0x80), (0xFF, 0x7F), (0x00, 0xFF)][row % 4];
            let scale_bytes = if encoding == Encoding::Q6_K { 192..208 } else { 4..16 };
            block.fill(codes);
            block[scale_bytes].fill(scales);
            let halves: [u16; 9] = [0x1C01, 0x9555, 0x0001, 0x83FF, 0x0400, 0x0000, 0x8000, 0x7BFF, 0x3BFF];
            let pair = [halves[row % 9], halves[(row / 4 + 1) % 9]];
            block[floats.clone()]
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(pair)
                .for_each(|(to, half)| *to = half.to_le_bytes());
        }
        assert_devices_agree(encoding, [rows, columns], &matrix);
    }
}

/// Each leg's sum comes near 2^24 here, since the activations and the weights are all large and of one sign. So adding the legs one
/// after the other would round up to three times, where a wide step rounds once.
#[test]
fn the_legs_of_a_tile_are_rounded_once() {
    for (encoding, scales, high_bits) in [(Encoding::Q6_K, 192..208, 128..192), (Encoding::IQ4_XS, 4..8, 2..4)] {
        let mut matrix = random_blocks(encoding, 5, 256 * 256, 0.05);
        for block in matrix.chunks_mut(encoding.block_bytes()) {
            block[high_bits.clone()].fill(0);
            if encoding == Encoding::Q6_K {
                block[scales.clone()].iter_mut().for_each(|scale| *scale = 0x80 | *scale & 7);
            } else {
                block[scales.start..].iter_mut().for_each(|two| *two &= 0x11);
            }
        }
        let plan = products(encoding, [256, 256], &matrix, &["body", "logits"]);
        let host = || Device::Host(HostOptions::default());
        let wide = planted_product(&plan, Device::Chip(chip()), 70, &[], 0);
        for prompt in [1, 2, 70] {
            for (index, device) in [host(), Device::Chip(chip())].into_iter().enumerate() {
                assert_eq!(planted_product(&plan, device, prompt, &[], 0), wide, "{encoding}, {prompt}, {index}");
            }
        }
    }
}

fn assert_devices_agree(encoding: Encoding, [rows, columns]: [usize; 2], matrix: &[u8]) {
    let plan = one_product(encoding, rows, columns, matrix);
    let expected = planted_product(&plan, Device::Host(HostOptions::default()), 1, &[], 0);
    assert_eq!(expected.len(), rows);
    for prompt in [1, 2] {
        let emulator = Box::new(Emulator::new(vttc_emulator::Options::default()));
        let devices = [Device::Host(HostOptions::default()), Device::Chip(emulator), Device::Chip(chip())];
        for (index, device) in devices.into_iter().enumerate() {
            assert_eq!(planted_product(&plan, device, prompt, &[], 0), expected, "{encoding}, {prompt}, {index}");
        }
    }
}

/// The first two rows give the largest sums. In each other row the exponents fall from a height of its own, down to the
/// subnormals, so that many weights lie halfway between two whole numbers.
#[test]
fn rounded_weights_agree_at_ties_and_at_the_ends_of_their_range() {
    let (rows, columns) = (64, 288);
    for (encoding, fraction_bits, one, highest) in [(Encoding::F16, 10, 15, 30), (Encoding::BF16, 7, 127, 230)] {
        let weight = |index: usize| {
            let (row, noise) = (index / columns, (index as u32).wrapping_mul(0x9E37_79B1) >> 8);
            let exponent = ((row * highest / (rows - 1)) as u32).saturating_sub(noise % 18);
            match row {
                0 | 1 => (row as u32) << 15 | ((one << fraction_bits) - 1),
                _ => noise & 0x8000 | exponent << fraction_bits | ((noise >> 5) % (1 << fraction_bits)),
            }
        };
        let matrix: Vec<u8> = (0..rows * columns).flat_map(|index| (weight(index) as u16).to_le_bytes()).collect();
        assert_devices_agree(encoding, [rows, columns], &matrix);
    }
}
