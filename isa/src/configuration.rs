//! The registers that configure the Tensix units, and the values that our products rely on.
//!
//! Numbers and fields are from ttsim's `data/bh/tensix_regs.json`. The chip has two sets of configuration registers,
//! and each thread has *thread registers* of its own, one of which picks the set.

/// How we use the two sets. `NUMBERS` feeds the matrix unit and packs bf16, and `WORDS` moves words unchanged.
pub const NUMBERS: u32 = 0;
pub const WORDS: u32 = 1;

/// Where a RISC-V reaches the configuration registers.
pub const REGISTERS: u32 = 0xFFEF_0000;
/// Writing this register clears instruction caches: bit 0 is for BRISC, then come the TRISCs and NCRISC.
pub const INVALIDATE_CODE: u32 = 185;

/// Thread registers.
pub const CONFIGURATION_SET: u32 = 0;
pub const DST_OFFSET: u32 = 1;
/// 1 has the matrix unit take the format of SrcA, or of SrcB, from [`FORMATS`], whatever it was unpacked from.
pub const SRC_A_STATED: u32 = 2;
pub const SRC_B_STATED: u32 = 3;
/// 4 sends an unpack to SrcA where its address says, and 0 is for an unpack to Dst.
pub const SRC_A_FROM_ADDRESS: u32 = 5;
/// The first of eight each: how an *address mode* moves through SrcA and SrcB, and through Dst and the fidelity phases.
pub const SOURCE_MODES: u32 = 12;
pub const DST_MODES: u32 = 28;
/// The first of four: how the packer moves through Dst.
pub const PACK_MODES: u32 = 37;
/// Has such a mode take Dst's counter back to zero.
pub const CLEAR_COUNTER: u32 = 1 << 11;

/// The thread registers that hold settings. The others are commands.
pub fn thread_settings() -> impl Iterator<Item = u32> {
    (0..=41).chain(45..=55)
}

/// The thread registers that a product relies on, besides its address modes. SrcA counts as bf16 whatever it was
/// unpacked from, the packer moves on four rows at a time, and no address mode is biased.
pub fn thread_values() -> impl Iterator<Item = (u32, u32)> {
    let unbiased = (47..55).map(|register| (register, 0));
    [(DST_OFFSET, 0), (SRC_A_STATED, 1), (SRC_B_STATED, 0), (SRC_A_FROM_ADDRESS, 0), (7, 0), (37, 4), (41, 0)]
        .into_iter()
        .chain(unbiased)
}

/// Configuration registers. An address is that of L1 over 16, less 1.
pub const FORMATS: u32 = 1;
/// Writing to this one zeroes its whole set.
pub const RESET_SET: u32 = 4;
pub const PACK_ROW_BYTES: u32 = 12;
/// The bytes of Dst for a step of the packer's Z counter, and in its upper half those of L1 for its output's Y counter.
pub const PACK_PLANE_BYTES: u32 = 13;
pub const PACK_OUTPUT_STRIDE: u32 = 14;
pub const PACK_READS: u32 = 18;
/// The exponent that unpacker A gives all its values.
pub const A_EXPONENT: u32 = 50;
/// For BFP8, the Z counter of unpacker B's output moves on by this many values.
pub const B_OUTPUT_STRIDE: u32 = 59;
pub const A_DESCRIPTOR: u32 = 64;
pub const A_DEPTH: u32 = 65;
pub const PACK_EXPONENT_LINES: u32 = 68;
pub const PACK_ADDRESS: u32 = 69;
pub const PACK_FORMATS: u32 = 70;
pub const PACK_ONTO: u32 = 71;
pub const A_FORMAT: u32 = 72;
pub const A_MODE: u32 = 73;
pub const A_ADDRESS: u32 = 76;
pub const A_DESTINATION: u32 = 84;
/// The values for a step of unpacker A's Y counter.
pub const A_LINE: u32 = 86;
pub const B_DESCRIPTOR: u32 = 112;
pub const B_DEPTH: u32 = 113;
pub const B_FORMAT: u32 = 120;
pub const B_ADDRESS: u32 = 124;
pub const PACK_ROW: u32 = 180;

