//! Clears what earlier programs left in a core and a plan's own start does not set, because ttsim refuses it.
//!
//! A reset stops a RISC-V, but its Tensix thread keeps a wait and up to ten instructions behind that. The facts are
//! from tt-isa-documentation's `SoftReset.md`, `SyncUnit.md`, `BackendConfiguration.md` and the NoC's `MemoryMap.md`.

use std::time::Duration;

use vttc_isa::configuration::{CONFIGURATION_SET, RESET_SET, SHARED_VALUES, thread_settings};
use vttc_isa::tensix::{HAND_OVER_ZEROS, NOP, UNPACR_NOP};
use vttc_isa::tile::{ALL_HELD, SEMAPHORES, SOFT_RESET, SYNC_PAGE, UNITS_HELD};
use vttc_isa::{Alu, Asm, Reg, noc};
use zerocopy::IntoBytes;

use super::chore::{self, ADDRESS, VALUE, configure, set_thread};
use crate::Error;
use crate::chip::{Chip, Tile};

const NAME: &str = "what an earlier program left";
/// Every second round lets at least one of a thread's eleven instructions go.
const ROUNDS: u32 = 24;
/// A round takes a few thousand clocks, unless a thread is stuck.
const ROUND_PATIENCE: (u64, Duration) = (1_000_000, Duration::ZERO);

/// Lowers each semaphore to zero, which ends the waits for room, and then raises it, which ends those for a post.
///
/// A Blackhole leaves a zero as it is, though `SyncUnit.md` does not promise that of later chips. Reading first would not
/// avoid it, since the instructions that this lets go lower semaphores too.
fn release_semaphores(asm: &mut Asm) {
    asm.constant(ADDRESS, SYNC_PAGE);
    asm.constant(VALUE, 1);
    for value in [VALUE; 15].into_iter().chain([Reg::ZERO]) {
        (0..8).for_each(|semaphore| asm.store(value, ADDRESS, SEMAPHORES + 4 * semaphore));
    }
}

/// Gives the matrix unit both banks of SrcA and of SrcB, for any product that waits for its operands.
fn feed_zeros(asm: &mut Asm) {
    [0, 1, 0, 1].into_iter().for_each(|unit| asm.tensix(UNPACR_NOP.with([unit, HAND_OVER_ZEROS])));
}

/// A thread that was stopped while it recorded a REPLAY takes up to 32 more instructions for that.
fn end_recording(asm: &mut Asm) {
    (0..32).for_each(|_| asm.tensix(NOP.with([])));
}

/// Lets all three threads run out. The order matters: resetting the units first would take away the banks that the
/// instructions behind a semaphore need.
fn empty_threads(chip: &mut dyn Chip, cores: &[Tile]) -> Result<(), Error> {
    let mut stuck = cores.to_vec();
    for round in 0..ROUNDS {
        let first = |asm: &mut Asm| {
            release_semaphores(asm);
            end_recording(asm);
        };
        // Banks that nothing takes block this thread too, so a round without them follows.
        let third = |asm: &mut Asm| {
            end_recording(asm);
            if round % 2 == 1 {
                feed_zeros(asm);
            }
        };
        let late = chore::attempt(chip, &stuck, &[&first, &end_recording, &third], ROUND_PATIENCE)?;
        for tile in std::mem::replace(&mut stuck, late) {
            for bits in [ALL_HELD | UNITS_HELD, ALL_HELD] {
                chip.write(tile, SOFT_RESET.into(), bits.as_bytes())?;
            }
        }
        if stuck.is_empty() {
            break;
        }
    }
    chore::ensure_finished(cores, &stuck, NAME)
}

fn clear_thread(asm: &mut Asm) {
    set_thread(asm, thread_settings().map(|register| (register, 0)));
}

/// The other settings are the firmware's.
fn stop_queueing_requests(asm: &mut Asm) {
    for interface in [0, 1].map(|noc| noc::initiator(noc, 0)) {
        asm.constant(ADDRESS, interface);
        asm.load(VALUE, ADDRESS, noc::SETTINGS);
        asm.alu_with(Alu::And, VALUE, VALUE, !noc::QUEUES_REQUESTS, ADDRESS);
        asm.constant(ADDRESS, interface);
        asm.store(VALUE, ADDRESS, noc::SETTINGS);
    }
}

/// Also clears what the threads share.
fn clear_core(asm: &mut Asm) {
    stop_queueing_requests(asm);
    for (noc, number) in (0..2).flat_map(|noc| (0..4).map(move |number| (noc, number))) {
        asm.constant(ADDRESS, noc::initiator(noc, number));
        asm.store(Reg::ZERO, ADDRESS, noc::LENGTH_UPPER);
        asm.store(Reg::ZERO, ADDRESS, noc::EXCLUDED);
    }
    clear_thread(asm);
    for set in [1, 0] {
        set_thread(asm, [(CONFIGURATION_SET, set)]);
        configure(asm, [(RESET_SET, 1)]);
    }
    configure(asm, SHARED_VALUES);
}

/// Leaves the cores held in reset. Only silicon needs more than that.
pub fn wash(chip: &mut dyn Chip, cores: &[Tile]) -> Result<(), Error> {
    cores.iter().try_for_each(|&tile| chip.write(tile, SOFT_RESET.into(), ALL_HELD.as_bytes()))?;
    if !chip.is_silicon() {
        return Ok(());
    }
    empty_threads(chip, cores)?;
    chore::run(chip, cores, &[&clear_core, &clear_thread, &clear_thread], NAME)
}
