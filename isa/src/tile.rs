//! The registers through which the host and a core's RISC-Vs control that core. They are from tt-isa-documentation's
//! `SoftReset.md` and `BabyRISCV/README.md`.

/// A set bit holds a RISC-V, or a Tensix unit, in reset.
pub const SOFT_RESET: u32 = 0xFFB1_21B0;
/// The bits of all five RISC-Vs.
pub const ALL_HELD: u32 = 0x4_7800;
pub const NCRISC_HELD: u32 = 1 << 18;
/// Resets the unpackers and the packers, and gives the banks of SrcA and SrcB back to the unpackers. Bit 10, for the
/// matrix unit, must never join them: it can leave columns of Dst dead until the whole chip is reset.
pub const UNITS_HELD: u32 = 0x1_80BF;

pub const fn trisc_held(trisc: u32) -> u32 {
    1 << (12 + trisc)
}

/// Where a TRISC starts, if its bit of [`TRISC_ENTRIES_ON`] is set.
pub const fn trisc_entry(trisc: u32) -> u32 {
    0xFFB1_2228 + 4 * trisc
}

pub const TRISC_ENTRIES_ON: u32 = 0xFFB1_2234;
pub const NCRISC_ENTRY: u32 = 0xFFB1_2238;
pub const NCRISC_ENTRY_ON: u32 = 0xFFB1_223C;
/// Tenstorrent's firmware turns this off.
pub const DST_CLOCK_GATING: u32 = 0xFFB1_2240;

/// A TRISC stores here to give its Tensix thread an instruction that was made at run time.
pub const TENSIX_PUSH: u32 = 0xFFE4_0000;
/// The page through which a TRISC waits for its Tensix thread and reaches the semaphores.
pub const SYNC_PAGE: u32 = 0xFFE8_0000;
/// In that page: a store and then a load, which is answered once the thread is idle.
pub const THREAD_IDLE: i32 = 4;
/// In that page: a word for each of eight semaphores. Storing 1 lowers it, and storing 0 raises it.
pub const SEMAPHORES: i32 = 0x20;

/// The bit of the configuration CSR that keeps a RISC-V from fusing neighbouring Tensix words, which can corrupt them.
pub const GATHERING_OFF: u32 = 1 << 18;
