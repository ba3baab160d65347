//! Carries requests over the links and through the DRAM banks. Bytes are copied at the moment they land.

use super::{Event, Machine};
use crate::Refusal;
use crate::grid::{CoreId, Link, Node, Router};
use crate::l1_ports::Client;
use crate::memory::word_at;
use crate::noc::{LinkId, take};
use crate::races::Flight;
use crate::request::{Kind, Request};

/// What happens to a packet at its next event.
#[derive(Clone, Copy)]
enum Stage {
    /// A read or an atomic reaches the node that serves it.
    Serve,
    /// The data leaves that node.
    Depart,
    /// The head of the data is at a router, having come over the link `behind`.
    Travel {
        at: Router,
        behind: LinkId,
    },
    Land,
    /// The multicast has its path, and its data can leave.
    Reserved,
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

/// The packets under way, by the index that their events have.
#[derive(Default)]
pub(super) struct Packets {
    all: Vec<Option<Box<Packet>>>,
    spare: Vec<u32>,
    /// For copies from one L1 to another.
    buffer: Vec<u8>,
}

impl Machine {
    /// Sets a request on its way, and returns when its initiator is free again.
    pub(super) fn launch(&mut self, request: Request, flight: Option<Flight>, time: u64) -> u64 {
        let parameters = &self.parameters;
        let (own, peer) = (Node::Tensix(request.core.tile()).router(), request.peer.router());
        let flits = (request.near.len() as u64).div_ceil(parameters.link_rate);
        let mut packet = Box::new(Packet { request, flight, stage: Stage::Serve, flits, from: own, to: peer });
        let is_for_register = packet.request.is_for_register();
        let (next, initiator_free) = match packet.request.kind {
            _ if is_for_register => {
                packet.stage = Stage::Land;
                (self.small_packet(own, peer, packet.request.noc, time), time + parameters.interface)
            }
            Kind::Read | Kind::Atomic { .. } => {
                (packet.from, packet.to) = (peer, own);
                (self.small_packet(own, peer, packet.request.noc, time), time + parameters.interface)
            }
            Kind::Write => {
                let next = self.depart(&mut packet, time);
                (next, next + flits - 1)
            }
            Kind::Multicast => {
                let noc = packet.request.noc;
                packet.request.receivers.sort_by_cached_key(|&tile| own.hops(Node::Tensix(tile).router(), noc));
                packet.stage = Stage::Reserved;
                let reserved = self.links.reserve(&packet.request, time, flits, parameters);
                (reserved, reserved + flits)
            }
        };
        let index = self.packets.spare.pop().unwrap_or_else(|| {
            self.packets.all.push(None);
            self.packets.all.len() as u32 - 1
        });
        let mut next = next + self.hostile_delay();
        if let (true, Node::Ethernet(tile)) = (is_for_register, packet.request.peer) {
            next = self.register_arrival(tile, next);
        }
        self.packets.all[index as usize] = Some(packet);
        self.schedule(next, Event::Packet(index));
        initiator_free
    }

    /// Mostly short, and now and then long enough for a whole barrier to overtake the packet.
    pub(super) fn hostile_delay(&mut self) -> u64 {
        self.junk.as_mut().map_or(0, |junk| junk.next() % if junk.next() % 8 == 0 { 4096 } else { 128 })
    }

    /// When a request or a reply without data arrives.
    fn small_packet(&self, from: Router, to: Router, noc: usize, time: u64) -> u64 {
        self.links.small_packet(noc, from, to, time, &self.parameters) + 2 * self.parameters.interface
    }

    /// What a packet's data loses to the other users of a tile's L1.
    fn l1_delay(&mut self, node: Node, packet: &Packet, time: u64) -> u64 {
        let Node::Tensix(tile) = node else { return 0 };
        let (client, bytes) = ([Client::Noc0, Client::Noc1][packet.request.noc], packet.request.near.len() as u64);
        self.tiles[tile].ports.delay(client, time, packet.flits, bytes, &self.parameters)
    }

    fn depart(&mut self, packet: &mut Packet, time: u64) -> u64 {
        let behind = LinkId::new(packet.request.noc, packet.from, Link::In);
        packet.stage = Stage::Travel { at: packet.from, behind };
        let delay = self.l1_delay(packet.request.ends().0, packet, time);
        self.links.take(behind, time, packet.flits + delay) + delay + self.parameters.interface
    }

    /// Returns when the bank has moved the last byte.
    fn use_bank(&mut self, bank: usize, port: usize, request: &Request) -> u64 {
        self.dram.serve(self.now, [bank, port], request.near.len(), request.kind == Kind::Write, &self.parameters)
    }

