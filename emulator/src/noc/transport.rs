//! Carries requests over the links and through the DRAM banks.
//!
//! Data takes each link in turn, first come first served. Packets of a single flit slip between the others, and so
//! only take their hops. Bytes are copied at the moment they land.

use super::{Kind, Request};
use crate::Refusal;
use crate::grid::{CoreId, Link, Node, ROUTERS, Router, TILES};
use crate::machine::{Event, Machine};
use crate::memory::word_at;
use crate::races::Flight;

/// What happens to a packet at its next event.
#[derive(Clone, Copy)]
enum Stage {
    /// A read or an atomic reaches the node that serves it.
    Serve,
    /// The data leaves that node.
    Depart,
    /// The head of the data is at a router, having come over the link with this index.
    Travel {
        at: Router,
        behind: usize,
    },
    Land,
    /// The multicast lands at the receiver with this index.
    Spread(usize),
    Reply {
        old_value: Option<u32>,
    },
}

struct Packet {
    request: Request,
    flight: Option<Flight>,
    stage: Stage,
    flits: u64,
    /// Where the data comes from and goes to.
    from: Router,
    to: Router,
}

/// When each shared resource falls free.
pub(crate) struct Network {
    packets: Vec<Option<Box<Packet>>>,
    spare: Vec<u32>,
    links: Vec<u64>,
    /// In hundredths of a clock.
    banks: [u64; 8],
    ports: [[u64; 3]; 8],
    atomics: [u64; TILES],
    /// For each NoC and tile, with the tile that sent the last multicast through it.
    multicasts: [[(u64, usize); TILES]; 2],
    buffer: Vec<u8>,
}

impl Default for Network {
    fn default() -> Network {
        Network {
            packets: Vec::new(),
            spare: Vec::new(),
            links: vec![0; 2 * ROUTERS * 4],
            banks: [0; 8],
            ports: [[0; 3]; 8],
            atomics: [0; TILES],
            multicasts: [[(0, 0); TILES]; 2],
            buffer: Vec::new(),
        }
    }
}

fn link_index(noc: usize, router: Router, link: Link) -> usize {
    (noc * ROUTERS + router.index()) * 4 + link as usize
}

/// Takes a resource for `duration` from `time` or as soon after as it is free, and returns the start.
fn take(free_at: &mut u64, time: u64, duration: u64) -> u64 {
    let start = time.max(*free_at);
    *free_at = start + duration;
    start
}

impl Machine {
    /// Sets a request on its way, and returns when its slot is free again.
    pub(super) fn launch(&mut self, request: Request, flight: Option<Flight>, time: u64) -> u64 {
        let parameters = &self.parameters;
        let (own, peer) = (Node::Tensix(request.core.tile()).router(), request.peer.router());
        let flits = (request.near.len() as u64).div_ceil(parameters.link_rate);
        let mut packet = Box::new(Packet { request, flight, stage: Stage::Serve, flits, from: own, to: peer });
        let (next, slot_free) = match packet.request.kind {
            Kind::Read | Kind::Atomic { .. } => {
                (packet.from, packet.to) = (peer, own);
                (time + self.flit_time(own, peer, packet.request.noc), time + parameters.interface)
            }
            Kind::Write => {
                let next = self.depart(&mut packet, time);
                (next, next + flits - 1)
            }
            Kind::Multicast => self.reserve_multicast(&mut packet, time),
        };
        let index = self.network.spare.pop().unwrap_or_else(|| {
            self.network.packets.push(None);
            self.network.packets.len() as u32 - 1
        });
        self.network.packets[index as usize] = Some(packet);
        let delay = self.hostile_delay();
        self.schedule(next + delay, Event::Packet(index));
        slot_free
    }

    /// Mostly short, and now and then long enough for a whole barrier to overtake the packet.
    fn hostile_delay(&mut self) -> u64 {
        self.junk.as_mut().map_or(0, |junk| junk.next() % if junk.next() % 8 == 0 { 4096 } else { 128 })
    }

    fn flit_time(&self, from: Router, to: Router, noc: usize) -> u64 {
        2 * self.parameters.interface + self.parameters.hop * from.hops(to, noc)
    }

    fn depart(&mut self, packet: &mut Packet, time: u64) -> u64 {
        let behind = link_index(packet.request.noc, packet.from, Link::In);
        packet.stage = Stage::Travel { at: packet.from, behind };
        take(&mut self.network.links[behind], time, packet.flits) + self.parameters.interface
    }

