//! Blackhole as a program sees it: an assembler for its two instruction sets, and its registers by name.
//!
//! The emulator does not use this crate. It has its own reading of the same sources, so that each checks the other.

mod assembler;
pub mod configuration;
mod disassemble;
pub mod ethernet;
pub mod noc;
mod rv32;
pub mod tensix;
#[cfg(test)]
mod tests;
pub mod tile;

pub use assembler::{Asm, Label, assemble};
pub use disassemble::disassemble;
pub use rv32::{Alu, Condition, Reg};
