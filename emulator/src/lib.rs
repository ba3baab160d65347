//! Runs Blackhole machine code with a clock and finds races.
//!
//! Nothing ticks. Each RISC-V runs ahead on its own clock, and gives way to earlier events only where it could see or
//! be seen by another: at a fence, at the NoC's registers, and at a store to a word that someone polls. Tensix
//! instructions take effect as they are pushed, and their times are worked out from when each unit falls free.
//!
//! The modules form layers, and each uses only those before it: the plain data (`grid`, `memory`, `request` and so on),
//! `fabric`, `races`, `noc`, `l1_ports`, `tensix`, `machine`, `riscv`, `chip`, `cluster`.

/// Leaves the function with a [`Refusal`].
macro_rules! refuse {
    ($($text:tt)*) => { return Err($crate::refusal(format_args!($($text)*))) };
}

macro_rules! require {
    ($condition:expr, $($text:tt)*) => {
        if !$condition {
            refuse!($($text)*);
        }
    };
}

mod chip;
mod cluster;
mod fabric;
mod grid;
mod l1_ports;
mod machine;
mod memory;
mod noc;
mod options;
mod parameters;
mod probe;
mod races;
mod request;
mod riscv;
mod tensix;
mod watched;

pub use chip::Emulator;
pub use cluster::Cluster;
pub use grid::RiscV;
pub use options::{Mode, Options};
pub use parameters::{CLOCKS_PER_SECOND, PESSIMISTIC_DRAM_BYTES_PER_SECOND, Parameter, Parameters, Source};
pub use probe::{Executed, Probe, Record};

/// Why the emulator will not go on. The caller adds who was running, and where.
type Refusal = Box<str>;

#[cold]
fn refusal(text: std::fmt::Arguments) -> Refusal {
    text.to_string().into()
}

/// The `width` bits of `word` from bit `low` up.
#[inline(always)]
const fn field(word: u32, low: u32, width: u32) -> u32 {
    word >> low & ((1 << width) - 1)
}
