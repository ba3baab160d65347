//! Asks one core what its unpacker makes of every BFP4 and BFP2 code, since only ttsim vouches for minus zero.
//!
//! The program multiplies a face whose column c holds code c by activations that are 1 to 8 on the diagonal, with
//! the registers set as for a product: keep them in step with `kernels/src/lower/units.rs`.

use vttc_plan::tile::code_value;
use zerocopy::IntoBytes;

use super::errand::{self, STALL_FOR_ALL, configure, for_tensix, set_thread};
use super::wash::wash;
use crate::Error;
use crate::chip::{Chip, Tile, Topology};

/// Bits in a code, the number of its format, and what the forced exponent makes a code of 1 worth.
const FORMATS: [(usize, u32, i32); 2] = [(4, 7, 1), (2, 15, 4)];
const ROWS: usize = 8;
const NAME: &str = "the trial of the minus-zero codes";

const ACTIVATIONS: u32 = 0x1000;
/// These two have 512 bytes for each format.
const CODES: u32 = 0x2000;
const RESULTS: u32 = 0x3000;

const THREAD_REGISTERS: [(u32, u32); 11] =
    [(0, 0), (1, 0), (2, 1), (3, 0), (5, 4), (7, 0), (12, 0), (28, 0), (37, 4), (41, 0), (47, 0)];
#[rustfmt::skip]
const CONFIGURATION: [(u32, u32); 33] = [
    // bf16 sources, and f32 in Dst.
    (0, 0), (1, 0x6AAA_0000), (2, 0), (220, 0),
    // The packer writes bf16.
    (12, 32 << 16), (13, 0), (14, 0), (15, 0), (17, 0), (18, 1), (20, 0), (21, 0), (24, 0xFFFF), (28, 1 << 8), (68, 0),
    (70, 0x551), (71, 0), (180, 0),
    // Unpacker A forces an exponent of 254.
    (50, 254), (56, 0), (57, 0), (59, 0), (65, 0x1_0001), (73, 0x101), (84, 64), (86, 1024), (92, 0),
    // Unpacker B reads bf16.
    (112, 1024 << 16 | 0x15), (113, 0x1_0001), (119, 0), (120, 0x25), (121, 1), (124, ACTIVATIONS / 16 - 1),
];

const REWIND: [u32; 5] = [
    0x51E0_000F, // SETADCXY: all counters to 0
    0x54E0_000F, // SETADCZW: likewise
    0x5E6F_FC00, // SETADCXX: the unpackers take 1024 values
    0x5E80_3C00, // SETADCXX: the packer takes 16
    0x3700_000F, // SETRWC: the matrix unit's counters to 0
];
const MULTIPLY: [u32; 9] = [
    0x100C_0000, // ZEROACC: 16 rows
    0x4200_00C1, // UNPACR to SrcA
    0x4280_00C1, // UNPACR to SrcB
    0x26C0_0000, // MVMUL, which releases both
    STALL_FOR_ALL,
    0x4100_0000, // PACR: four rows
    0x4100_0001, // PACR: the last four
    0x5180_0002, // SETADCXY: the packer's row to 0
    STALL_FOR_ALL,
];

fn program() -> Vec<u32> {
    let mut tensix = THREAD_REGISTERS.map(set_thread).to_vec();
    tensix.extend(CONFIGURATION.into_iter().flat_map(configure).chain(REWIND));
    for (offset, (_, format, _)) in (0..).step_by(512).zip(FORMATS) {
        let (codes, results) = ((CODES + offset) / 16 - 1, (RESULTS + offset) / 16 - 1);
        let settings = [(64, 0x10 | format), (72, 0x20 | format), (76, codes), (69, results)];
        tensix.extend(settings.into_iter().flat_map(configure).chain(MULTIPLY));
    }
    tensix.into_iter().map(for_tensix).collect()
}

fn run(chip: &mut dyn Chip, tile: Tile) -> Result<[[[u16; 16]; 16]; 2], Error> {
    let mut activations = [0u16; 1024];
    (0..ROWS).for_each(|row| activations[17 * row] = (((row + 1) as f32 * 2f32.powi(-125)).to_bits() >> 16) as u16);
    let codes = [[0xFEDC_BA98_7654_3210u64; 64], [0xE4E4_E4E4_E4E4_E4E4; 64]];
    let mut results = [[[u16::MAX; 16]; 16]; 2];
    wash(chip, &[tile])?;
    for (address, bytes) in
        [(ACTIVATIONS, activations.as_bytes()), (CODES, codes.as_bytes()), (RESULTS, results.as_bytes())]
    {
        chip.write(tile, address.into(), bytes)?;
    }
    errand::run(chip, &[tile], &[&program()], NAME)?;
    chip.read(tile, RESULTS.into(), results.as_mut_bytes())?;
    Ok(results)
}

/// Tries all 16 BFP4 and all 4 BFP2 codes on the first core, whose L1 it overwrites. Leaves the chip at full power.
pub fn try_minus_zero(chip: &mut dyn Chip) -> Result<(), Error> {
    chip.set_busy(true)?;
    let tile = Tile { x: chip.topology().columns[0], y: Topology::ROWS.start };
    let (mut wrong, mut only_minus_zero) = (Vec::new(), true);
    for ((bits, _, worth), rows) in FORMATS.into_iter().zip(run(chip, tile)?) {
        for code in 0..1 << bits {
            let places = (0..ROWS).flat_map(|row| (code..16).step_by(1 << bits).map(move |column| (row, column)));
            let mut values = places.map(|(row, column)| {
                f32::from_bits(u32::from(rows[row][column]) << 16) / ((row as i32 + 1) * worth) as f32
            });
            let expected = code_value(bits, code) as f32;
            if let Some(value) = values.find(|&value| value != expected) {
                wrong.push(format!("BFP{bits} code {code} as {value}, not {expected}"));
                only_minus_zero &= code == 1 << (bits - 1);
            }
        }
    }
    match wrong.join("; ") {
        _ if wrong.is_empty() => Ok(()),
        found if only_minus_zero => Err(Error::MinusZero { found }),
        found => Err(Error::Fault {
            commands: NAME.into(),
            what: format!("its matrix unit gets ordinary codes wrong: {found}. Reset the card, and report this"),
        }),
    }
}
