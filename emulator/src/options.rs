//! What kind of chip to emulate.

use crate::Parameters;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Full,
    /// Tensix computes nothing, and the packer writes zeros.
    TimingOnly,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// DRAM banks, at most 8.
    pub banks: usize,
    pub mode: Mode,
    /// Starts from junk, delays transfers at random, and reports races. Times then mean nothing.
    pub hostile_seed: Option<u64>,
    pub parameters: Parameters,
}

impl Default for Options {
    fn default() -> Options {
        Options { banks: 8, mode: Mode::Full, hostile_seed: None, parameters: Parameters::default() }
    }
}
