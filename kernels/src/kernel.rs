//! What a kernel declares about itself, and a kernel once it is built.

use bumpalo::Bump;
use vttc_plan::exchange::Exchange;
use vttc_plan::experts::{ExpertProduct, Mixture};
use vttc_plan::lane::{Program, Shortcut};

use crate::builder::{Builder, Routine, Statement};
use crate::lower;
use crate::operand::{Name, Operand, RowSet, Rows};
use crate::ops::product::Product;
use crate::ops::product::wide::Wide;

/// The work of one command, for given sizes. The scheduler, its verifier, the estimate and the plan's accesses all go by
/// this declaration, and so does the program, which names its operands.
pub trait Kernel: std::fmt::Debug + Send + Sync {
    /// Of its routine, in dumps.
    fn name(&self) -> String;

    /// In the order in which a command lists them.
    fn operands(&self) -> Vec<Operand>;

    fn items(&self) -> Items;

    /// Says which size it cannot take. Such a kernel must not be built.
    fn limits(&self) -> Result<(), String> {
        Ok(())
    }

    /// In a decoding step at a short context. The default suits a routine that runs straight through once.
    fn cost(&self, timing: Timing) -> Cost {
        Cost::each_item(timing.one_pass() + timing.dram_wait)
    }

    /// What its command adds to a step of a prompt. The default suits one that goes once through a plane.
    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        let planes =
            self.operands().into_iter().map(|operand| operand.records).filter(|it| it.rows == Rows::Of(RowSet::All));
        let row_bytes = planes.map(|plane| plane.bytes.unwrap_or(0) * plane.touched.len() as u32).fold(0, u32::max);
        step.shared(
            CLOCKS_PER_PLANE_BYTE * f64::from(row_bytes) * f64::from(step.rows),
            self.items().count.max(step.rows),
        )
    }

    /// Writes down what one item does.
    fn define(&self, b: &Builder);

    /// Kernels with the same key share a routine, if their operands lie alike.
    fn routine_key(&self) -> String {
        format!("{self:?}")
    }

    /// The words that a command passes after its operands' addresses, so that one routine serves many sizes.
    fn arguments(&self) -> Vec<u32> {
        Vec::new()
    }

    /// Whether its readers wait for each part of its broadcast result themselves, so that the barrier need not.
    fn is_pumped(&self) -> bool {
        false
    }

    /// Of the weights that it looks up, each row then reads the chosen experts' share.
    fn reads_experts(&self) -> Option<Mixture> {
        None
    }

    /// As with [`Kernel::as_product`], the host has code of its own for it.
    fn as_expert_product(&self) -> Option<ExpertProduct> {
        None
    }

    /// The host copies between its chips' memories instead.
    fn as_exchange(&self) -> Option<Exchange> {
        None
    }

    /// The host has code of its own for this too.
    fn as_wide_product(&self) -> Option<&Wide> {
        None
    }

    /// A product of block weights has no lane program: the host has code of its own for it.
    fn as_product(&self) -> Option<&Product> {
        None
    }
}

/// A command is cut into items, which can run on any cores in any order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Items {
    pub count: u32,
    /// There are `count` for each row of this set, or else for the whole step.
    pub per_row: Option<RowSet>,
}

impl Items {
    pub(crate) fn per_step(count: usize) -> Items {
        Items { count: count as u32, per_row: None }
    }

    pub(crate) fn per_row(rows: RowSet, count: usize) -> Items {
        Items { count: count as u32, per_row: Some(rows) }
    }
}

/// What the estimate knows of a command before its kernel is asked.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// The length of its routine.
    pub words: f64,
    pub clocks_per_word: f64,
    /// The clocks of one read from DRAM, or 0 if no operand is there.
    pub dram_wait: f64,
}

impl Timing {
    /// The clocks of running each word once.
    pub(crate) fn one_pass(self) -> f64 {
        self.words * self.clocks_per_word
    }
}