    pub fn move_packet(&mut self, index: u32) -> Result<(), (CoreId, u32, Refusal)> {
        let Some(mut packet) = self.packets.all[index as usize].take() else { return Ok(()) };
        match self.next_stage(&mut packet).map_err(|what| (packet.request.core, packet.request.pc, what))? {
            Some(time) => {
                self.packets.all[index as usize] = Some(packet);
                self.schedule(time, Event::Packet(index));
            }
            None => self.packets.spare.push(index),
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
            Stage::Land if packet.request.kind == Kind::Read && !packet.request.is_for_register() => {
                self.fetch(&packet.request);
                self.finish(packet);
                return Ok(None);
            }
            Stage::Land => {
                let old_value = self.deliver(packet, packet.request.peer)?;
                packet.stage = Stage::Reply { old_value };
                let own = Node::Tensix(packet.request.core.tile()).router();
                self.small_packet(packet.request.peer.router(), own, noc, now) + self.hostile_delay()
            }
            Stage::Reserved => {
                packet.stage = Stage::Spread(0);
                let hops = packet.from.hops(Node::Tensix(packet.request.receivers[0]).router(), noc);
                let end = self.links.take_tree(&packet.request, now, packet.flits, &self.parameters);
                end + 2 * self.parameters.interface + self.parameters.hop * hops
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
                let start = take(&mut self.tiles[tile].atomics_free_at, self.now, self.parameters.atomic_interval);
                start + self.parameters.atomic_latency
            }
            (Node::Tensix(_) | Node::Ethernet(_), _) => self.now,
            (Node::Shared, _) => {
                self.cross_pcie(&packet.request, self.now + 2 * self.parameters.host_latency) - packet.flits
            }
            (Node::Dram { bank, port }, _) => {
                self.use_bank(bank, port, &packet.request) + self.parameters.dram_read_latency - packet.flits
            }
            (Node::Host, _) => self.now + 2 * self.parameters.host_latency,
        }
    }

    fn travel(&mut self, packet: &mut Packet, at: Router, behind: LinkId) -> u64 {
        let noc = packet.request.noc;
        let (link, next) = at.next_link(packet.to, noc);
        let tail = if packet.flits == 1 {
            self.links.small_packet(noc, at, packet.to, self.now, &self.parameters) + 1
        } else {
            let delay = if link == Link::Out { self.l1_delay(packet.request.ends().1, packet, self.now) } else { 0 };
            let ahead = LinkId::new(noc, at, link);
            let head = self.links.take(ahead, self.now, packet.flits + delay);
            let wait = (head - self.now).min(packet.flits);
            self.links.hold(behind, wait.min(self.parameters.longest_block) * self.parameters.blocking_percent / 100);
            // Data that is still in the bank's own row backs up into the bank.
            if let (Node::Dram { bank, .. }, Link::AlongRow) = (packet.request.ends().0, link) {
                self.dram.stall(bank, wait, &self.parameters);
            }
            if link != Link::Out {
                packet.stage = Stage::Travel { at: next, behind: ahead };
                return head + self.parameters.hop;
            }
            head + packet.flits + delay
        } + self.parameters.interface;
        packet.stage = Stage::Land;
        match (packet.request.kind, packet.request.peer) {
            (Kind::Write, Node::Dram { bank, port }) => {
                self.use_bank(bank, port, &packet.request).max(tail) + self.parameters.dram_write_latency
            }
            (Kind::Write, Node::Host) => tail + self.parameters.host_latency,
            (Kind::Write, Node::Shared) => {
                self.cross_pcie(&packet.request, self.now).max(tail) + self.parameters.host_latency
            }
            _ => tail,
        }
    }

    fn spread(&mut self, packet: &mut Packet, index: usize) -> Result<u64, Refusal> {
        let (noc, own) = (packet.request.noc, packet.from);
        let receivers = &packet.request.receivers;
        let out = |tile: usize| own.hops(Node::Tensix(tile).router(), noc);
        let (tile, here) = (receivers[index], out(receivers[index]));
        self.deliver(packet, Node::Tensix(tile))?;
        // Its data delays the tile's units, but is not itself held up by each tile in turn.
        self.l1_delay(Node::Tensix(tile), packet, self.now);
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
        let buffer = &mut self.packets.buffer;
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
            Node::Shared | Node::Ethernet(_) => self.read_far(request),
        }
        self.changed(own, near, self.now, request.noc == 0);
    }

    /// Lands a write or an atomic. Returns the word that an atomic or a read of a register found.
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
            Node::Ethernet(tile) if request.is_for_register() => {
                return self.use_register(tile, request, packet.flight.as_ref());
            }
            Node::Shared | Node::Ethernet(_) => self.write_far(request)?,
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
