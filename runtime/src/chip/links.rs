//! The Ethernet links between chips, as their firmware describes them.

use vttc_isa::ethernet::{
    COLUMNS, FAR_END, LINK_IS_UP, OWN_END, PORT_STATE, RELIABLE_MODE, RETRAININGS, ROW, SECOND_RISCV_HELD, port,
};
use vttc_isa::tile::SOFT_RESET;

use super::{Chip, ChipError, Tile};

/// How a chip can be joined to others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wiring {
    /// A p100 has none, and an access to a tile that is fused off hangs the NoC.
    pub has_ethernet: bool,
    /// Whether its Ethernet queues tell their mode, and count the writes that have yet to land. Asking ttsim ends it.
    pub shows_queues: bool,
    /// For benchmarks: its links lead back to itself, so it takes the time of any chip of a ring, and computes nonsense.
    #[doc(hidden)]
    pub stands_for_all: bool,
}

/// One end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct End {
    pub board: u64,
    /// A p300 has two chips.
    pub place_on_board: u8,
    channel: u8,
}

/// An Ethernet tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    pub tile: Tile,
    /// Its own end and the far one, while the link is up.
    pub ends: Option<[End; 2]>,
    pub is_training: bool,
    /// Another program runs on it, or has left its queues in another mode.
    pub is_taken: bool,
    /// How often the link has dropped and come back.
    pub retrainings: u32,
}

/// From a port of one chip to a port of another, each by its chip's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    pub from: (usize, Port),
    pub to: (usize, Port),
}

pub(super) fn is_ethernet(tile: Tile) -> bool {
    COLUMNS.contains(&tile.x) && tile.y == ROW
}

/// `word` reads a word of a tile.
pub(super) fn read_ports(
    shows_queues: bool,
    word: &mut dyn FnMut(Tile, u32) -> Result<u32, ChipError>,
) -> Result<Vec<Port>, ChipError> {
    let port = |x: u8| {
        let tile = Tile { x, y: ROW };
        let state = word(tile, PORT_STATE)?;
        let is_up = state == port::UP && word(tile, LINK_IS_UP)? == 1;
        let mut is_taken = false;
        let modes = RELIABLE_MODE.into_iter().filter(|_| shows_queues);
        for (register, bit) in modes.chain([(SOFT_RESET, SECOND_RISCV_HELD)]).filter(|_| is_up) {
            is_taken |= word(tile, register)? & bit == 0;
        }
        let mut end = |address: u32| {
            let [_, place_on_board, channel, _] = word(tile, address)?.to_le_bytes();
            let board = u64::from(word(tile, address + 4)?) << 32 | u64::from(word(tile, address + 8)?);
            Ok::<End, ChipError>(End { board, place_on_board, channel })
        };
        Ok(Port {
            tile,
            ends: if is_up { Some([end(OWN_END)?, end(FAR_END)?]) } else { None },
            is_training: state == port::TRAINING,
            is_taken,
            retrainings: word(tile, RETRAININGS)?,
        })
    };
    COLUMNS.map(port).collect()
}

/// None, for a chip without Ethernet.
pub fn ports(chip: &mut dyn Chip) -> Result<Vec<Port>, ChipError> {
    if !chip.wiring().has_ethernet {
        return Ok(Vec::new());
    }
    read_ports(chip.wiring().shows_queues, &mut |tile, address| {
        let mut word = [0; 4];
        chip.read(tile, address.into(), &mut word).map(|()| u32::from_le_bytes(word))
    })
}

/// The links whose two ends name each other, given each chip's ports. Each is listed in both directions.
pub fn links(ports: &[Vec<Port>]) -> Vec<Link> {
    let all = || ports.iter().enumerate().flat_map(|(chip, own)| own.iter().map(move |&port| (chip, port)));
    let link = |from: (usize, Port)| {
        let [own, far] = from.1.ends?;
        all().find(|(_, port)| port.ends == Some([far, own])).map(|to| Link { from, to })
    };
    all().filter_map(link).collect()
}