/// Fitted to the emulator, like all that [`Kernel::prompt_clocks`] gives.
const CLOCKS_PER_PLANE_BYTE: f64 = 0.75;

/// Some rows of one sequence, from the position `depth` on.
#[derive(Clone, Copy, Debug)]
pub struct PromptStep {
    pub rows: u32,
    pub depth: u32,
    pub cores: u32,
}

impl PromptStep {
    /// The clocks of work that is cut into so many equal items.
    pub(crate) fn shared(self, clocks: f64, items: u32) -> f64 {
        clocks / f64::from(items.min(self.cores))
    }

    /// How many positions a row attends to, on average.
    pub(crate) fn visible(self, window: Option<usize>) -> f64 {
        f64::from(self.depth + self.rows.div_ceil(2)).min(window.map_or(f64::MAX, |window| window as f64))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub item_clocks: f64,
    /// How many items have work, if not all do.
    pub busy_items: Option<u32>,
}

impl Cost {
    pub(crate) fn each_item(item_clocks: f64) -> Cost {
        Cost { item_clocks, busy_items: None }
    }
}

impl dyn Kernel + '_ {
    /// Panics if the kernel has no such operand.
    pub fn operand(&self, name: Name) -> Operand {
        let operand = self.operands().into_iter().find(|operand| operand.name == name);
        operand.unwrap_or_else(|| panic!("{} has no operand `{name}`", self.name()))
    }

    /// `shapes` has an entry for each operand.
    pub fn build(&self, shapes: Vec<Shape>) -> Built {
        let builder = Builder::new(&self.name(), self.operands());
        self.define(&builder);
        Built { routine: builder.finish(|routine| lower::has_room(routine, &shapes)), shapes }
    }
}

/// How a core gets at an operand's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub reach: Reach,
    pub record_bytes: u32,
    /// How many banks or cores the records are dealt out to.
    pub spread: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reach {
    Banks,
    Streams,
    Cores,
    /// For [`crate::Route::Aside`].
    CoresAside,
    Leader,
    Host,
}

impl Reach {
    pub(crate) fn is_read_on_noc_0(self) -> bool {
        matches!(self, Reach::Banks | Reach::Streams | Reach::CoresAside)
    }
}

/// A kernel for operands of given shapes.
pub struct Built {
    routine: Routine,
    shapes: Vec<Shape>,
}

impl Built {
    pub fn name(&self) -> &str {
        &self.routine.program.name
    }

    pub fn scratch_end(&self) -> u32 {
        self.routine.program.scratch_end
    }

    /// Whether it has work for TRISC2, and perhaps for TRISC1.
    pub(crate) fn needs_all_threads(&self) -> bool {
        self.routine.statements.iter().any(|step| match step {
            Statement::StartSweep { sweep, .. } => sweep.faces_beside_packing().is_some(),
            _ => matches!(step, Statement::Wide(_) | Statement::StartErrand),
        })
    }

    /// Whether it has work for TRISC1 alone.
    pub(crate) fn relays(&self) -> bool {
        self.routine.statements.iter().any(|step| match step {
            Statement::Multiply(multiply) => multiply.look_up.is_some(),
            _ => matches!(step, Statement::StartRelay { .. } | Statement::StartSweep { .. }),
        })
    }

    /// The form that the host runs. The product has none: its twin is in the runtime.
    pub fn program(&self) -> Option<Program> {
        let Program { name, shortcut, .. } = &self.routine.program;
        if shortcut.as_ref().is_some_and(Shortcut::is_twin) {
            return Some(Program { name: name.clone(), shortcut: shortcut.clone(), ..Program::default() });
        }
        Some(Program { code: self.routine.lane_code()?, ..self.routine.program.clone() })
    }

    pub fn assemble(&self, arena: &Bump) -> Vec<u32> {
        lower::lower(&self.routine, &self.shapes, arena)
    }
}
