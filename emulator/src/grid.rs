//! Who is where: the tiles, their RISC-Vs, and the torus of routers.

use std::fmt;

use vttc_runtime::chip::Tile;

use crate::{Refusal, field};

pub(crate) const TILES: usize = 120;
pub(crate) const CORES: usize = TILES * 5;
const WIDTH: u8 = 17;
const HEIGHT: u8 = 12;
pub(crate) const ROUTERS: usize = WIDTH as usize * HEIGHT as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RiscV {
    Brisc,
    Trisc0,
    Trisc1,
    Trisc2,
    Ncrisc,
}

impl RiscV {
    pub(crate) const ALL: [RiscV; 5] = [RiscV::Brisc, RiscV::Trisc0, RiscV::Trisc1, RiscV::Trisc2, RiscV::Ncrisc];

    /// The Tensix thread that it feeds.
    pub(crate) fn thread(self) -> Option<usize> {
        matches!(self, RiscV::Trisc0 | RiscV::Trisc1 | RiscV::Trisc2).then(|| self as usize - 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct CoreId(u16);

impl CoreId {
    pub fn new(tile: usize, riscv: RiscV) -> CoreId {
        CoreId((tile * 5 + riscv as usize) as u16)
    }

    pub fn all() -> impl Iterator<Item = CoreId> {
        (0..CORES as u16).map(CoreId)
    }

    pub fn index(self) -> usize {
        self.0.into()
    }

    pub fn tile(self) -> usize {
        self.index() / 5
    }

    pub fn riscv(self) -> RiscV {
        RiscV::ALL[self.index() % 5]
    }
}

impl fmt::Display for CoreId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Tile { x, y } = coordinate(self.tile());
        write!(f, "{} of tile ({x},{y})", ["BRISC", "TRISC0", "TRISC1", "TRISC2", "NCRISC"][self.riscv() as usize])
    }
}

pub(crate) fn coordinate(tile: usize) -> Tile {
    let column = (tile % 12) as u8;
    Tile { x: column + if column < 7 { 1 } else { 3 }, y: (tile / 12) as u8 + 2 }
}

pub(crate) fn coordinate_from_bits(bits: u32) -> Tile {
    Tile { x: field(bits, 0, 6) as u8, y: field(bits, 6, 6) as u8 }
}

/// What answers at a coordinate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Node {
    Tensix(usize),
    Dram {
        bank: usize,
        port: usize,
    },
    Host,
    /// Host memory that other chips reach too. Only its address tells it from the rest.
    Shared,
    Ethernet(usize),
}

impl Node {
    pub fn at(Tile { x, y }: Tile, banks: usize) -> Result<Node, Refusal> {
        let (column, row) = (usize::from(x), usize::from(y));
        Ok(match (x, y) {
            (1..=7, 2..=11) => Node::Tensix((row - 2) * 12 + column - 1),
            (10..=14, 2..=11) => Node::Tensix((row - 2) * 12 + column - 3),
            (17 | 18, 12..=23) => {
                let bank = (column - 17) * 4 + (row - 12) / 3;
                require!(bank < banks, "the DRAM bank at ({x},{y}) is fused off, and an access to it hangs the NoC");
                Node::Dram { bank, port: row % 3 }
            }
            (19, 24) => Node::Host,
            (20..=31, 25) => Node::Ethernet(column - 20),
            _ => refuse!("there is no working tile at ({x},{y}), and an access to it hangs the NoC"),
        })
    }

    /// The physical places are those of ttsim's `tile.cpp`.
    pub fn router(self) -> Router {
        const PORT_ROWS: [[u8; 3]; 4] = [[0, 1, 11], [2, 10, 3], [5, 7, 6], [9, 4, 8]];
        match self {
            Node::Tensix(tile) => Router { x: coordinate(tile).x, y: coordinate(tile).y },
            Node::Dram { bank, port } => Router { x: if bank < 4 { 9 } else { 0 }, y: PORT_ROWS[bank % 4][port] },
            Node::Host | Node::Shared => Router { x: 2, y: 0 },
            // They lie at the two ends of the row in turn.
            Node::Ethernet(tile) => Router { x: if tile % 2 == 0 { 1 + tile / 2 } else { 16 - tile / 2 } as u8, y: 1 },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Router {
    x: u8,
    y: u8,
}

/// The four links of a router.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    AlongRow,
    AlongColumn,
    In,
    Out,
}

impl Router {
    pub fn index(self) -> usize {
        usize::from(self.y) * usize::from(WIDTH) + usize::from(self.x)
    }

    pub fn hops(self, to: Router, noc: usize) -> u64 {
        let (from, to) = if noc == 0 { (self, to) } else { (to, self) };
        u64::from((to.x + WIDTH - from.x) % WIDTH + (to.y + HEIGHT - from.y) % HEIGHT)
    }

    /// NoC 0 goes right and then down; NoC 1 goes up and then left.
    pub fn next_link(self, to: Router, noc: usize) -> (Link, Router) {
        let Router { x, y } = self;
        match noc {
            _ if self == to => (Link::Out, self),
            0 if x != to.x => (Link::AlongRow, Router { x: (x + 1) % WIDTH, y }),
            0 => (Link::AlongColumn, Router { x, y: (y + 1) % HEIGHT }),
            _ if y != to.y => (Link::AlongColumn, Router { x, y: (y + HEIGHT - 1) % HEIGHT }),
            _ => (Link::AlongRow, Router { x: (x + WIDTH - 1) % WIDTH, y }),
        }
    }
}
