//! An Ethernet tile. Its queues are from tt-isa-documentation's `EthernetTile/EthernetTxRx.md`, and what its firmware
//! publishes from tt-metal's `eth_fw_api.h`.

use std::ops::Range;

/// The tiles that work on a chip that has any, at these x of this row.
pub const COLUMNS: Range<u8> = 20..32;
pub const ROW: u8 = 25;

pub const L1_BYTES: u32 = 512 << 10;
/// The part of L1 that the firmware leaves alone.
pub const FREE: Range<u32> = 0x1_0000..0x7_0000;

/// The registers of the third queue for sending. Firmware leaves it in the mode that repeats a packet until it is acknowledged.
const QUEUE: u32 = 0xFFB9_2000;
/// The control registers of that queue and of the one that receives from it, each with the bit that this mode sets.
pub const RELIABLE_MODE: [(u32, u32); 2] = [(QUEUE, 1), (0xFFB9_6000, 2)];
pub const COMMAND: u32 = QUEUE + 0x04;
pub const STATUS: u32 = QUEUE + 0x08;
/// These three are multiples of 16. The destination is in the L1 of the link's far tile.
pub const SOURCE: u32 = QUEUE + 0x14;
pub const SIZE: u32 = QUEUE + 0x18;
pub const DESTINATION: u32 = QUEUE + 0x1C;
/// As a [`COMMAND`].
pub const COPY: u32 = 2;
/// In the [`STATUS`]: the registers must stay as they are. Its clearing does not free the source.
pub const BUSY: u32 = 1 << 16;
/// Of the third queue for receiving: what has arrived, and is not yet in L1.
pub const UNFINISHED_WRITES: u32 = 0xFFB9_6050;

/// In the soft reset register. If the second RISC-V runs, another program owns the link.
pub const SECOND_RISCV_HELD: u32 = 1 << 12;

/// The registers that the host reads.
pub const STATE_REGISTERS: [u32; 3] = [crate::tile::SOFT_RESET, RELIABLE_MODE[0].0, RELIABLE_MODE[1].0];

/// One of [`port`].
pub const PORT_STATE: u32 = 0x7_CC04;
/// How often the link has dropped and been trained again, and after it a word that is 1 while it is up.
pub const RETRAININGS: u32 = 0x7_CE00;
pub const LINK_IS_UP: u32 = RETRAININGS + 4;
/// Byte 1 is the chip's place on its board, byte 2 the channel, and bytes 4 to 11 are the board's id.
pub const OWN_END: u32 = 0x7_CFC0;
pub const FAR_END: u32 = 0x7_CFE0;

pub mod port {
    pub const TRAINING: u32 = 0;
    pub const UP: u32 = 1;
    pub const DOWN: u32 = 2;
}
