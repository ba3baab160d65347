//! Puts polling loops to sleep.
//!
//! A core that comes back to the same pc with the same registers, having changed nothing, will go round for ever
//! unless a word that it loaded changes. So it sleeps until one does.

use super::Core;
use crate::machine::{Machine, Status};
use crate::watched::Watched;

/// How many backward jumps one turn of a polling loop may hold.
const JUMPS_PER_TURN: u8 = 4;

/// The state in which the core began the present turn.
#[derive(Default)]
pub(super) struct Turn {
    /// Zero when there is nothing to compare with.
    jumps_left: u8,
    pc: u32,
    registers: [u32; 32],
    time: u64,
    executed: u64,
    changes: u64,
    period: u64,
    pub loads: Watched,
}

impl Turn {
    /// The core has had an effect, or has read the clock.
    #[inline(always)]
    pub fn forget(&mut self) {
        self.jumps_left = 0;
    }
}

impl Core {
    /// Called after each backward jump.
    pub(super) fn falls_asleep(&mut self, machine: &mut Machine) -> bool {
        let (turn, tile) = (&mut self.turn, &mut machine.tiles[self.tile]);
        if turn.jumps_left > 0 {
            let unchanged = turn.pc == self.pc && turn.changes == tile.changes && turn.registers == self.registers;
            if unchanged && let Some(addresses) = turn.loads.all() {
                addresses.iter().for_each(|&address| tile.mark_polled(address));
                tile.controls[self.riscv as usize].status = Status::Polling(turn.loads);
                turn.period = self.time - turn.time;
                self.executed = turn.executed;
                return true;
            }
            turn.jumps_left -= 1;
        }
        if turn.jumps_left == 0 || turn.pc == self.pc {
            self.begin_turn(machine);
        }
        false
    }

    fn begin_turn(&mut self, machine: &Machine) {
        self.turn = Turn {
            jumps_left: JUMPS_PER_TURN,
            pc: self.pc,
            registers: self.registers,
            time: self.time,
            executed: self.executed,
            changes: machine.tiles[self.tile].changes,
            period: 0,
            loads: Watched::default(),
        };
    }

    /// Goes on with the first turn that would have begun after the change.
    pub(super) fn wake(&mut self, machine: &Machine, by_dram: bool) {
        self.time += machine.now.saturating_sub(self.time).next_multiple_of(self.turn.period);
        *(if by_dram { &mut self.waiting_on_dram } else { &mut self.waiting_on_others }) += self.time - self.turn.time;
        self.begin_turn(machine);
    }
}
