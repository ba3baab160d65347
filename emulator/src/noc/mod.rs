//! The registers through which a tile uses its two NoCs.

mod request;
mod transport;

pub(crate) use request::{HOST_BASE, Kind, Request};
pub(crate) use transport::Network;

use crate::Refusal;
use crate::grid::{CoreId, coordinate};
use crate::machine::Machine;
use crate::memory::Junk;

pub(crate) const SEND: u32 = 0x40;
const SLOT_BYTES: u32 = 0x800;
const CLEAR_OUTSTANDING: u32 = 0x60;
const OWN_COORDINATE: u32 = 0x148;
/// The counts of atomic replies, write acknowledgements and read replies.
const REPLIES: u32 = 0x200;
const OUTSTANDING: u32 = 0x240;

/// One of the counters that tell a core that its requests are done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Counter {
    Replies(usize),
    Outstanding(usize),
}

#[derive(Clone, Copy, Default)]
struct Slot {
    registers: [u32; 11],
    free_at: u64,
}

pub(crate) struct Interface {
    slots: [Slot; 4],
    replies: [u32; 3],
    outstanding: [u8; 16],
    /// A multicast counts one up, and one down for each receiver, so an earlier program can leave any count behind.
    outstanding_is_junk: bool,
}

impl Interface {
    pub fn new(junk: Option<Junk>) -> Interface {
        let mut interface = Interface {
            slots: Default::default(),
            replies: [0; 3],
            outstanding: [0; 16],
            outstanding_is_junk: junk.is_some(),
        };
        if let Some(mut junk) = junk {
            interface.slots.iter_mut().for_each(|slot| slot.registers.fill_with(|| junk.word()));
            // Close to the top, so that they soon wrap.
            interface.replies.fill_with(|| junk.word() | !0xFF);
        }
        interface
    }

    pub fn clear_outstanding(&mut self, ids: u32) -> Result<(), Refusal> {
        require!(ids == 0xFFFF, "the outstanding counts can only be cleared all at once, not by {ids:#x}");
        (self.outstanding, self.outstanding_is_junk) = ([0; 16], false);
        Ok(())
    }
}

fn is_slot_register(offset: u32) -> bool {
    offset < 4 * SLOT_BYTES && matches!(offset % SLOT_BYTES, 0..=0x20 | 0x28)
}

impl Machine {
    /// A look at a busy slot moves `time` on to when it is free, which is what polling it comes to.
    pub fn read_noc_register(&mut self, core: CoreId, noc: usize, offset: u32, time: &mut u64) -> Result<u32, Refusal> {
        let interface = &self.tiles[core.tile()].interfaces[noc];
        let slot = (offset / SLOT_BYTES) as usize;
        let (counter, value) = match offset {
            OWN_COORDINATE => return Ok(coordinate(core.tile()).bits()),
            REPLIES..=0x208 => {
                let index = (offset - REPLIES) as usize / 4;
                (Counter::Replies(index), interface.replies[index])
            }
            OUTSTANDING..=0x27C => {
                require!(
                    !interface.outstanding_is_junk,
                    "the outstanding counts of NoC {noc} were never cleared: write 0xffff to its register {CLEAR_OUTSTANDING:#x} before any request"
                );
                let id = (offset - OUTSTANDING) as usize / 4;
                (Counter::Outstanding(id), interface.outstanding[id].into())
            }
            _ if slot < 4 && offset % SLOT_BYTES == SEND => {
                *time = interface.slots[slot].free_at.max(*time);
                if let Some(races) = &mut self.races {
                    races.rules.slot_seen_free(core, noc, slot);
                }
                return Ok(0);
            }
            _ if is_slot_register(offset) => return Ok(interface.slots[slot].registers[offset as usize % 0x800 / 4]),
            _ => refuse!("no known NoC register can be read at offset {offset:#x}"),
        };
        if let Some(races) = &mut self.races {
            races.counter_read(core, noc, counter)?;
        }
        Ok(value)
    }

    pub fn write_noc_register(
        &mut self,
        core: CoreId,
        pc: u32,
        noc: usize,
        offset: u32,
        value: u32,
        time: u64,
    ) -> Result<(), Refusal> {
        let interface = &mut self.tiles[core.tile()].interfaces[noc];
        let slot = (offset / SLOT_BYTES) as usize;
        if offset == CLEAR_OUTSTANDING {
            return interface.clear_outstanding(value);
        }
        // The length's upper half and a multicast's exclusions are only modelled as zero.
        if slot < 4 && matches!(offset % SLOT_BYTES, 0x24 | 0x2C) && value == 0 {
            return Ok(());
        }
        let sends = slot < 4 && offset % SLOT_BYTES == SEND;
        require!(sends || is_slot_register(offset), "no known NoC register can be written at offset {offset:#x}");
        if let Some(races) = &mut self.races {
            races.rules.write_slot(core, noc, slot)?;
        }
        if !sends {
            interface.slots[slot].registers[offset as usize % 0x800 / 4] = value;
            return Ok(());
        }
        require!(value == 1, "a NoC request is sent by writing 1, not {value:#x}");
        let request = Request::decode(core, pc, noc, &interface.slots[slot].registers, self.banks.len())?;
        interface.outstanding[request.id] = interface.outstanding[request.id].wrapping_add(1);
        let flight = self.races.as_mut().map(|races| races.send(&request, slot)).transpose()?;
        self.tiles[core.tile()].interfaces[noc].slots[slot].free_at = self.launch(request, flight, time);
        Ok(())
    }

    /// Counts the replies to a request.
    fn count_replies(&mut self, request: &Request) {
        let (tile, replies) = (request.core.tile(), request.receivers.len().max(1));
        let interface = &mut self.tiles[tile].interfaces[request.noc];
        let (index, id) = (request.kind.reply_counter(), request.id);
        interface.replies[index] = interface.replies[index].wrapping_add(replies as u32);
        interface.outstanding[id] = interface.outstanding[id].wrapping_sub(replies as u8);
        let base = 0xFFB2_0000 + 0x10000 * request.noc;
        for address in [base + REPLIES as usize + 4 * index, base + OUTSTANDING as usize + 4 * id] {
            self.changed(tile, address..address + 4, self.now, request.noc == 0);
        }
    }
}
