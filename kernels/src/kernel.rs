//! Every kind of work that a command can do.

use bumpalo::Bump;
use vttc_plan::Product;
use vttc_plan::lane::Program;

use crate::builder::{Builder, Routine, Step};
use crate::programs::{attention, conv, delta, dense, gather, heads, rowwise, sample, scheduler, terms};
use crate::{lower, product};

/// The module of each kernel lists its operands. The step is always operand 0.
#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    /// `safe` does without the minus-zero codes.
    Product {
        product: Product,
        safe: bool,
    },
    Terms(terms::Terms),
    DenseProduct(dense::Dense),
    Gather {
        encoding: vttc_ir::Encoding,
        columns: usize,
    },
    Rowwise(rowwise::Rowwise),
    /// The factor of each row, for a norm that goes by octets.
    NormFactor(rowwise::Rowwise),
    Heads(heads::Heads),
    Attend(attention::Attend),
    /// With the heads of an item.
    Merge(attention::Attend, usize),
    Conv {
        channels: usize,
        taps: usize,
    },
    Delta(delta::Delta),
    Survey(sample::Sampler),
    Choose(sample::Sampler),
    Schedule(scheduler::Scheduler),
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
    Hub,
    Host,
}

impl Reach {
    pub(crate) fn is_dram(self) -> bool {
        matches!(self, Reach::Banks | Reach::Streams)
    }
}

/// A kernel for operands of given shapes.
pub struct Built {
    routine: Routine,
    shapes: Vec<Shape>,
}

impl Kernel {
    pub fn build(&self, shapes: Vec<Shape>) -> Built {
        let record = |name: &str, body: &dyn Fn(&Builder)| {
            let builder = Builder::new(name);
            body(&builder);
            builder.finish()
        };
        let routine = match self {
            Kernel::Product { product, safe } => {
                record(&product::name(product), &|b| product::record(b, product, *safe))
            }
            Kernel::Terms(terms) => record("sum of terms", &|b| terms.record(b)),
            Kernel::DenseProduct(dense) => record("dense product", &|b| dense.record(b)),
            Kernel::Gather { encoding, columns } => record("gather", &|b| gather::record(b, *encoding, *columns)),
            Kernel::Rowwise(rowwise) => record("rowwise", &|b| rowwise.record(b)),
            Kernel::NormFactor(rowwise) => record("norm factor", &|b| rowwise.record_factor(b)),
            Kernel::Heads(heads) => record("heads", &|b| heads.record(b)),
            Kernel::Attend(attend) => record("attend", &|b| attend.record(b)),
            Kernel::Merge(attend, run) => record("merge", &|b| attend.record_merge(b, *run)),
            Kernel::Conv { channels, taps } => record("conv", &|b| conv::record(b, *channels, *taps)),
            Kernel::Delta(delta) => record("delta rule", &|b| delta.record(b)),
            Kernel::Survey(sampler) => record("survey", &|b| sampler.record_survey(b)),
            Kernel::Choose(sampler) => record("choose", &|b| sampler.record_choice(b)),
            Kernel::Schedule(scheduler) => record("schedule", &|b| scheduler.record(b)),
        };
        Built { routine, shapes }
    }

    /// The words that a command passes after its operands' addresses, so that one routine serves many shapes.
    pub fn arguments(&self, items: u32) -> Vec<u32> {
        match self {
            Kernel::Product { product, .. } => product::arguments(product, items),
            _ => Vec::new(),
        }
    }

    /// Of a product: a number that grows with the time of an item, to compare with another product's.
    pub fn band_cost(&self) -> Option<u64> {
        let Kernel::Product { product, safe } = self else { return None };
        Some(product::band_cost(product, *safe))
    }

    /// The same for all kernels that one routine serves.
    pub fn routine_key(&self) -> String {
        match self {
            Kernel::Product { product, safe } => format!("{} {safe}", product::name(product)),
            other => format!("{other:?}"),
        }
    }
}

impl Built {
    pub fn name(&self) -> &str {
        &self.routine.program.name
    }

    pub fn scratch_end(&self) -> u32 {
        self.routine.program.scratch_end
    }

    /// Whether it has work for TRISC1.
    pub(crate) fn relays(&self) -> bool {
        self.routine.steps.iter().any(|step| matches!(step, Step::StartRelay { .. }))
    }

    /// The form that the host runs. The product has none: its twin is in the runtime.
    pub fn program(&self) -> Option<Program> {
        let code = self.routine.steps.iter().map(|step| if let Step::Lane(inst) = step { Some(*inst) } else { None });
        Some(Program { code: code.collect::<Option<_>>()?, ..self.routine.program.clone() })
    }

    pub fn assemble(&self, arena: &Bump) -> Vec<u32> {
        lower::lower(&self.routine, &self.shapes, arena)
    }
}
