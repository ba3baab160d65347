//! One thread's stand-in for a core.

use std::ops::Range;
use std::sync::Arc;

use vttc_plan::lane::{Program, Shortcut};
use vttc_plan::{Command, Work};

use super::attention::{self, Attention};
use super::backend::{Backend, Portable};
use super::delta::Delta;
use super::dense::DenseProduct;
use super::integer_attention::{IntegerAttention, Task};
use super::lanes::Lanes;
use super::memory::Memory;
use super::product::{self, Experts, Multiplier, ReadAhead, terms};
use super::rowwise::{self, Rowwise};
use super::threads::Place;

/// Handing items to another thread takes about as long as this many instructions.
const BRIEF: usize = 1000;

#[derive(Clone, Copy, Default)]
pub struct Order {
    pub command: usize,
    /// Tells one run of a command from the next.
    pub serial: u64,
    /// Whenever it changes, scratch memory is filled with its lower half.
    pub junk: u64,
}

pub struct Worker {
    memory: Arc<Memory>,
    lanes: Lanes,
    multiplier: Multiplier,
    rowwise: Rowwise,
    experts: Experts,
    attention: Attention,
    integer_attention: IntegerAttention,
    dense: DenseProduct,
    delta: Box<Delta>,
    shortcuts: bool,
    /// The run of a command for which the lanes or a product are prepared.
    prepared: u64,
    junk: u64,
    #[cfg(target_arch = "x86_64")]
    avx2: Option<super::x86::Avx2>,
}

/// An unoptimised build gives all that is inlined its own room on the stack. Together that is more than a thread has.
macro_rules! own_frame {
    ($backend:ident, $work:expr) => {
        if cfg!(debug_assertions) {
            $backend.apart(
                #[inline(always)]
                || $work,
            )
        } else {
            $work
        }
    };
}

impl Worker {
    pub fn new(memory: Arc<Memory>, portable: bool, place: Place) -> Worker {
        let mut multiplier = Multiplier::default();
        multiplier.read_ahead = ReadAhead::new(&memory, place);
        Worker {
            lanes: Lanes::new(memory.manifest()),
            multiplier,
            rowwise: Rowwise::default(),
            experts: Experts::default(),
            attention: Attention::default(),
            integer_attention: IntegerAttention::default(),
            dense: DenseProduct::default(),
            delta: Delta::boxed(),
            shortcuts: !portable,
            memory,
            prepared: 0,
            junk: 0,
            #[cfg(target_arch = "x86_64")]
            avx2: super::x86::Avx2::detect().filter(|_| !portable),
        }
    }

