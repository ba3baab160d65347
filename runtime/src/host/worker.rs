//! One thread's stand-in for a core.

use std::ops::Range;
use std::sync::Arc;

use vttc_plan::Work;

use super::backend::{Backend, Portable};
use super::lanes::Lanes;
use super::memory::Memory;
use super::product::Multiplier;

pub struct Worker {
    memory: Arc<Memory>,
    lanes: Lanes,
    multiplier: Multiplier,
    /// The run of a command for which those two are prepared.
    prepared: u64,
    junk: u64,
    #[cfg(target_arch = "x86_64")]
    avx2: Option<super::x86::Avx2>,
}

impl Worker {
    pub fn new(memory: Arc<Memory>, portable: bool) -> Worker {
        #[cfg(not(target_arch = "x86_64"))]
        let _ = portable;
        Worker {
            lanes: Lanes::new(memory.manifest().image.scratch_end),
            multiplier: Multiplier::default(),
            memory,
            prepared: 0,
            junk: 0,
            #[cfg(target_arch = "x86_64")]
            avx2: super::x86::Avx2::detect().filter(|_| !portable),
        }
    }

    /// Fills scratch memory with the order's lower half, if it is a new order.
    pub fn take_junk(&mut self, order: u64) {
        if std::mem::replace(&mut self.junk, order) != order {
            self.lanes.fill(order as u32);
        }
    }

    pub fn run(&mut self, command: usize, serial: u64, items: Range<u32>) -> Result<(), String> {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = self.avx2 {
            return avx2.run(self, command, serial, items);
        }
        self.run_with(Portable, command, serial, items)
    }

    #[inline(always)]
    pub fn run_with(
        &mut self,
        backend: impl Backend,
        command: usize,
        serial: u64,
        items: Range<u32>,
    ) -> Result<(), String> {
        let (memory, is_new) = (&*self.memory, std::mem::replace(&mut self.prepared, serial) != serial);
        let command = memory.command(command);
        match command.work {
            Work::Lanes(program) => {
                let program = &memory.manifest().programs[program as usize];
                if is_new {
                    self.lanes.prepare(program);
                }
                for item in items {
                    self.lanes.run(backend, program, &command.operands, memory, item)?;
                }
            }
            Work::Product(product) => {
                if is_new {
                    self.multiplier.prepare(&product, &command.operands, memory)?;
                }
                for item in items {
                    self.multiplier.item(backend, &product, command, memory, item)?;
                }
            }
        }
        Ok(())
    }
}
