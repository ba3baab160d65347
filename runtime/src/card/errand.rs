//! Small programs that belong to no plan, and run once to their end. They overwrite the bottom of L1.
//!
//! Opcodes and registers are from ttsim's `data/bh/tensix_isa.json` and `tensix_regs.json`.

use std::time::Instant;

use zerocopy::IntoBytes;

use super::PATIENCE;
use crate::Error;
use crate::chip::reset::{ALL_HELD, COMPUTE_ENTRY, SOFT_RESET};
use crate::chip::{Chip, Tile};

/// Each of these has a share for each TRISC.
const DONE: u32 = 0x700;
const PROGRAMS: u32 = 0x4000;
const PROGRAM_BYTES: u32 = 0x2000;

/// The page through which a TRISC waits for Tensix and reaches the semaphores.
pub const SYNC_PAGE: u32 = 0xFFE8_0000;
pub const STALL_FOR_ALL: u32 = 0xA2FF_881F;
const FENCE: u32 = 0x0FF0_000F;

/// `lui x2, page`
pub const fn select(page: u32) -> u32 {
    page | 0x137
}

/// `sw source, offset(base)`
pub const fn store(source: u32, offset: u32, base: u32) -> u32 {
    (offset >> 5 & 0x7F) << 25 | source << 20 | base << 15 | (offset & 31) << 7 | 0x2023
}

/// SETC16.
pub fn set_thread((register, value): (u32, u32)) -> u32 {
    0xB2 << 24 | register << 16 | value
}

/// SETDMAREG for each half of the value, then WRCFG and the NOP that it needs.
pub fn configure((register, value): (u32, u32)) -> [u32; 5] {
    let half = |index: u32, half: u32| 0x45 << 24 | half << 8 | index;
    [half(1, value >> 16), half(0, value & 0xFFFF), STALL_FOR_ALL, 0xB0 << 24 | register, 0x02 << 24]
}

/// A TRISC hands a word that is rotated left by two to its Tensix thread.
pub fn for_tensix(word: u32) -> u32 {
    word.rotate_left(2)
}

fn complete(trisc: u32, body: &[u32]) -> Vec<u32> {
    // Turns off the fusing of Tensix words and the gating of Dst's clock.
    let start = [
        select(1 << 18),
        0x7C01_2073, // csrrs x0, 0x7c0, x2
        FENCE,
        select(0xFFB1_2000),
        store(0, 0x240, 2),
    ];
    // Waits until the Tensix thread is idle, and says so.
    let finish = [
        select(SYNC_PAGE),
        store(0, 4, 2),
        0x0041_2103, // lw x2, 4(x2)
        0x0001_7113, // andi x2, x2, 0
        FENCE,
        0x0011_0113, // addi x2, x2, 1
        store(2, DONE + 4 * trisc, 0),
        0x0000_006F, // jal x0, 0
    ];
    [&start, body, &finish].concat()
}

/// Runs `bodies[n]` on TRISC n of each core, which must be held in reset and is so again afterwards.
pub fn run(chip: &mut dyn Chip, cores: &[Tile], bodies: &[&[u32]], name: &str) -> Result<(), Error> {
    let (entries, enable) = COMPUTE_ENTRY;
    let (triscs, mut done) = ((1u32 << bodies.len()) - 1, vec![0u32; bodies.len()]);
    for &tile in cores {
        chip.write(tile, DONE.into(), done.as_bytes())?;
        for (trisc, body) in (0..).zip(bodies) {
            let entry = PROGRAMS + trisc * PROGRAM_BYTES;
            chip.write(tile, entry.into(), complete(trisc, body).as_bytes())?;
            chip.write(tile, (entries + 4 * trisc).into(), entry.as_bytes())?;
        }
        chip.write(tile, enable.into(), triscs.as_bytes())?;
        chip.write(tile, SOFT_RESET.into(), (ALL_HELD & !(triscs << 12)).as_bytes())?;
    }
    let (start, when, mut stuck) = (chip.advance()?, Instant::now(), None);
    for (core, &tile) in cores.iter().enumerate() {
        while stuck.is_none() {
            let is_late = chip.advance()? - start >= PATIENCE.0 && when.elapsed() >= PATIENCE.1;
            chip.read(tile, DONE.into(), done.as_mut_bytes())?;
            if !done.contains(&0) {
                break;
            }
            stuck = is_late.then(|| format!("core {core} at ({}, {}) is", tile.x, tile.y));
        }
        chip.write(tile, SOFT_RESET.into(), ALL_HELD.as_bytes())?;
    }
    stuck.map_or(Ok(()), |cores| Err(Error::Stuck { cores, commands: name.into() }))
}