    fn shortcut<'p>(&self, program: &'p Program) -> Option<&'p Shortcut> {
        program.shortcut.as_ref().filter(|shortcut| self.shortcuts || shortcut.is_twin())
    }

    /// Whether a product's terms go to the shortcut for their sum.
    fn is_joined(&self, command: usize) -> bool {
        let Some(&Command { work: Work::Lanes(index), .. }) = self.memory.command_after(command) else { return false };
        matches!(self.shortcut(&self.memory.manifest().programs[index as usize]), Some(Shortcut::Terms(_)))
    }

    /// How many of a command's items need to run, and whether one thread is done with them sooner than several.
    pub fn weigh(&self, command: usize, items: u32) -> Result<(u32, bool), String> {
        let (number, command) = (command, self.memory.command(command));
        if let Work::Product(product) = &command.work
            && product.by_tile
            && self.is_joined(number)
        {
            return Ok((items / product::tiles(product), false));
        }
        if let Work::ExpertProduct(op) = &command.work {
            return Ok((Experts::new(op, &command.operands, &self.memory)?.item_count(op), false));
        }
        if let Work::WideProduct(wide) = &command.work {
            return Ok((Multiplier::wide_item_count(wide, &self.memory)?, false));
        }
        let Work::Lanes(index) = command.work else { return Ok((items, items < 2)) };
        let program = &self.memory.manifest().programs[index as usize];
        let items = match self.shortcut(program) {
            Some(Shortcut::Attend(op)) => attention::live_items(op, &command.operands[0], &self.memory)?,
            Some(Shortcut::Dense(op)) => op.groups(),
            Some(Shortcut::IntegerAttend(op)) => {
                let items = Task { op, operands: &command.operands, memory: &self.memory }.items()?;
                return Ok((items, items < 2));
            }
            Some(Shortcut::Rowwise(op)) => {
                let items = rowwise::item_count(op, &command.operands, &self.memory)?;
                return Ok((items, items < rowwise::FEW_ITEMS));
            }
            Some(&Shortcut::Terms(op)) => {
                let items = terms::item_count(op, &command.operands, &self.memory)?;
                return Ok((items, items < rowwise::FEW_ITEMS));
            }
            Some(Shortcut::DeltaChunks(_)) | None => items,
        };
        Ok((items, items < 2 || items as usize * program.code.len() < BRIEF))
    }

    pub fn run(&mut self, Order { command, serial, junk }: Order, items: Range<u32>) -> Result<(), String> {
        if std::mem::replace(&mut self.junk, junk) != junk {
            self.lanes.fill(junk as u32);
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = self.avx2 {
            return avx2.run(self, command, serial, items);
        }
        self.run_with(Portable, command, serial, items)
    }

    #[inline(always)]
    pub fn run_with<B: Backend>(
        &mut self,
        backend: B,
        command: usize,
        serial: u64,
        items: Range<u32>,
    ) -> Result<(), String> {
        let (memory, is_new) = (&*self.memory, std::mem::replace(&mut self.prepared, serial) != serial);
        let (number, command) = (command, memory.command(command));
        match command.work {
            Work::Lanes(index) => {
                let program = &memory.manifest().programs[index as usize];
                match self.shortcut(program) {
                    Some(Shortcut::Attend(op)) => {
                        return own_frame!(
                            backend,
                            self.attention.items(backend, op, &command.operands, memory, items)
                        );
                    }
                    Some(Shortcut::IntegerAttend(op)) => {
                        let task = Task { op, operands: &command.operands, memory };
                        return backend.attend(&mut self.integer_attention, task, items);
                    }
                    Some(Shortcut::Dense(op)) => {
                        if is_new {
                            self.dense.prepare(backend, op, &command.operands, memory)?;
                        }
                        return own_frame!(backend, self.dense.items(backend, op, &command.operands, memory, items));
                    }
                    Some(Shortcut::DeltaChunks(op)) => {
                        return own_frame!(backend, self.delta.items(backend, op, &command.operands, memory, items));
                    }
                    Some(Shortcut::Rowwise(op)) => {
                        return backend.apart(
                            #[inline(always)]
                            || self.rowwise.items(backend, op, &command.operands, memory, items),
                        );
                    }
                    Some(&Shortcut::Terms(op)) => return terms::items::<B>(op, &command.operands, memory, items),
                    None => {}
                }
                if is_new {
                    self.lanes.prepare(program);
                }
                for item in items {
                    own_frame!(backend, self.lanes.run(backend, index as usize, &command.operands, memory, item))?;
                }
            }
            Work::ExpertProduct(ref op) => {
                if is_new {
                    self.experts = Experts::new(op, &command.operands, memory)?;
                }
                own_frame!(
                    backend,
                    self.experts.items((backend, &mut self.multiplier), op, &command.operands, memory, items)
                )?;
            }
            Work::WideProduct(ref wide) => {
                if is_new {
                    self.multiplier.forget_panel();
                }
                own_frame!(backend, self.multiplier.wide_items(backend, wide, &command.operands, memory, items))?;
            }
            Work::Exchange(_) => return Err("an exchange has no items of one chip".into()),
            Work::Product(product) => {
                if is_new {
                    self.multiplier.read_ahead.enter(number);
                    own_frame!(backend, self.multiplier.prepare(backend, &product, &command.operands, memory))?;
                }
                let is_joined = product.by_tile && self.is_joined(number);
                own_frame!(backend, self.multiplier.items(backend, (&product, is_joined), command, memory, items))?;
            }
        }
        Ok(())
    }
}