    /// A multicast first claims all its routers, and holds them until it is through.
    fn reserve_multicast(&mut self, packet: &mut Packet, time: u64) -> (u64, u64) {
        let (parameters, request, from) = (&self.parameters, &mut packet.request, packet.from);
        let (noc, sender) = (request.noc, request.core.tile());
        let hops = |tile: usize| from.hops(Node::Tensix(tile).router(), noc);
        request.receivers.sort_by_cached_key(|&tile| hops(tile));
        let claims = &mut self.network.multicasts[noc];
        let latest = request.receivers.iter().map(|&tile| claims[tile]).max().unwrap_or_default();
        let clashes = latest.0 > time && latest.1 != sender;
        let clash = if clashes { parameters.multicast_clash_per_receiver * request.receivers.len() as u64 } else { 0 };
        let depth = request.receivers.last().map_or(0, |&tile| hops(tile));
        let reserved = time.max(latest.0) + clash + parameters.multicast_reserve_per_hop * depth;
        let start = take(&mut self.network.links[link_index(noc, from, Link::In)], reserved, packet.flits);
        let end = start + packet.flits;
        request.receivers.iter().for_each(|&tile| claims[tile] = (end + parameters.multicast_gap, sender));
        packet.stage = Stage::Spread(0);
        (end + 2 * parameters.interface + parameters.hop * hops(request.receivers[0]), end)
    }

    /// Returns when the bank has moved the last byte.
    fn use_bank(&mut self, bank: usize, port: usize, bytes: usize) -> u64 {
        let (parameters, network) = (&self.parameters, &mut self.network);
        let accepted = take(&mut network.ports[bank][port], self.now * 100, parameters.port_clocks_per_100_requests);
        let duration = bytes as u64 * 10_000 / parameters.bank_bytes_per_100_clocks + 100 * parameters.bank_request;
        (take(&mut network.banks[bank], accepted, duration) + duration).div_ceil(100)
    }

    pub fn move_packet(&mut self, index: u32) -> Result<(), (CoreId, u32, Refusal)> {
        let Some(mut packet) = self.network.packets[index as usize].take() else { return Ok(()) };
        match self.next_stage(&mut packet).map_err(|what| (packet.request.core, packet.request.pc, what))? {
            Some(time) => {
                self.network.packets[index as usize] = Some(packet);
                self.schedule(time, Event::Packet(index));
            }
            None => self.network.spare.push(index),
        }
        Ok(())
    }

    /// Returns the time of the packet's next event, if it has one.
    fn next_stage(&mut self, packet: &mut Packet) -> Result<Option<u64>, Refusal> {
        let (now, noc) = (self.now, packet.request.noc);
        Ok(Some(match packet.stage {
            Stage::Serve => self.serve(packet),
            Stage::Depart => self.depart(packet, now),
            Stage::Travel { at, behind } => self.travel(packet, at, behind),
            Stage::Land if packet.request.kind == Kind::Read => {
                self.fetch(&packet.request);
                self.finish(packet);
                return Ok(None);
            }
            Stage::Land => {
                let old_value = self.deliver(packet, packet.request.peer)?;
                packet.stage = Stage::Reply { old_value };
                let own = Node::Tensix(packet.request.core.tile()).router();
                now + self.flit_time(packet.request.peer.router(), own, noc) + self.hostile_delay()
            }
            Stage::Spread(index) => self.spread(packet, index)?,
            Stage::Reply { old_value } => {
                if let Some(value) = old_value {
                    let (tile, near) = (packet.request.core.tile(), packet.request.near.clone());
                    self.tiles[tile].l1[near.clone()].copy_from_slice(&value.to_le_bytes());
                    self.changed(tile, near, now, false);
                }
                self.finish(packet);
                return Ok(None);
            }
        }))
    }

    fn serve(&mut self, packet: &mut Packet) -> u64 {
        packet.stage = Stage::Depart;
        match (packet.request.peer, packet.request.kind) {
            (Node::Tensix(tile), Kind::Atomic { .. }) => {
                packet.stage = Stage::Land;
                let start = take(&mut self.network.atomics[tile], self.now, self.parameters.atomic_interval);
                start + self.parameters.atomic_latency
            }
            (Node::Tensix(_), _) => self.now,
            (Node::Dram { bank, port }, _) => {
                self.use_bank(bank, port, packet.request.near.len()) + self.parameters.dram_read_latency - packet.flits
            }
            (Node::Host, _) => self.now + 2 * self.parameters.host_latency,
        }
    }

