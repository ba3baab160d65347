//! What the feeders and the workers of a wide product tell each other.

use vttc_isa::noc::{DESTINATION, LENGTH, SOURCE, TILE};
use vttc_isa::{Alu, Condition, Reg};
use vttc_plan::lane::S;
use vttc_plan::{Target, abi};

use crate::lower::Word;
use crate::lower::core::{ACKS, BLOCKS_LANDED, Core, PLACES_FINISHED, T0, T1, T2};
use crate::lower::noc::{self, WRITES, await_acknowledgements, barrier_initiator};

/// Who multicasts the blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feeders {
    Leader,
    /// The last core of each row of the chip, to that row. A shorter path is sooner reserved and acknowledged.
    Rows,
    /// The same, but the upper rows take the first lap while the lower ones take the second. Each then gets half the bytes.
    RowsByLap,
}

#[derive(Clone, Debug)]
pub enum Signal {
    /// Waits until so many blocks have landed.
    AwaitBlocks(S),
    /// Tells the feeder on this tile that this core is done with the block in this place.
    Finished {
        feeder: S,
        place: S,
    },
    /// The rest are a feeder's. This one takes up the rectangle with these corners, once the leader's multicasts are over.
    TakeRow(S),
    AwaitFinished {
        place: S,
        times: S,
    },
    Multicast {
        address: S,
        bytes: S,
    },
    Announce(S),
    /// Puts all counts back to zero.
    EndFeeding,
}

impl Signal {
    pub fn scalars(&mut self) -> Vec<&mut S> {
        match self {
            Signal::EndFeeding => vec![],
            Signal::AwaitBlocks(a) | Signal::TakeRow(a) | Signal::Announce(a) => vec![a],
            Signal::Finished { feeder: a, place: b }
            | Signal::AwaitFinished { place: a, times: b }
            | Signal::Multicast { address: a, bytes: b } => vec![a, b],
        }
    }

    pub(super) fn lower(&self, core: &mut Core, feeders: Feeders, word: &dyn Fn(S) -> Word) {
        match *self {
            Signal::AwaitBlocks(count) => await_blocks(core, word(count)),
            Signal::Finished { feeder, place } => finished(core, word(feeder), word(place)),
            Signal::TakeRow(corners) => take_row(core, word(corners)),
            Signal::AwaitFinished { place, times } => await_finished(core, word(place), word(times)),
            Signal::Multicast { address, bytes } => multicast(core, feeders, word(address), word(bytes)),
            Signal::Announce(count) => announce(core, feeders, word(count)),
            Signal::EndFeeding => end_feeding(core, feeders),
        }
    }
}

fn await_blocks(core: &mut Core, count: Word) {
    let count = core.in_register(count, T1);
    core.spin_while(BLOCKS_LANDED, Condition::Less, count);
    core.asm.fence();
}

/// T2 becomes the address of a place's count.
fn locate(core: &mut Core, place: Word) {
    let place = core.in_register(place, T2);
    core.asm.alu_with(Alu::Sll, T2, place, 4, T1);
    core.asm.add(T2, T2, PLACES_FINISHED);
}

fn finished(core: &mut Core, feeder: Word, place: Word) {
    core.await_tensix();
    locate(core, place);
    let initiator = barrier_initiator(&mut core.asm, T1);
    initiator.await_free(&mut core.asm);
    let feeder = core.in_register(feeder, T0);
    let asm = &mut core.asm;
    initiator.set(asm, SOURCE + TILE, feeder);
    initiator.set(asm, SOURCE, T2);
    initiator.send(asm);
    initiator.await_free(asm);
    asm.load(T0, Reg::ZERO, abi::LEADER_TILE as i32);
    initiator.set(asm, SOURCE + TILE, T0);
    initiator.set_to(asm, SOURCE, abi::ARRIVED);
}

/// A feeder's multicast must not meet the barrier's release. So the leader awaits that, and then writes its own index, which
/// is not zero, where the others later keep their counts of blocks.
fn take_row(core: &mut Core, corners: Word) {
    let (leader, ready) = (core.asm.label(), core.asm.label());
    noc::branch_if_leader(&mut core.asm, Target::CORES, leader);
    core.spin_while(BLOCKS_LANDED, Condition::Equal, Reg::ZERO);
    let asm = &mut core.asm;
    asm.jump(ready);
    asm.place(leader);
    await_acknowledgements(asm);
    for feeder in (Target::COLUMNS - 1..Target::CORES - 1).step_by(Target::COLUMNS as usize) {
        WRITES.await_free(asm);
        asm.load(T0, Reg::ZERO, (abi::CORE_TILES + 4 * feeder) as i32);
        WRITES.set(asm, DESTINATION + TILE, T0);
        for (register, value) in [(SOURCE, abi::CORE_INDEX), (DESTINATION, BLOCKS_LANDED as u32), (LENGTH, 4)] {
            WRITES.set_to(asm, register, value);
        }
        WRITES.send(asm);
        asm.add(ACKS, ACKS, 1);
    }
    asm.place(ready);
    let corners = core.in_register(corners, T2);
    noc::prepare_for_multicasts(&mut core.asm, corners);
}

fn await_finished(core: &mut Core, place: Word, times: Word) {
    locate(core, place);
    let times = core.in_register(times, T1);
    let top = core.asm.here();
    core.asm.fence();
    core.asm.load(T0, T2, 0);
    core.asm.branch(Condition::Less, T0, times, top);
}

/// Sends it once the last one has been acknowledged.
fn multicast(core: &mut Core, feeders: Feeders, address: Word, bytes: Word) {
    let initiator = barrier_initiator(&mut core.asm, T1);
    initiator.await_free(&mut core.asm);
    for (register, value) in [(SOURCE, address), (DESTINATION, address), (LENGTH, bytes)] {
        let value = core.in_register(value, T2);
        initiator.set(&mut core.asm, register, value);
    }
    await_acknowledgements(&mut core.asm);
    initiator.send(&mut core.asm);
    match feeders {
        Feeders::Leader => core.asm.load(T0, Reg::ZERO, abi::BROADCAST_ACKS as i32),
        Feeders::Rows | Feeders::RowsByLap => core.asm.constant(T0, Target::COLUMNS - 1),
    }
    core.asm.alu(Alu::Add, ACKS, ACKS, T0);
}

fn announce(core: &mut Core, feeders: Feeders, count: Word) {
    await_acknowledgements(&mut core.asm);
    let count = core.in_register(count, T0);
    core.asm.store(count, Reg::ZERO, BLOCKS_LANDED);
    core.load_and_use(Reg::ZERO, BLOCKS_LANDED);
    multicast(core, feeders, Word::Known(BLOCKS_LANDED as u32), Word::Known(4));
}

fn end_feeding(core: &mut Core, feeders: Feeders) {
    (0..2).for_each(|place| core.asm.store(Reg::ZERO, Reg::ZERO, PLACES_FINISHED + 16 * place));
    announce(core, feeders, Word::Known(0));
    if feeders != Feeders::Leader {
        noc::prepare_for_barriers(&mut core.asm, Target::CORES);
    }
}
