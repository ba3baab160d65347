//! A core's interfaces to the two NoCs, from tt-isa-documentation's `NoC/MemoryMap.md`.
//!
//! Each has four *initiators*: sets of registers in which one request is put together.

/// Where an initiator's registers start. Those of the whole interface are counted from its first.
pub const fn initiator(noc: u32, number: u32) -> u32 {
    0xFFB2_0000 + 0x1_0000 * noc + INITIATOR_BYTES as u32 * number
}

pub const INITIATOR_BYTES: i32 = 0x800;

/// An initiator's two addresses. After each come its [`UPPER`] word and its [`TILE`].
pub const SOURCE: i32 = 0x00;
pub const DESTINATION: i32 = 0x0C;
pub const UPPER: i32 = 4;
pub const TILE: i32 = 8;
/// Has the transaction id from bit 10.
pub const TAG: i32 = 0x18;
pub const CONTROL: i32 = 0x1C;
pub const LENGTH: i32 = 0x20;
pub const LENGTH_UPPER: i32 = 0x24;
pub const DATA: i32 = 0x28;
/// The tiles that a multicast leaves out.
pub const EXCLUDED: i32 = 0x2C;
/// Writing 1 sends the request. It reads 0 once the initiator is free again.
pub const SEND: i32 = 0x40;

/// Registers of the whole interface.
pub const CLEAR_OUTSTANDING: i32 = 0x60;
/// `NIU_CFG_0`. With [`QUEUES_REQUESTS`] set, neither [`SEND`] nor the counts show a request that still waits.
pub const SETTINGS: i32 = 0x100;
pub const QUEUES_REQUESTS: u32 = 1 << 16;
pub const OWN_TILE: i32 = 0x148;
/// The count of acknowledged writes.
pub const ACKNOWLEDGED: i32 = 0x204;
/// For each transaction id, a count of the requests under way.
pub const OUTSTANDING: i32 = 0x240;

/// Values of [`CONTROL`]. All are answered, and keep to one virtual channel.
pub const READ: u32 = 0x2090;
pub const WRITE: u32 = 0x2092;
pub const ATOMIC: u32 = 0x2091;
/// Writes [`DATA`] to the register at the [`SOURCE`], with a [`LENGTH`] of 15. On L1 it can hang the chip.
pub const INLINE_WRITE: u32 = 0x209A;
pub const MULTICAST: u32 = 0x81B2;
/// As an atomic's [`LENGTH`]: add [`DATA`] to a word, wrapping at 32 bits.
pub const INCREMENT: u32 = 0x107C;

pub const MAX_BYTES: u32 = 16384;
pub const PCIE_TILE: u32 = 19 | 24 << 6;
