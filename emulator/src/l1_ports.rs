//! Contention for L1 among the units that stream through it.
//!
//! L1 has 32 banks, each of which serves one request a clock. So a unit loses a clock whenever another has the bank
//! that it wants, and the odds of that are the share of all banks' time that the others have lately taken. The two
//! unpackers also share some of their ports. The RISC-Vs' own loads and stores are too few to count.

use crate::Parameters;
use crate::noc::take;

/// Loads are counted over this many clocks, which is more than a core runs ahead of the NoC between two fences.
const PERIOD: u64 = 1024;

#[derive(Clone, Copy)]
pub(crate) enum Client {
    UnpackerA,
    UnpackerB,
    Packer,
    Noc0,
    Noc1,
}

#[derive(Clone, Copy, Default)]
struct Load {
    period: u64,
    /// In that period and the one before.
    bytes: [u64; 2],
    /// What is left of its lost time, after the whole clocks.
    remainder: u64,
}

impl Load {
    fn bytes_about(&self, period: u64) -> u64 {
        match period.saturating_sub(self.period) {
            0 => self.bytes[0].max(self.bytes[1]),
            1 => self.bytes[0],
            _ => 0,
        }
    }
}

#[derive(Default)]
pub(crate) struct L1Ports {
    loads: [Load; 5],
    unpackers_free_at: u64,
}

impl L1Ports {
    /// The clocks that a client loses, when it would alone move these bytes in `duration` from `start`.
    pub fn delay(&mut self, client: Client, start: u64, duration: u64, bytes: u64, parameters: &Parameters) -> u64 {
        let (period, capacity) = (start / PERIOD, PERIOD * parameters.l1_rate);
        let all: u64 = self.loads.iter().map(|load| load.bytes_about(period)).sum();
        let own = &mut self.loads[client as usize];
        let lost = own.remainder + duration * (all - own.bytes_about(period));
        if period > own.period {
            (own.bytes, own.period) = ([0, own.bytes[0] * u64::from(period == own.period + 1)], period);
        }
        (own.bytes[0], own.remainder) = (own.bytes[0] + bytes, lost % capacity);
        if !matches!(client, Client::UnpackerA | Client::UnpackerB) {
            return lost / capacity;
        }
        let shared = bytes / parameters.both_unpackers_rate;
        let end = take(&mut self.unpackers_free_at, start, shared) + shared;
        (lost / capacity).max(end.saturating_sub(start + duration))
    }
}
