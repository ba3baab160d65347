//! Where a card's firmware puts its DRAM banks, and which of their ports are safe to use.
//!
//! The rules are those of `noc_init.c`, `noc.c` and `telemetry.h` in Tenstorrent's management firmware. It numbers the
//! banks of the chip's left column 0 to 3, and those of its middle column 4 to 7.

use crate::chip::{BankPorts, Tile};

/// The ports of firmware that does not report them.
pub(super) const USUAL_FIRMWARE_PORTS: u32 = 0x2;

/// The banks in a mask of 7 or 8, in the order of [`crate::chip::Topology::banks`]. `firmware_ports` has a nibble for
/// each bank; the result is `None` if one is no port.
pub(super) fn arrange(mask: u8, firmware_ports: u32) -> Option<Vec<BankPorts>> {
    let missing = mask.trailing_ones() as u8;
    let ports = |bank: u8| {
        let (is_left, place) = (bank < 4, bank % 4);
        // The missing bank's column comes second, and its place comes last in both columns.
        let x = if is_left == (missing < 4) { 18 } else { 17 };
        let gap = if missing < 8 { missing % 4 } else { 3 };
        let top = 12 + 3 * if place == gap { 3 } else { place - u8::from(place > gap) };
        // Firmware reads each bank over NoC 0, and a port that both NoCs use hangs the chip.
        let port = (firmware_ports >> (4 * bank) & 15) as u8;
        let mirrored = 2u8.checked_sub(port)?;
        let first = if is_left { port } else { mirrored };
        let second = if first == 1 { 2 } else { 1 };
        Some(BankPorts { noc0: Tile { x, y: top + first }, noc1: Tile { x, y: top + second } })
    };
    let column = |first: u8| (first..first + 4).filter(|&bank| bank != missing).map(ports).collect::<Option<Vec<_>>>();
    let (mut left, mut middle) = (column(0)?, column(4)?);
    if middle.len() < 4 {
        // A plan of 7 banks gives its bank 1 to cores that lie left of the middle column.
        middle.insert(1, left.pop()?);
    }
    Some([middle, left].concat())
}
