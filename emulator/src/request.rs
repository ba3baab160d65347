//! Reads a NoC request from its registers, and refuses what the chip or ttsim would.

use std::ops::Range;

use vttc_runtime::chip::{HOST_MEMORY_BYTES, Tile};

use crate::grid::{CoreId, Node, coordinate_from_bits};
use crate::memory::{BANK_BYTES, L1_BYTES, span};
use crate::{Refusal, field};

pub(crate) const HOST_BASE: u64 = 1 << 60;
pub(crate) const SHARED_BASE: u64 = HOST_BASE + (1 << 32);
pub(crate) const FIRST_REGISTER: u64 = 0xFFB0_0000;
const LONGEST: u32 = 16384;
const ATOMIC_ADD: u32 = 0x107C;
/// The bits of CTRL that choose a virtual channel.
const CHANNEL: u32 = 0xE080;
const LINKED: u32 = 1 << 6;
const INCLUDE_SENDER: u32 = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Read,
    Write,
    Multicast,
    Atomic { addend: u32 },
}

impl Kind {
    pub fn reply_counter(self) -> usize {
        match self {
            Kind::Atomic { .. } => 0,
            Kind::Write | Kind::Multicast => 1,
            Kind::Read => 2,
        }
    }
}

/// One of the counters that tell a core that its requests are done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Counter {
    Replies(usize),
    Outstanding(usize),
}

pub(crate) struct Request {
    pub core: CoreId,
    pub pc: u32,
    pub noc: usize,
    pub id: usize,
    pub channel: u32,
    pub kind: Kind,
    /// The bytes of the sender's own L1.
    pub near: Range<usize>,
    /// For a multicast, its first receiver.
    pub peer: Node,
    pub far: Range<usize>,
    /// The word of a write that has no bytes in L1.
    pub inline: Option<u32>,
    /// The tiles that a multicast reaches.
    pub receivers: Vec<usize>,
    /// Whether a multicast keeps its path for the next one, and whether it takes over that of the last.
    pub is_linked: bool,
    pub follows_link: bool,
}

fn receivers(corners: u32, noc: usize, except: Option<usize>) -> Result<Vec<usize>, Refusal> {
    require!(corners >> 24 == 0, "{corners:#x} is not a pair of corners");
    let (start, end) = (coordinate_from_bits(corners >> 12), coordinate_from_bits(corners));
    let (low, high) = if noc == 0 { (start, end) } else { (end, start) };
    require!(low.x <= high.x && low.y <= high.y, "a multicast starts at its smaller corner on NoC 0, its larger on 1");
    Node::at(low, 0).and(Node::at(high, 0))?;
    let rectangle = (low.y..=high.y).flat_map(|y| (low.x..=high.x).map(move |x| Tile { x, y }));
    let tiles = rectangle.filter(|tile| !matches!(tile.x, 8 | 9)).filter_map(|tile| match Node::at(tile, 0) {
        Ok(Node::Tensix(tile)) if Some(tile) != except => Some(tile),
        _ => None,
    });
    Ok(tiles.collect())
}

impl Request {
    /// Where its data comes from, and where it goes.
    pub fn ends(&self) -> (Node, Node) {
        let own = Node::Tensix(self.core.tile());
        if self.kind == Kind::Read { (self.peer, own) } else { (own, self.peer) }
    }

    pub fn is_for_register(&self) -> bool {
        matches!(self.peer, Node::Ethernet(_)) && self.far.start as u64 >= FIRST_REGISTER
    }

