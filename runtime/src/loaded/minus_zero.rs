//! Asks one core what its unpacker makes of every BFP4 and BFP2 code. The ISA pages specify minus zero, but nobody has
//! published a card's result for it under a forced exponent.
//!
//! The program multiplies a face whose column c holds code c by activations that are 1 to 8 on the diagonal, with the
//! registers set as for a product.

use vttc_isa::Asm;
use vttc_isa::configuration::{self, *};
use vttc_isa::tensix::*;
use vttc_plan::tile::code_value;
use zerocopy::IntoBytes;

use super::chore::{self, configure, set_thread, settle};
use super::wash::wash;
use crate::Error;
use crate::chip::{Chip, Tile, Topology};

/// Bits in a code, the number of its format, and what the forced exponent makes a code of 1 worth.
const TRIALS: [(usize, u32, i32); 2] = [(4, BFP4, 1), (2, BFP2, 4)];
const ROWS: usize = 8;
const NAME: &str = "the trial of the minus-zero codes";

const ACTIVATIONS: u32 = 0x1000;
/// These two have 512 bytes for each format.
const CODES: u32 = 0x2000;
const RESULTS: u32 = 0x3000;

fn program(asm: &mut Asm) {
    let line = |address: u32| address / 16 - 1;
    set_thread(asm, thread_values());
    set_thread(asm, [(CONFIGURATION_SET, NUMBERS), (SRC_A_FROM_ADDRESS, 4), (SOURCE_MODES, 0), (DST_MODES, 0)]);
    configure(asm, configuration::VALUES.map(|(register, values)| (register, values[NUMBERS as usize])));
    configure(asm, [(PACK_ROW, 0), (B_ADDRESS, line(ACTIVATIONS))]);
    let everyone = UNPACKER_A | UNPACKER_B | THE_PACKER;
    asm.tensix(SETADCXY.with([everyone, 15]));
    asm.tensix(SETADCZW.with([everyone, 0, 15]));
    asm.tensix(SETADCXX.with([UNPACKER_A | UNPACKER_B, 0, 1023]));
    asm.tensix(SETADCXX.with([THE_PACKER, 0, 15]));
    asm.tensix(SETRWC.with([15]));

    for (offset, (_, format, _)) in (0..).step_by(512).zip(TRIALS) {
        configure(asm, unpack_a_as(format));
        configure(asm, [(A_ADDRESS, line(CODES + offset)), (PACK_ADDRESS, line(RESULTS + offset))]);
        asm.tensix(ZEROACC.with([1, 1, 0]));
        (0..2).for_each(|unit| asm.tensix(UNPACR.with([unit, 0, 0, 1, 1, 1])));
        asm.tensix(MVMUL.with([RELEASE_A | RELEASE_B, 0, 0]));
        settle(asm);
        (0..2).for_each(|is_last| asm.tensix(PACR.with([is_last])));
        asm.tensix(SETADCXY.with([THE_PACKER, 2]));
        settle(asm);
    }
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
    chore::run(chip, &[tile], &[&program], NAME)?;
    chip.read(tile, RESULTS.into(), results.as_mut_bytes())?;
    Ok(results)
}

/// Tries all 16 BFP4 and all 4 BFP2 codes on the first core, whose L1 it overwrites. Leaves the chip at full power.
pub fn try_minus_zero(chip: &mut dyn Chip) -> Result<(), Error> {
    chip.set_busy(true)?;
    let tile = Tile { x: chip.topology().columns[0], y: Topology::ROWS.start };
    let (mut wrong, mut only_minus_zero) = (Vec::new(), true);
    for ((bits, _, worth), rows) in TRIALS.into_iter().zip(run(chip, tile)?) {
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
