//! Clears what earlier programs left in a core and a plan's own start does not set, because ttsim refuses it.
//!
//! The facts are from tt-isa-documentation's `SoftReset.md`, `SyncUnit.md`, `BackendConfiguration.md` and the NoC's
//! `MemoryMap.md`.

use zerocopy::IntoBytes;

use super::errand::{self, SYNC_PAGE, configure, for_tensix, select, set_thread, store};
use crate::Error;
use crate::chip::reset::{ALL_HELD, SOFT_RESET};
use crate::chip::{Chip, Tile};

/// Resets the unpackers and the packers, and gives the banks of SrcA and SrcB back to the unpackers. Bit 10, for the
/// matrix unit, must never join them: it can leave columns of Dst dead until the whole chip is reset.
const UNIT_RESETS: u32 = 0x1_80BF;
/// Writing to this register zeroes a whole set of configuration.
const RESET_SET: u32 = 4;
/// What the two sets share: the instruction prefetchers are on and have no limit, and the special modes are off.
const SHARED_CONFIGURATION: [(u32, u32); 6] = [(203, 0), (207, 0), (208, 0x11F), (212, 0), (221, 0), (222, 0)];

fn program() -> Vec<u32> {
    const ONE_IN_X3: u32 = 0x0010_0193; // addi x3, x0, 1
    // A wait for a semaphore outlives a reset. Storing 1 lowers a semaphore and storing 0 raises it, so this ends the
    // waits for room, and then those for a post.
    let step_all = |register| (0..8).map(move |semaphore| store(register, 0x20 + 4 * semaphore, 2));
    let mut words = vec![select(SYNC_PAGE), ONE_IN_X3];
    words.extend([3; 15].into_iter().chain([0]).flat_map(step_all));

    // In each request slot of both NoCs: the length's upper half, and the tiles that a multicast leaves out.
    for slot in [0xFFB2_0000u32, 0xFFB3_0000].into_iter().flat_map(|noc| (noc..).step_by(0x800).take(4)) {
        // A store's offset is signed.
        words.extend([select((slot + 0x800) & !0xFFF), store(0, slot + 0x24, 2), store(0, slot + 0x2C, 2)]);
    }

    // The thread registers left out here are commands, and not settings.
    let mut tensix: Vec<u32> = (0..=41).chain(45..=55).map(|register| set_thread((register, 0))).collect();
    for set in [1, 0] {
        tensix.push(set_thread((0, set)));
        tensix.extend(configure((RESET_SET, 1)));
    }
    tensix.extend(SHARED_CONFIGURATION.into_iter().flat_map(configure));
    words.extend(tensix.into_iter().map(for_tensix));
    words
}

fn reset_units(chip: &mut dyn Chip, cores: &[Tile]) -> Result<(), Error> {
    for &tile in cores {
        for bits in [ALL_HELD | UNIT_RESETS, ALL_HELD] {
            chip.write(tile, SOFT_RESET.into(), bits.as_bytes())?;
        }
    }
    Ok(())
}

/// Leaves the cores held in reset. Only silicon needs more than that.
pub fn wash(chip: &mut dyn Chip, cores: &[Tile]) -> Result<(), Error> {
    cores.iter().try_for_each(|&tile| chip.write(tile, SOFT_RESET.into(), ALL_HELD.as_bytes()))?;
    if !chip.is_silicon() {
        return Ok(());
    }
    reset_units(chip, cores)?;
    // The other two threads only show that nothing is still queued in them.
    errand::run(chip, cores, &[&program(), &[], &[]], "what an earlier program left")?;
    // What was queued behind a wait has now run.
    reset_units(chip, cores)
}
