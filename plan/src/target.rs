//! The cards that a plan can be compiled for.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    #[default]
    P150,
    P100,
}

impl Target {
    pub const CORES: u32 = 120;
    /// Cores are numbered along rows of this many.
    pub const COLUMNS: u32 = 12;
    /// Firmware keeps the last 16 MiB of a bank's 4 GiB.
    pub const BANK_BYTES: u64 = 4_278_190_080;
    pub const L1_BYTES: u32 = 1536 << 10;
    pub const CLOCK_HZ: f64 = 1.35e9;

    pub fn name(self) -> &'static str {
        match self {
            Target::P150 => "p150",
            Target::P100 => "p100",
        }
    }

    pub fn banks(self) -> u32 {
        match self {
            Target::P150 => 8,
            Target::P100 => 7,
        }
    }

    /// Bytes per second, over all banks.
    pub fn bandwidth(self) -> f64 {
        64e9 * f64::from(self.banks())
    }
}
