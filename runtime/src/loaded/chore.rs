//! A *chore* is a small program that belongs to no plan, and runs once to its end. It overwrites a little of L1.

use std::time::{Duration, Instant};

use vttc_isa::tensix::{
    BLOCK_ALL, MATRIX, NOP, PACKER, SCALAR_UNIT, SETC16, SETDMAREG, SFPU, STALLWAIT, UNPACKERS, WRCFG,
};
use vttc_isa::tile::{
    ALL_HELD, DST_CLOCK_GATING, GATHERING_OFF, SOFT_RESET, SYNC_PAGE, THREAD_IDLE, TRISC_ENTRIES_ON, trisc_entry,
    trisc_held,
};
use vttc_isa::{Alu, Asm, Reg, assemble};
use zerocopy::IntoBytes;

use super::PATIENCE;
use crate::Error;
use crate::chip::{Chip, Tile};

/// Each of these has a share for each TRISC. A packer that a stopped plan left waiting can still write to that plan's
/// scratch memory, so they lie outside it.
const DONE: u32 = 0x700;
const PROGRAMS: u32 = 0x14_0000;
const PROGRAM_BYTES: u32 = 0x2000;

/// The registers that a chore may use.
pub const ADDRESS: Reg = Reg(2);
pub const VALUE: Reg = Reg(3);

/// What one TRISC does.
pub type Body<'a> = &'a dyn Fn(&mut Asm);

/// Holds the thread until every unit is done with it.
pub fn settle(asm: &mut Asm) {
    asm.tensix(STALLWAIT.with([BLOCK_ALL, SCALAR_UNIT | UNPACKERS | PACKER | MATRIX | SFPU]));
}

pub fn set_thread(asm: &mut Asm, values: impl IntoIterator<Item = (u32, u32)>) {
    values.into_iter().for_each(|(register, value)| asm.tensix(SETC16.with([register, value])));
}

pub fn configure(asm: &mut Asm, values: impl IntoIterator<Item = (u32, u32)>) {
    for (register, value) in values {
        asm.tensix(SETDMAREG.with([1, value >> 16]));
        asm.tensix(SETDMAREG.with([0, value & 0xFFFF]));
        settle(asm);
        asm.tensix(WRCFG.with([register, 0]));
        asm.tensix(NOP.with([]));
    }
}

fn program(trisc: u32, body: Body) -> Vec<u32> {
    assemble(|asm| {
        asm.constant(VALUE, GATHERING_OFF);
        asm.set_csr_bits(VALUE);
        asm.fence();
        asm.constant(ADDRESS, DST_CLOCK_GATING);
        asm.store(Reg::ZERO, ADDRESS, 0);
        body(asm);

        // A thread counts as idle even while it holds a wait, unless an instruction is stuck behind that.
        // The wait leaves the packer out: it is undefined after a PACR that a stopped plan left there (ISA `PACR.md`).
        asm.tensix(STALLWAIT.with([BLOCK_ALL, SCALAR_UNIT | UNPACKERS | MATRIX | SFPU]));
        asm.tensix(NOP.with([]));
        asm.constant(ADDRESS, SYNC_PAGE);
        asm.store(Reg::ZERO, ADDRESS, THREAD_IDLE);
        asm.load(VALUE, ADDRESS, THREAD_IDLE);
        asm.alu_with(Alu::Or, VALUE, VALUE, 1, ADDRESS);
        asm.fence();
        asm.store(VALUE, Reg::ZERO, (DONE + 4 * trisc) as i32);
        let end = asm.here();
        asm.jump(end);
    })
}

/// Runs `bodies[n]` on TRISC n of each core, which must be held in reset and is so again afterwards. Returns the cores
/// that had not finished after so many clocks and so much time.
pub fn attempt(
    chip: &mut dyn Chip,
    cores: &[Tile],
    bodies: &[Body],
    (clocks, time): (u64, Duration),
) -> Result<Vec<Tile>, Error> {
    let programs: Vec<(u32, Vec<u32>)> = (0..).zip(bodies).map(|(trisc, body)| (trisc, program(trisc, body))).collect();
    let running = programs.iter().fold(ALL_HELD, |held, (trisc, _)| held & !trisc_held(*trisc));
    let mut done = vec![0u32; bodies.len()];
    for &tile in cores {
        chip.write(tile, DONE.into(), done.as_bytes())?;
        for (trisc, words) in &programs {
            let entry = PROGRAMS + trisc * PROGRAM_BYTES;
            chip.write(tile, entry.into(), words.as_bytes())?;
            chip.write(tile, trisc_entry(*trisc).into(), entry.as_bytes())?;
        }
        chip.write(tile, TRISC_ENTRIES_ON.into(), ((1u32 << bodies.len()) - 1).as_bytes())?;
        chip.write(tile, SOFT_RESET.into(), running.as_bytes())?;
    }
    let (start, when, mut late) = (chip.advance()?, Instant::now(), Vec::new());
    for &tile in cores {
        loop {
            let is_late = chip.advance()? - start >= clocks && when.elapsed() >= time;
            chip.read(tile, DONE.into(), done.as_mut_bytes())?;
            if !done.contains(&0) || is_late {
                break;
            }
        }
        late.extend(done.contains(&0).then_some(tile));
        chip.write(tile, SOFT_RESET.into(), ALL_HELD.as_bytes())?;
    }
    Ok(late)
}

/// Fails if any core is `late`, and names the first by its place among the `cores`.
pub fn ensure_finished(cores: &[Tile], late: &[Tile], chore: &str) -> Result<(), Error> {
    let Some((core, tile)) = cores.iter().enumerate().find(|(_, tile)| late.contains(tile)) else { return Ok(()) };
    Err(Error::Stuck { cores: format!("core {core} at ({}, {}) is", tile.x, tile.y), commands: chore.into() })
}

/// As [`attempt`], for a chore that every core must finish.
pub fn run(chip: &mut dyn Chip, cores: &[Tile], bodies: &[Body], name: &str) -> Result<(), Error> {
    ensure_finished(cores, &attempt(chip, cores, bodies, PATIENCE)?, name)
}
