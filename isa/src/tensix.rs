//! The Tensix instructions that we use. Opcodes and field positions are from ttsim's `data/bh/tensix_isa.json`.

/// An instruction's name, its opcode, and each field's name, lowest bit and width.
#[derive(Debug)]
pub struct Form<const N: usize> {
    name: &'static str,
    opcode: u32,
    fields: [(&'static str, u32, u32); N],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensix(u32);

impl Tensix {
    pub fn word(self) -> u32 {
        self.0
    }
}

impl<const N: usize> Form<N> {
    pub fn with(&self, values: [u32; N]) -> Tensix {
        Tensix(self.fields.iter().zip(values).fold(self.opcode << 24, |word, (&(field, shift, bits), value)| {
            assert!(value >> bits == 0, "{value} does not fit field {field} of {}", self.name);
            word | value << shift
        }))
    }

    fn describe(&self, word: u32) -> Option<String> {
        let values = self.fields.map(|(_, shift, bits)| word >> shift & ((1 << bits) - 1));
        (self.with(values).0 == word).then(|| {
            let fields = self.fields.iter().zip(values).filter(|(_, value)| *value != 0);
            fields.fold(self.name.to_lowercase(), |text, ((field, ..), value)| format!("{text} {field}={value}"))
        })
    }
}

macro_rules! forms {
    ($($name:ident $opcode:literal [$($field:ident $shift:literal $bits:literal),*];)*) => {
        $(pub const $name: Form<{ <[&str]>::len(&[$(stringify!($field)),*]) }> =
            Form { name: stringify!($name), opcode: $opcode, fields: [$((stringify!($field), $shift, $bits)),*] };)*

        /// The text of a word, with fields that are zero left out.
        pub(super) fn describe(word: u32) -> Option<String> {
            None$(.or_else(|| $name.describe(word)))*
        }
    };
}

forms! {
    NOP 0x02 [];
    REPLAY 0x04 [count 4 6, record 0 2];
    REPLAY_FROM 0x04 [first 14 5, count 4 6, record 0 2];
    ZEROACC 0x10 [mode 19 2, wide 18 1, group 0 10];
    MVMUL 0x26 [release 22 2, step 14 3, row 0 10];
    ELWMUL 0x27 [release 22 2, broadcast 19 2, step 14 3, row 0 10];
    GAPOOL 0x34 [release 22 2, sum 19 1, step 15 3, row 0 10];
    CLEARDVALID 0x36 [release 22 2];
    SETRWC 0x37 [rewind 0 4];
    PACR 0x41 [last 0 1];
    PACR_ROWS 0x41 [step 15 2, rows 8 4, last 0 1];
    UNPACR 0x42 [unit 23 1, step_out 19 2, step_in 15 2, context 7 1, hand_over 6 1, last 0 1];
    UNPACR_LINES 0x42 [unit 23 1, lines 17 2, context 7 1, hand_over 6 1, last 0 1];
    UNPACR_NOP 0x43 [unit 23 1, action 0 12];
    SETDMAREG 0x45 [half 0 7, value 8 16];
    SETADC 0x50 [units 21 3, output 20 1, counter 18 2, value 0 16];
    SETADCXY 0x51 [units 21 3, rewind 0 4];
    SETADCZW 0x54 [units 21 3, z 6 3, set 0 4];
    SETADCXX 0x5E [units 21 3, first 0 10, last 10 10];
    SFPLOAD 0x70 [d 20 4, mode 16 4, row 0 10];
    SFPLOAD_AND_STEP 0x70 [d 20 4, mode 16 4, step 13 3, row 0 10];
    SFPLOADI 0x71 [d 20 4, mode 16 4, value 0 16];
    SFPSTORE 0x72 [d 20 4, mode 16 4, row 0 10];
    SFPSTORE_AND_STEP 0x72 [d 20 4, mode 16 4, step 13 3, row 0 10];
    SFPMULI 0x74 [d 4 4, factor 8 16];
    SFPADDI 0x75 [d 4 4, term 8 16];
    SFPIADD 0x79 [d 4 4, c 8 4, mode 0 4];
    SFPIADD_IMMEDIATE 0x79 [d 4 4, c 8 4, term 12 12, mode 0 4];
    SFPSHFT 0x7A [d 4 4, c 8 4, left 12 12, mode 0 4];
    SFPMOV 0x7C [d 4 4, c 8 4];
    SFPMOV_NEGATED 0x7C [d 4 4, c 8 4, negate 0 1];
    SFPAND 0x7E [d 4 4, b 12 4, c 8 4, mode 0 4];
    SFPOR 0x7F [d 4 4, b 12 4, c 8 4, mode 0 4];
    SFPNOT 0x80 [d 4 4, c 8 4];
    SFPSETEXP 0x82 [d 4 4, c 8 4, exponent 12 8, mode 0 4];
    SFPMAD 0x84 [d 4 4, a 16 4, b 12 4, c 8 4, negate 0 2];
    SFPSETSGN 0x89 [d 4 4, c 8 4];
    SFPSETSGN_TO 0x89 [d 4 4, c 8 4, sign 12 1, immediate 0 1];
    SFPENCC 0x8A [value 12 2, mode 0 4];
    SFPTRANSP 0x8C [];
    SFPXOR 0x8D [d 4 4, c 8 4];
    SFPNOP 0x8F [];
    SFPCAST 0x90 [d 4 4, c 8 4];
    SFPCONFIG 0x91 [d 4 4, immediate 0 1];
    SFPSWAP 0x92 [d 4 4, c 8 4, mode 0 4];
    SFPSHFT2 0x94 [d 4 4, c 8 4, mode 0 4];
    SFPGT 0x97 [d 4 4, c 8 4, mode 0 4];
    STALLWAIT 0xA2 [block 15 9, units 0 12];
    SEMINIT 0xA3 [most 20 4, semaphores 2 8];
    SEMPOST 0xA4 [semaphores 2 8];
    SEMGET 0xA5 [semaphores 2 8];
    SEMWAIT 0xA6 [block 15 9, semaphores 2 8, condition 0 2];
    WRCFG 0xB0 [register 0 11, gpr 16 6];
    SETC16 0xB2 [register 16 8, value 0 16];
}

/// What a STALLWAIT can wait for.
pub const SCALAR_UNIT: u32 = 0x1;
pub const UNPACKERS: u32 = 0x6;
pub const FIRST_UNPACKER: u32 = 0x2;
pub const PACKER: u32 = 0x8;
pub const MATRIX: u32 = 0x10;
pub const SFPU: u32 = 0x800;
/// Until the matrix unit has a bank of SrcA and one of SrcB.
pub const BOTH_BANKS: u32 = 0x180;
/// Has a STALLWAIT or a SEMWAIT hold back every kind of instruction.
pub const BLOCK_ALL: u32 = 0x1FF;
/// These let other instructions go on, up to the first UNPACR, or the first WRCFG or SETC16.
pub const BLOCK_UNPACKERS: u32 = 0x8;
pub const BLOCK_CONFIGURATION: u32 = 0x80;

/// What a SEMWAIT waits for: while its semaphore is zero, or while that is at its maximum.
pub const WHILE_ZERO: u32 = 1;
pub const WHILE_FULL: u32 = 2;

/// Whose address counters an instruction sets.
pub const UNPACKER_A: u32 = 1;
pub const UNPACKER_B: u32 = 2;
pub const THE_PACKER: u32 = 4;
/// Two of an address's counters.
pub const Y: u32 = 1;
pub const Z: u32 = 2;

/// Which banks a matrix instruction gives back.
pub const RELEASE_A: u32 = 1;
pub const RELEASE_B: u32 = 2;

/// Has ELWMUL take one row of SrcB for all eight of SrcA.
pub const BROADCAST_ROW: u32 = 2;

/// Has UNPACR_NOP zero a bank and hand it to the matrix unit. It needs no configuration.
pub const HAND_OVER_ZEROS: u32 = 0x121;
