//! What lies between chips: their Ethernet tiles, the links, and host memory that all reach.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use vttc_isa::ethernet::{self, port};
use vttc_runtime::chip::HOST_MEMORY_BYTES;

use crate::grid::{CoreId, Node};
use crate::memory::{Junk, span};
use crate::{Parameters, Refusal};

pub(crate) const ETHERNET_TILES: usize = 12;
/// A longer write is data, and a shorter one a flag that tells of it.
pub(crate) const LONGEST_FLAG: usize = 16;

/// A core of a chip.
pub(crate) type Reader = (usize, CoreId);

struct Arrival {
    bytes: Range<usize>,
    serial: u64,
    is_read: bool,
}

/// Memory that other chips write. In the hostile mode, each of their writes must be read once, and only by a core that has seen a
/// flag at its end or after it.
#[derive(Default)]
pub(crate) struct Inbox {
    arrivals: Vec<Arrival>,
    count: u64,
    /// For each reader, the first arrival that it has not heard of, and the first that it does not know to have landed.
    heard: HashMap<Reader, [u64; 2]>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> usize {
    a.end.min(b.end).saturating_sub(a.start.max(b.start))
}

impl Inbox {
    pub fn arrive(&mut self, bytes: Range<usize>) -> Result<(), Refusal> {
        for old in self.arrivals.extract_if(.., |old| overlap(&old.bytes, &bytes) > 0) {
            require!(old.is_read, "another chip overwrites a message at {:#x} that nobody has read", old.bytes.start);
        }
        self.count += 1;
        self.arrivals.push(Arrival { is_read: bytes.len() <= LONGEST_FLAG, bytes, serial: self.count });
        Ok(())
    }

    /// A core asks for some bytes.
    pub fn ask(&self, reader: Reader, bytes: &Range<usize>) -> Result<(), Refusal> {
        if bytes.len() <= LONGEST_FLAG {
            return Ok(());
        }
        let ([flagged, landed], at) = (self.heard.get(&reader).copied().unwrap_or_default(), bytes.start);
        let new = || self.arrivals.iter().filter(|it| !it.is_read && overlap(&it.bytes, bytes) > 0);
        let is_there = new().map(|it| overlap(&it.bytes, bytes)).sum::<usize>() == bytes.len();
        require!(
            is_there && new().all(|it| it.serial < flagged),
            "no flag has told of the message at {at:#x} that this reads"
        );
        require!(new().all(|it| it.serial < landed), "the message at {at:#x} may not have landed, though its flag has");
        Ok(())
    }

    /// It gets them.
    pub fn answer(&mut self, reader: Reader, bytes: &Range<usize>) {
        for arrival in self.arrivals.iter_mut().filter(|it| overlap(&it.bytes, bytes) > 0) {
            if bytes.len() <= LONGEST_FLAG && arrival.bytes.end <= bytes.start + LONGEST_FLAG {
                let [flagged, _] = self.heard.entry(reader).or_default();
                *flagged = (arrival.serial + 1).max(*flagged);
            }
            arrival.is_read |= bytes.len() > LONGEST_FLAG;
        }
    }

    /// The core has seen that no write is unfinished.
    pub fn settle(&mut self, reader: Reader) {
        let [flagged, landed] = self.heard.entry(reader).or_default();
        *landed = *flagged;
    }
}

#[derive(Default)]
pub(crate) struct Memory {
    pub bytes: Vec<u8>,
    pub inbox: Inbox,
}

#[derive(Default)]
struct EthernetTile {
    l1: Memory,
    /// The chip and the tile at the link's far end, while it is up.
    peer: Option<[usize; 2]>,
    /// The queue's source, size and destination.
    registers: [u32; 3],
    busy_until: u64,
    /// The source and the destination of each copy that is on its way, and when the last arrives.
    under_way: VecDeque<[Range<usize>; 2]>,
    last_arrival: u64,
}

pub(crate) struct Fabric {
    tiles: Vec<[EthernetTile; ETHERNET_TILES]>,
    pub shared: Memory,
}

impl EthernetTile {
    fn publish(&mut self, address: u32, words: &[u32]) {
        let bytes = self.l1.bytes[address as usize..].as_chunks_mut().0;
        bytes.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = word.to_le_bytes());
    }
}

impl Fabric {
    /// No port has a link yet.
    pub fn new(chips: usize, mut junk: Option<Junk>) -> Fabric {
        let mut tile = |_| {
            let mut tile = EthernetTile::default();
            tile.l1.bytes = vec![0; ethernet::L1_BYTES as usize];
            tile.publish(ethernet::PORT_STATE, &[port::DOWN]);
            // Small numbers are what an earlier run's flags would be.
            let flags = ethernet::FREE.step_by(1 << 12).filter_map(|at| Some((at, junk.as_mut()?.word() % 4)));
            flags.for_each(|(at, word)| tile.publish(at, &[word]));
            tile
        };
        let tiles = (0..chips).map(|_| std::array::from_fn(&mut tile)).collect();
        Fabric { tiles, shared: Memory { bytes: vec![0; HOST_MEMORY_BYTES], inbox: Inbox::default() } }
    }

