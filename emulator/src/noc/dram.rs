//! Each DRAM bank serves its requests in order, and all get slower as requests pile up.

use std::collections::VecDeque;

use super::take;
use crate::Parameters;

/// Its times are in hundredths of a clock.
#[derive(Clone, Default)]
struct Queue {
    ports_free_at: [u64; 3],
    free_at: u64,
    /// When each waiting request will be done.
    waiting: VecDeque<u64>,
    last_wrote: bool,
}

pub(crate) struct DramQueues(Vec<Queue>);

impl DramQueues {
    pub fn new(banks: usize) -> DramQueues {
        DramQueues(vec![Queue::default(); banks])
    }

    /// A bank's data has had to wait for a link for this many clocks. With few requests waiting, it has time to catch up.
    pub fn stall(&mut self, bank: usize, clocks: u64, parameters: &Parameters) {
        let queue = &mut self.0[bank];
        let fullness = parameters.pile_up_knee.min(queue.waiting.len() as u64);
        queue.free_at += clocks * parameters.bank_stall_percent * fullness / parameters.pile_up_knee;
    }

    /// The requests that wait for a bank, on average.
    fn pile(&mut self, now: u64) -> u64 {
        let left = |queue: &mut Queue| {
            while queue.waiting.pop_front_if(|end| *end <= now * 100).is_some() {}
            queue.waiting.len()
        };
        (self.0.iter_mut().map(left).sum::<usize>() / self.0.len()) as u64
    }

    /// Returns the clock at which the bank has moved the last byte.
    pub fn serve(
        &mut self,
        now: u64,
        [bank, port]: [usize; 2],
        bytes: usize,
        writes: bool,
        parameters: &Parameters,
    ) -> u64 {
        let mut duration = bytes as u64 * 10_000 / parameters.bank_bytes_per_100_clocks + 100 * parameters.bank_request;
        // The cause is not known. The curve is that of the measurements: it rises from a knee and levels off.
        let excess = self.pile(now).saturating_sub(parameters.pile_up_knee);
        duration += duration * parameters.pile_up_percent * excess / (100 * (excess + parameters.pile_up_half));
        let queue = &mut self.0[bank];
        if std::mem::replace(&mut queue.last_wrote, writes) != writes {
            duration += duration * parameters.turnaround_percent / 100;
        }
        let accepted = take(&mut queue.ports_free_at[port], now * 100, parameters.port_clocks_per_100_requests);
        let end = take(&mut queue.free_at, accepted, duration) + duration;
        queue.waiting.push_back(end);
        end.div_ceil(100)
    }
}
