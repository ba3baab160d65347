//! The way from a RISC-V to the units: each thread's queue and its replay buffer.

use super::{LONGEST_QUEUE, Pushed, REPLAY_ENTRIES, Surroundings, Tensix, Thread};
use crate::memory::Junk;
use crate::{Parameters, Refusal, field};

/// The instructions that a reset of a RISC-V cannot reach: a latched wait, and those in the two FIFOs before it.
const MOST_ABANDONED: usize = 1 + 2 + 8;

impl Tensix {
    /// When the thread's queue has room for a push at `time`, unless that depends on another thread.
    #[inline(always)]
    pub fn room(&self, thread: usize, time: u64, parameters: &Parameters) -> Option<u64> {
        let (thread, depth) = (&self.threads[thread], parameters.tensix_queue_depth as usize);
        let ahead = depth.checked_sub(thread.blocked.len()).filter(|&ahead| ahead > 0)?;
        Some(time.max(thread.departures[thread.pushes.wrapping_sub(ahead) % LONGEST_QUEUE]))
    }

    #[inline(always)]
    pub fn push(&mut self, index: usize, pushed: Pushed, around: &mut Surroundings) -> Result<(), Refusal> {
        let thread = &mut self.threads[index];
        if thread.recording.1 > 0 {
            let (entry, left, runs) = thread.recording;
            thread.replay[entry] = pushed.word;
            thread.recording = ((entry + 1) % REPLAY_ENTRIES, left - 1, runs);
            if !runs {
                return Ok(());
            }
        } else if pushed.word >> 24 == 0x04 {
            return self.replay(index, pushed, around);
        }
        self.offer(index, &pushed, around)?;
        self.depart(index, around)
    }

    fn replay(&mut self, index: usize, pushed: Pushed, around: &mut Surroundings) -> Result<(), Refusal> {
        let word = pushed.word;
        let (start, count, mode) = (field(word, 14, 10) as usize, field(word, 4, 10), word & 15);
        let fits = start < REPLAY_ENTRIES && (1..=REPLAY_ENTRIES as u32).contains(&count);
        require!(fits && matches!(mode, 0 | 1 | 3), "malformed REPLAY {word:#010x}");
        if mode != 0 {
            let gathers = self.hazards.is_some() && pushed.gathering;
            require!(!gathers, "instruction gathering can corrupt this recording: set bit 18 of CSR 0x7c0");
            self.threads[index].recording = (start, count, mode == 3);
            return Ok(());
        }
        for entry in start..start + count as usize {
            let word = self.threads[index].replay[entry % REPLAY_ENTRIES];
            require!(word != 0, "entry {} of the replay buffer was never recorded", entry % REPLAY_ENTRIES);
            self.offer(index, &Pushed { word, ..pushed }, around)?;
        }
        self.depart(index, around)
    }

    #[inline(always)]
    fn offer(&mut self, index: usize, pushed: &Pushed, around: &mut Surroundings) -> Result<(), Refusal> {
        if !(self.threads[index].blocked.is_empty() && self.issue(index, pushed, around)?) {
            self.threads[index].blocked.push_back(*pushed);
        }
        Ok(())
    }

    /// Notes when the push left the queue, and runs whatever it has unblocked.
    #[inline(always)]
    fn depart(&mut self, index: usize, around: &mut Surroundings) -> Result<(), Refusal> {
        if self.threads[index].blocked.is_empty() {
            self.threads[index].note_departure();
        }
        if self.threads.iter().all(|thread| thread.blocked.is_empty()) { Ok(()) } else { self.unblock(around) }
    }

    pub(super) fn unblock(&mut self, around: &mut Surroundings) -> Result<(), Refusal> {
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for index in 0..3 {
                while let Some(&pushed) = self.threads[index].blocked.front() {
                    let blame = |what| format!("the instruction of {} at pc {:#x}: {what}", pushed.core, pushed.pc);
                    let ran = if pushed.is_abandoned {
                        self.issue_abandoned(index, &pushed, around)
                    } else {
                        self.issue(index, &pushed, around).map_err(blame)?
                    };
                    if !ran {
                        break;
                    }
                    self.threads[index].blocked.pop_front();
                    self.threads[index].note_departure();
                    moved = true;
                }
            }
        }
        Ok(())
    }

    /// The thread's RISC-V enters reset. The front of its queue stays: with `junk`, any part of it.
    pub fn abandon(&mut self, index: usize, junk: Option<&mut Junk>) {
        let blocked = &mut self.threads[index].blocked;
        blocked.truncate(junk.map_or(MOST_ABANDONED, |junk| 1 + junk.next() as usize % MOST_ABANDONED));
        blocked.iter_mut().for_each(|pushed| pushed.is_abandoned = true);
        if let Some(hazards) = &mut self.hazards {
            hazards.finish_all();
        }
    }

    /// What a stopped program left still waits and still writes, but its faults are nobody's.
    fn issue_abandoned(&mut self, index: usize, pushed: &Pushed, around: &mut Surroundings) -> bool {
        let hazards = self.hazards.take();
        let ran = self.issue(index, pushed, around).unwrap_or(true);
        self.hazards = hazards;
        ran
    }
}

impl Thread {
    #[inline(always)]
    fn note_departure(&mut self) {
        self.departures[self.pushes % LONGEST_QUEUE] = self.time;
        self.pushes += 1;
    }
}