    fn travel(&mut self, packet: &mut Packet, at: Router, behind: usize) -> u64 {
        let (parameters, links, noc) = (&self.parameters, &mut self.network.links, packet.request.noc);
        let mut head = self.now + parameters.hop * at.hops(packet.to, noc);
        if packet.flits > 1 {
            let (link, next) = at.step(packet.to, noc);
            let index = link_index(noc, at, link);
            head = take(&mut links[index], self.now, packet.flits);
            links[behind] += (head - self.now).min(packet.flits) * parameters.blocking_percent / 100;
            if link != Link::Out {
                packet.stage = Stage::Travel { at: next, behind: index };
                return head + parameters.hop;
            }
        }
        packet.stage = Stage::Land;
        let tail = head + packet.flits + parameters.interface;
        match (packet.request.kind, packet.request.peer) {
            (Kind::Write, Node::Dram { bank, port }) => {
                self.use_bank(bank, port, packet.request.near.len()).max(tail) + self.parameters.dram_write_latency
            }
            (Kind::Write, Node::Host) => tail + parameters.host_latency,
            _ => tail,
        }
    }

    fn spread(&mut self, packet: &mut Packet, index: usize) -> Result<u64, Refusal> {
        let (noc, own) = (packet.request.noc, packet.from);
        let receivers = &packet.request.receivers;
        let out = |tile: usize| own.hops(Node::Tensix(tile).router(), noc);
        let (tile, here) = (receivers[index], out(receivers[index]));
        self.deliver(packet, Node::Tensix(tile))?;
        if let Some(&next) = receivers.get(index + 1) {
            packet.stage = Stage::Spread(index + 1);
            return Ok(self.now + self.parameters.hop * (out(next) - here) + self.hostile_delay() / 16);
        }
        // The acknowledgements are counted together, when the last would be back.
        let round_trip = |&tile: &usize| out(tile) + Node::Tensix(tile).router().hops(own, noc);
        let hops_left = receivers.iter().map(round_trip).max().unwrap_or(here) - here;
        packet.stage = Stage::Reply { old_value: None };
        Ok(self.now + 2 * self.parameters.interface + self.parameters.hop * hops_left + receivers.len() as u64)
    }

    fn copy_l1(&mut self, from: usize, source: std::ops::Range<usize>, to: usize, target: std::ops::Range<usize>) {
        let buffer = &mut self.network.buffer;
        buffer.clear();
        buffer.extend_from_slice(&self.tiles[from].l1()[source]);
        self.tiles[to].l1()[target].copy_from_slice(buffer);
    }

    fn fetch(&mut self, request: &Request) {
        let (own, near, far) = (request.core.tile(), request.near.clone(), request.far.clone());
        match request.peer {
            Node::Tensix(tile) => self.copy_l1(tile, far, own, near.clone()),
            Node::Dram { bank, .. } => self.banks[bank].read(far.start, &mut self.tiles[own].l1[near.clone()]),
            Node::Host => self.tiles[own].l1[near.clone()].copy_from_slice(&self.host[far]),
        }
        self.changed(own, near, self.now, request.noc == 0);
    }

    /// Lands a write or an atomic. Returns the word that an atomic found.
    fn deliver(&mut self, packet: &Packet, node: Node) -> Result<Option<u32>, Refusal> {
        let request = &packet.request;
        let (own, near, far) = (request.core.tile(), request.near.clone(), request.far.clone());
        if let (Some(races), Some(flight)) = (&mut self.races, &packet.flight) {
            races.land(flight, node, far.clone())?;
        }
        let mut old_value = None;
        match node {
            Node::Tensix(tile) => {
                if let Kind::Atomic { addend } = request.kind {
                    let counter = &mut self.tiles[tile].l1()[far.clone()];
                    let old = *old_value.insert(word_at(counter, 0));
                    counter.copy_from_slice(&old.wrapping_add(addend).to_le_bytes());
                } else {
                    self.copy_l1(own, near, tile, far.clone());
                }
                self.changed(tile, far, self.now, false);
            }
            Node::Dram { bank, .. } => self.banks[bank].write(far.start, &self.tiles[own].l1[near]),
            Node::Host => {
                self.host[far].copy_from_slice(&self.tiles[own].l1[near]);
                self.host_has_news = true;
            }
        }
        Ok(old_value)
    }

    fn finish(&mut self, packet: &Packet) {
        if let Some(races) = &mut self.races {
            races.replied(&packet.request);
        }
        self.count_replies(&packet.request);
    }
}
