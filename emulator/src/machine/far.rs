//! A machine's side of the [fabric](crate::fabric): requests to its Ethernet tiles, and to the host memory that chips share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use vttc_isa::ethernet::{BUSY, COMMAND, STATUS, UNFINISHED_WRITES};

use super::{Event, Machine};
use crate::Refusal;
use crate::fabric::{ETHERNET_TILES, Fabric};
use crate::grid::Node;
use crate::noc::take;
use crate::races::Flight;
use crate::request::{Kind, Request};

/// A chip's place in a fabric.
pub(crate) struct Seat {
    fabric: Arc<Mutex<Fabric>>,
    pub chip: usize,
    /// When the latest request for each Ethernet tile's registers gets there.
    register_times: [u64; ETHERNET_TILES],
    /// When PCIe is free again, towards the chip and towards the host.
    pcie_free_at: [u64; 2],
}

impl Seat {
    pub fn new(fabric: Arc<Mutex<Fabric>>, chip: usize) -> Seat {
        Seat { fabric, chip, register_times: [0; ETHERNET_TILES], pcie_free_at: [0; 2] }
    }

    pub fn fabric(&self) -> MutexGuard<'_, Fabric> {
        self.fabric.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn seated(seat: &mut Option<Seat>) -> Result<&mut Seat, Refusal> {
    seat.as_mut()
        .ok_or_else(|| "this chip has no Ethernet and shares no memory, and such an access hangs the NoC".into())
}

impl Machine {
    /// Refuses what must not be asked for yet.
    pub(super) fn admit_far(&mut self, request: &Request) -> Result<(), Refusal> {
        let seat = seated(&mut self.seat)?;
        let is_checked = self.races.is_some() && request.kind == Kind::Read && !request.is_for_register();
        let reader = (seat.chip, request.core);
        if is_checked { seat.fabric().memory(seat.chip, request.peer).inbox.ask(reader, &request.far) } else { Ok(()) }
    }

    /// Requests for registers keep their order.
    pub(super) fn register_arrival(&mut self, tile: usize, time: u64) -> u64 {
        self.seat.as_mut().map_or(time, |seat| take(&mut seat.register_times[tile], time, 1))
    }

    /// When a request's bytes have crossed PCIe.
    pub(super) fn cross_pcie(&mut self, request: &Request, time: u64) -> u64 {
        let direction = usize::from(request.kind == Kind::Write);
        let rate = [self.parameters.pcie_read_rate, self.parameters.pcie_write_rate][direction];
        let clocks = (request.near.len() as u64).div_ceil(rate);
        self.seat.as_mut().map_or(time, |seat| take(&mut seat.pcie_free_at[direction], time, clocks) + clocks)
    }

    /// Returns what a read gets.
    pub(super) fn use_register(
        &mut self,
        tile: usize,
        request: &Request,
        flight: Option<&Flight>,
    ) -> Result<Option<u32>, Refusal> {
        let (delay, is_unlucky) = (self.hostile_delay(), self.junk.as_mut().is_some_and(|junk| junk.next() % 4 == 0));
        let (seat, register) = (seated(&mut self.seat)?, request.far.start as u32);
        let (end, mut fabric) = ([seat.chip, tile], seat.fabric());
        if let Some(value) = request.inline {
            let arrival = fabric.set(end, [register, value], [self.now, 4 * delay], &self.parameters)?;
            drop(fabric);
            arrival.inspect(|&time| self.schedule(time, Event::Link { tile: tile as u8, core: request.core }));
            return Ok(None);
        }
        Ok(Some(match register {
            COMMAND => 0,
            STATUS if is_unlucky || fabric.is_busy(end, self.now) => BUSY,
            STATUS => {
                self.races
                    .as_mut()
                    .zip(flight)
                    .into_iter()
                    .for_each(|(races, flight)| races.queue_is_idle(tile, flight));
                0
            }
            UNFINISHED_WRITES if is_unlucky => 1,
            UNFINISHED_WRITES => {
                fabric.memory(seat.chip, request.peer).inbox.settle((seat.chip, request.core));
                0
            }
            _ => refuse!("no known register of an Ethernet tile can be read at {register:#x}"),
        }))
    }

    pub(super) fn read_far(&mut self, request: &Request) {
        let Some(seat) = &self.seat else { return };
        let (reader, mut fabric) = ((seat.chip, request.core), seat.fabric());
        let memory = fabric.memory(seat.chip, request.peer);
        self.tiles[request.core.tile()].l1[request.near.clone()].copy_from_slice(&memory.bytes[request.far.clone()]);
        memory.inbox.answer(reader, &request.far);
        if request.peer == Node::Shared {
            memory.inbox.settle(reader);
        }
    }

    pub(super) fn write_far(&mut self, request: &Request) -> Result<(), Refusal> {
        let seat = seated(&mut self.seat)?;
        let mut fabric = seat.fabric();
        if let Node::Ethernet(tile) = request.peer {
            let is_free = !fabric.is_sending([seat.chip, tile], &request.far);
            require!(is_free, "this overwrites what a link may still have to send again, at {:#x}", request.far.start);
        }
        let memory = fabric.memory(seat.chip, request.peer);
        memory.bytes[request.far.clone()].copy_from_slice(&self.tiles[request.core.tile()].l1[request.near.clone()]);
        if request.peer == Node::Shared && self.races.is_some() {
            memory.inbox.arrive(request.far.clone())
        } else {
            Ok(())
        }
    }

    pub fn deliver_on_link(&mut self, tile: usize) -> Result<(), Refusal> {
        let seat = seated(&mut self.seat)?;
        seat.fabric().deliver([seat.chip, tile], self.races.is_some())
    }
}