    pub fn decode(core: CoreId, pc: u32, noc: usize, registers: &[u32; 11], banks: usize) -> Result<Request, Refusal> {
        let [.., tag, control, length, _, addend] = *registers;
        let sets_register = control & !CHANNEL == 0x1A && u64::from(registers[0]) >= FIRST_REGISTER;
        let kind = match control & !CHANNEL {
            _ if sets_register => Kind::Write,
            0x10 => Kind::Read,
            0x11 => Kind::Atomic { addend },
            0x12 => Kind::Write,
            bits if bits & !(INCLUDE_SENDER | LINKED) == 0x132 => Kind::Multicast,
            bits if bits & 0xF == 0xA => refuse!("an inline write to L1 can hang the chip"),
            _ => refuse!("unknown NoC request with CTRL {control:#x}"),
        };
        require!(tag & !0x3C00 == 0, "the packet tag {tag:#x} holds more than a transaction id");
        let place = |at: usize| (u64::from(registers[at + 1]) << 32 | u64::from(registers[at]), registers[at + 2]);
        let ((near, own), (far, target)) = match kind {
            Kind::Read | Kind::Atomic { .. } => (place(3), place(0)),
            Kind::Write if sets_register => (place(3), place(0)),
            Kind::Write | Kind::Multicast => (place(0), place(3)),
        };
        let own_bits = crate::grid::coordinate(core.tile()).bits();
        require!(own == own_bits, "the request names {own:#x} as its own tile, which is {own_bits:#x}");

        let (peer, receivers) = if kind == Kind::Multicast {
            let tiles = receivers(target, noc, (control & INCLUDE_SENDER == 0).then_some(core.tile()))?;
            let Some(&first) = tiles.first() else { refuse!("the multicast reaches no tile") };
            (Node::Tensix(first), tiles)
        } else {
            require!(target >> 12 == 0, "{target:#x} is not a coordinate");
            let node = Node::at(coordinate_from_bits(target), banks)?;
            (if node == Node::Host && far >= SHARED_BASE { Node::Shared } else { node }, Vec::new())
        };
        let is_for_register = matches!(peer, Node::Ethernet(_)) && far >= FIRST_REGISTER;
        require!(
            is_for_register || !sets_register,
            "only an Ethernet tile's registers are known to take an inline write"
        );

        let length = if let Kind::Atomic { .. } = kind {
            require!(length == ATOMIC_ADD, "unknown atomic operation {length:#x}");
            require!(matches!(peer, Node::Tensix(_)), "an atomic works only on L1");
            require!(far % 16 == 0 && near % 4 == 0, "an atomic on {far:#x}, answered at {near:#x}, is unaligned");
            4
        } else if is_for_register {
            let is_word = sets_register || kind == Kind::Read && length == 4 && near % 64 == far % 64;
            require!(is_word && far % 4 == 0, "a register takes an inline write, or an aligned read of one word");
            require!(control & 0x80 != 0, "requests for registers keep their order only on one virtual channel");
            4
        } else {
            require!((1..=LONGEST).contains(&length), "a NoC request moves 1 to {LONGEST} bytes, not {length}");
            let modulus = match (kind, peer) {
                (Kind::Read, Node::Dram { .. } | Node::Host | Node::Shared) => 64,
                _ => 16,
            };
            require!(near % modulus == far % modulus, "{near:#x} and {far:#x} must be equal modulo {modulus}");
            length as usize
        };
        let far = match peer {
            Node::Tensix(_) => span("L1", L1_BYTES, far, length)?,
            Node::Dram { .. } => span("a DRAM bank", BANK_BYTES, far, length)?,
            Node::Host => span("host memory", HOST_MEMORY_BYTES, far.wrapping_sub(HOST_BASE), length)?,
            Node::Shared => span("shared host memory", HOST_MEMORY_BYTES, far - SHARED_BASE, length)?,
            Node::Ethernet(_) if is_for_register => span("a tile's registers", u32::MAX as usize, far, length)?,
            Node::Ethernet(_) => crate::fabric::free_span(far, length)?,
        };
        let (near, id) =
            (span("L1", L1_BYTES, near, if sets_register { 0 } else { length })?, field(tag, 10, 4) as usize);
        let (channel, is_linked) = (control & CHANNEL, control & LINKED != 0);
        let inline = sets_register.then_some(addend);
        Ok(Request {
            core,
            pc,
            noc,
            id,
            channel,
            kind,
            near,
            peer,
            far,
            inline,
            receivers,
            is_linked,
            follows_link: false,
        })
    }
}
