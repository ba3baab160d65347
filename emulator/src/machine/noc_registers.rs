//! The registers through which a tile uses its two NoCs.

use super::Machine;
use crate::Refusal;
use crate::grid::{CoreId, Node, coordinate};
use crate::request::{Counter, Request};

pub(crate) const SEND: u32 = 0x40;
const INITIATOR_BYTES: u32 = 0x800;
const CLEAR_OUTSTANDING: u32 = 0x60;
/// `NIU_CFG_0`, and what the firmware puts there. It reads as if an earlier program had turned the request FIFOs on.
const SETTINGS: u32 = 0x100;
const FIRMWARE_SETTINGS: u32 = 0x6001;
const REQUEST_FIFOS: u32 = 1 << 16;
const OWN_COORDINATE: u32 = 0x148;
/// The counts of atomic replies, write acknowledgements and read replies.
const REPLIES: u32 = 0x200;
const OUTSTANDING: u32 = 0x240;

fn is_initiator_register(offset: u32) -> bool {
    offset < 4 * INITIATOR_BYTES && matches!(offset % INITIATOR_BYTES, 0..=0x20 | 0x28)
}

impl Machine {
    /// A look at a busy initiator moves `time` on to when it is free, which is what polling it comes to.
    pub fn read_noc_register(&mut self, core: CoreId, noc: usize, offset: u32, time: &mut u64) -> Result<u32, Refusal> {
        let interface = &self.tiles[core.tile()].interfaces[noc];
        let initiator = (offset / INITIATOR_BYTES) as usize;
        let (counter, value) = match offset {
            SETTINGS => return Ok(FIRMWARE_SETTINGS | REQUEST_FIFOS),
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
            _ if initiator < 4 && offset % INITIATOR_BYTES == SEND => {
                *time = interface.initiators[initiator].free_at.max(*time);
                if let Some(races) = &mut self.races {
                    races.rules.initiator_seen_free(core, noc, initiator);
                }
                return Ok(0);
            }
            _ if is_initiator_register(offset) => {
                return Ok(interface.initiators[initiator].registers[offset as usize % 0x800 / 4]);
            }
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
        let initiator = (offset / INITIATOR_BYTES) as usize;
        if offset == CLEAR_OUTSTANDING {
            return interface.clear_outstanding(value);
        }
        if offset == SETTINGS {
            require!(value == FIRMWARE_SETTINGS, "NoC {noc} is modelled only with the firmware's settings");
            return Ok(());
        }
        // The length's upper half and a multicast's exclusions are only modelled as zero.
        if initiator < 4 && matches!(offset % INITIATOR_BYTES, 0x24 | 0x2C) && value == 0 {
            return Ok(());
        }
        let sends = initiator < 4 && offset % INITIATOR_BYTES == SEND;
        require!(sends || is_initiator_register(offset), "no known NoC register can be written at offset {offset:#x}");
        if let Some(races) = &mut self.races {
            races.rules.write_initiator(core, noc, initiator)?;
        }
        if !sends {
            interface.initiators[initiator].registers[offset as usize % 0x800 / 4] = value;
            return Ok(());
        }
        require!(value == 1, "a NoC request is sent by writing 1, not {value:#x}");
        let mut request = Request::decode(core, pc, noc, &interface.initiators[initiator].registers, self.banks.len())?;
        let link = std::mem::replace(&mut interface.open_link, request.is_linked.then(|| request.receivers.clone()));
        require!(
            link.as_ref().is_none_or(|receivers| *receivers == request.receivers),
            "a linked multicast is still open on NoC {noc}, and any request but its next part hangs the NoC"
        );
        request.follows_link = link.is_some();
        interface.outstanding[request.id] = interface.outstanding[request.id].wrapping_add(1);
        if matches!(request.peer, Node::Ethernet(_) | Node::Shared) {
            self.admit_far(&request)?;
        }
        let flight = self.races.as_mut().map(|races| races.send(&request, initiator)).transpose()?;
        self.tiles[core.tile()].interfaces[noc].initiators[initiator].free_at = self.launch(request, flight, time);
        Ok(())
    }

    /// Counts the replies to a request.
    pub(super) fn count_replies(&mut self, request: &Request) {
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
