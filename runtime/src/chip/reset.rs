//! The registers of a core that hold and start its RISC-Vs.

/// A set bit holds a RISC-V in reset. TRISC0 has bit 12, TRISC1 bit 13 and NCRISC bit 18.
pub const SOFT_RESET: u32 = 0xFFB1_21B0;
pub const ALL_HELD: u32 = 0x4_7800;
/// Where TRISC0 and NCRISC start, each with the register that turns that address on.
pub const COMPUTE_ENTRY: (u32, u32) = (0xFFB1_2228, 0xFFB1_2234);
pub const STREAMER_ENTRY: (u32, u32) = (0xFFB1_2238, 0xFFB1_223C);
/// Where TRISC1 starts. The next bit of TRISC0's register turns it on.
pub const SCALER_ENTRY: u32 = 0xFFB1_222C;