/// Formats of numbers.
pub const F32: u32 = 0;
pub const F16: u32 = 1;
pub const BF16: u32 = 5;
pub const BFP8: u32 = 6;
pub const BFP4: u32 = 7;
pub const INT32: u32 = 8;
/// A sign and a magnitude.
pub const INT8: u32 = 14;
pub const BFP2: u32 = 15;
/// Flags of a descriptor and of a format.
pub const UNCOMPRESSED: u32 = 0x10;
pub const FULL_SPEED: u32 = 0x20;
/// For [`PACK_FORMATS`]. Without it, a face of zeros overwrites what the packer should add it to.
pub const KEEP_ZEROS: u32 = 4;
/// For [`A_MODE`]: to SrcA, with the exponent of register 50 or with those that come with the rows.
pub const FORCED_EXPONENT: u32 = 0x101;
pub const OWN_EXPONENTS: u32 = 0x1;
/// Has unpacker A transpose each face.
pub const TRANSPOSED: u32 = 0x100;

/// For [`FORMATS`]: bf16 sources, f32 in Dst, and the format that the packer starts from.
pub const fn formats(packed: u32) -> u32 {
    0x60AA_0000 | packed << 25
}

/// For [`FORMATS`]: the matrix unit multiplies whole numbers, and the packer takes f32.
pub const INTEGER_FORMATS: u32 = 0xE000_0000 | INT8 << 21 | INT8 << 17;
/// A flag of [`PACK_READS`].
pub const ROUND_TO_F16: u32 = 8;
/// For [`PACK_ONTO`]: the packer adds to what L1 has. It needs that flag of [`PACK_FORMATS`], or zeros would overwrite.
pub const PACK_ADDS: u32 = 1 << 19;
pub const NO_ZERO_FLAGS: u32 = 4;

/// For [`PACK_FORMATS`]: no conversion.
pub const fn pack_formats(packed: u32) -> u32 {
    packed << 8 | packed << 4 | 1
}

/// What makes unpacker A read this format.
pub const fn unpack_a_as(format: u32) -> [(u32, u32); 2] {
    [(A_DESCRIPTOR, UNCOMPRESSED | format), (A_FORMAT, FULL_SPEED | format)]
}

/// Every register that we rely on, with its value in each set. A card keeps what the last program left.
#[rustfmt::skip]
pub const VALUES: [(u32, [u32; 2]); 33] = [
    (0, [0; 2]), (FORMATS, [formats(BF16), formats(INT32)]), (2, [0; 2]),
    // The packer: 32-bit reads, no edge masks, and no conversions but the named one.
    (PACK_ROW_BYTES, [32 << 16, 64 << 16]), (13, [0; 2]), (14, [0; 2]), (15, [0; 2]), (17, [0; 2]), (18, [1; 2]),
    (20, [0; 2]), (21, [0; 2]), (24, [0xFFFF; 2]), (28, [1 << 8; 2]), (PACK_EXPONENT_LINES, [0; 2]),
    (PACK_FORMATS, [pack_formats(BF16), pack_formats(INT32)]), (71, [0; 2]),
    // Unpacker A: a forced exponent of 254 for the weights' codes, or words straight to Dst, where Y counts rows.
    (50, [254, 0]), (56, [0, 64 << 16]), (57, [0, 4096]),
    (A_DESCRIPTOR, [UNCOMPRESSED | BFP4, UNCOMPRESSED | INT32]), (65, [0x1_0001; 2]),
    (A_FORMAT, [FULL_SPEED | BFP4, FULL_SPEED | INT32]), (73, [0x101, 0x11]),
    (A_DESTINATION, [64; 2]), (86, [1024; 2]), (92, [0; 2]),
    // Unpacker B: 1024 bf16 at a time.
    (B_DESCRIPTOR, [1024 << 16 | UNCOMPRESSED | BF16; 2]), (B_DEPTH, [0x1_0001; 2]), (119, [0; 2]),
    (B_FORMAT, [FULL_SPEED | BF16; 2]), (121, [1; 2]), (B_OUTPUT_STRIDE, [16 * B_RUN_ROWS; 2]),
    (220, [0; 2]),
];

/// The rows of SrcB that [`B_OUTPUT_STRIDE`] spans.
pub const B_RUN_ROWS: u32 = 16;

/// What the two sets share: the instruction prefetchers are on and have no limit, and the special modes are off.
pub const SHARED_VALUES: [(u32, u32); 6] = [(203, 0), (207, 0), (208, 0x11F), (212, 0), (221, 0), (222, 0)];