    /// Each end is a chip and a tile.
    pub fn link(&mut self, ends: [[usize; 2]; 2]) {
        let name = |[chip, tile]: [usize; 2]| [(tile as u32) << 16, 0, 1 + chip as u32];
        for [own @ [chip, tile], far] in [ends, [ends[1], ends[0]]] {
            let tile = &mut self.tiles[chip][tile];
            tile.peer = Some(far);
            tile.publish(ethernet::PORT_STATE, &[port::UP]);
            tile.publish(ethernet::LINK_IS_UP, &[1]);
            tile.publish(ethernet::OWN_END, &name(own));
            tile.publish(ethernet::FAR_END, &name(far));
        }
    }

    /// Takes down the links between two chips. What is sent on them is lost.
    pub fn unplug(&mut self, chips: [usize; 2]) {
        for [own, far] in [chips, [chips[1], chips[0]]] {
            for tile in self.tiles[own].iter_mut().filter(|tile| tile.peer.is_some_and(|peer| peer[0] == far)) {
                tile.peer = None;
                tile.publish(ethernet::RETRAININGS, &[1, 0]);
            }
        }
    }

    /// Of a chip's Ethernet tile, or else the host's.
    pub fn memory(&mut self, chip: usize, node: Node) -> &mut Memory {
        if let Node::Ethernet(tile) = node { &mut self.tiles[chip][tile].l1 } else { &mut self.shared }
    }

    pub fn is_busy(&self, [chip, tile]: [usize; 2], now: u64) -> bool {
        now < self.tiles[chip][tile].busy_until
    }

    /// Writes one of the queue's registers. Returns when a copy that this starts will arrive, if it is held up by `delay`.
    pub fn set(
        &mut self,
        [chip, tile]: [usize; 2],
        [register, value]: [u32; 2],
        [now, delay]: [u64; 2],
        parameters: &Parameters,
    ) -> Result<Option<u64>, Refusal> {
        let tile = &mut self.tiles[chip][tile];
        require!(now >= tile.busy_until, "an Ethernet queue's register is written while the queue is busy");
        if (ethernet::SOURCE..=ethernet::DESTINATION).contains(&register) {
            tile.registers[(register - ethernet::SOURCE) as usize / 4] = value;
            return Ok(None);
        }
        require!(
            [register, value] == [ethernet::COMMAND, ethernet::COPY],
            "unknown write to {register:#x} of an Ethernet tile"
        );
        let [source, size, destination] = tile.registers;
        require!(size > 0 && (source | size | destination) % 16 == 0, "a link copies whole lines of 16 bytes");
        let [source, destination] = [source, destination].map(|address| free_span(address.into(), size as usize));
        tile.under_way.push_back([source?, destination?]);
        tile.busy_until = now + (100 * u64::from(size)).div_ceil(parameters.ethernet_bytes_per_100_clocks);
        tile.last_arrival = (tile.busy_until + parameters.ethernet_latency + delay).max(tile.last_arrival + 1);
        Ok(Some(tile.last_arrival))
    }

    /// A tile's oldest copy arrives. Its source is read only now, as it is if the first attempts were lost.
    pub fn deliver(&mut self, [chip, tile]: [usize; 2], is_hostile: bool) -> Result<(), Refusal> {
        let tile = &mut self.tiles[chip][tile];
        let (Some([source, destination]), Some([chip, far])) = (tile.under_way.pop_front(), tile.peer) else {
            return Ok(());
        };
        let bytes = tile.l1.bytes[source].to_vec();
        let far = &mut self.tiles[chip][far].l1;
        far.bytes[destination.clone()].copy_from_slice(&bytes);
        if is_hostile { far.inbox.arrive(destination) } else { Ok(()) }
    }

    /// Whether a copy on its way may still read some of these bytes.
    pub fn is_sending(&self, [chip, tile]: [usize; 2], bytes: &Range<usize>) -> bool {
        self.tiles[chip][tile].under_way.iter().any(|[source, _]| overlap(source, bytes) > 0)
    }
}

/// The bytes of an access that changes an Ethernet tile's L1.
pub(crate) fn free_span(address: u64, length: usize) -> Result<Range<usize>, Refusal> {
    require!(address >= ethernet::FREE.start.into(), "an Ethernet tile's firmware has {address:#x}");
    span("what an Ethernet tile's firmware leaves free", ethernet::FREE.end as usize, address, length)
}
