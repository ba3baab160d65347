//! Builds one trace: binds each kernel's operands to buffers, and cuts the commands into stages.

use std::sync::Arc;

use typed_index_collections::TiVec;
use vttc_ir::{Graph, ValueId};
use vttc_kernels::ops::product::WEIGHTS;
use vttc_kernels::ops::rowwise::NormFactor;
use vttc_kernels::{Kernel, Name, Operand, RowSet, STEP};

use super::beside::Waiting;
use super::buffers::Buffers;
use super::drafter::Drafting;
use super::swaths::KnownSwaths;
use crate::schedule::{Access, BufferId, Command, CommandId, Memory, Phase, PhaseId, Ports, ScheduleOptions, Trace};

/// The commands and phases of all traces so far.
#[derive(Default)]
pub(super) struct Program {
    pub commands: TiVec<CommandId, Command>,
    pub phases: TiVec<PhaseId, Phase>,
}

pub(super) struct Lowering<'a> {
    pub graph: &'a Graph,
    pub buffers: &'a mut Buffers,
    pub ports: Ports,
    /// The rows that this phase's ops work on, and how many their kernels are built for.
    pub row_set: RowSet,
    pub tokens: u32,
    /// The buffer of each value so far. Weights have none here.
    pub holds: Vec<Option<BufferId>>,
    /// The table of groups of each route that has one.
    pub tables: std::collections::HashMap<ValueId, BufferId>,
    /// For each dispatch whose rows have been quantised already: their digits.
    pub digits: std::collections::HashMap<ValueId, BufferId>,
    pub drafting: Drafting,
    pub known_swaths: KnownSwaths,
    pub waiting: Vec<Waiting>,
    /// So many of the first values are known to take no more of L1.
    pub dead: usize,
    /// Those of the last norm, with its operand and what made them.
    pub latest_factors: Option<(ValueId, NormFactor, BufferId)>,
    program: &'a mut Program,
    trace: Trace,
}

impl<'a> Lowering<'a> {
    pub fn new(
        graph: &'a Graph,
        buffers: &'a mut Buffers,
        program: &'a mut Program,
        ports: Ports,
        (name, rows): (&'static str, u32),
        is_drafters: bool,
    ) -> Lowering<'a> {
        let (holds, trace) = (vec![None; graph.value_count()], Trace { name, rows, is_drafters, phases: Vec::new() });
        Lowering {
            graph,
            buffers,
            ports,
            row_set: RowSet::All,
            tokens: rows,
            holds,
            tables: Default::default(),
            digits: Default::default(),
            drafting: Drafting::default(),
            known_swaths: KnownSwaths::new(),
            waiting: Vec::new(),
            dead: 0,
            latest_factors: None,
            program,
            trace,
        }
    }

    pub fn options(&self) -> &ScheduleOptions {
        &self.buffers.options
    }

    /// The most rows of a step.
    pub fn rows(&self) -> u32 {
        self.trace.rows
    }

    pub fn is_drafters(&self) -> bool {
        self.trace.is_drafters
    }

    pub fn start_phase(&mut self, name: &'static str, needs: Option<RowSet>, tokens: u32) {
        (self.row_set, self.tokens) = (needs.unwrap_or(RowSet::All), tokens);
        self.trace.phases.push(self.program.phases.push_and_get_key(Phase { name, needs, stages: Vec::new() }));
    }

    /// Whether this phase's products are wide.
    pub fn is_wide(&self) -> bool {
        self.tokens > vttc_plan::activations::MAX_TOKENS
    }

    /// The next command joins no earlier one's stage.
    pub fn start_stage(&mut self) {
        self.program.phases.last_mut().expect("a phase has started").stages.push(Vec::new());
    }

    /// Adds a command. `bound` has a buffer for each of the kernel's operands but the step, in any order.
    pub fn push(
        &mut self,
        name: String,
        kernel: impl Kernel + 'static,
        bound: &[(Name, BufferId)],
        completes: Option<ValueId>,
    ) {
        let access = |operand: Operand| {
            let mut buffers = [(STEP, self.ports.step)].into_iter().chain(bound.iter().copied());
            let (_, buffer) = (buffers.find(|(name, _)| *name == operand.name))
                .unwrap_or_else(|| panic!("{name} has no buffer for its operand `{}`", operand.name));
            Access { extent: self.options().extent(&operand.records, self.rows()), operand, buffer }
        };
        let accesses: Vec<Access> = kernel.operands().into_iter().map(access).collect();
        assert_eq!(accesses.len(), 1 + bound.len(), "{name} has a buffer for an operand that its kernel lacks");

        let Program { commands, phases } = &mut *self.program;
        let stages = &mut phases.last_mut().expect("a phase has started").stages;
        let must_finish_first = |earlier: &Command| {
            earlier.written().any(|buffer| self.buffers[buffer].memory == Memory::Everywhere)
                // Both keep their activations at the top of L1.
                || earlier.kernel.as_wide_product().is_some() && kernel.as_expert_product().is_some()
                // Its totals would be in L1 beside one more plane, and its workers have no time to spare.
                || earlier.kernel.as_wide_product().is_some() && accesses.iter().all(|it| it.operand.name != WEIGHTS)
                || earlier.accesses.iter().any(|other| accesses.iter().any(|access| access.conflicts_with(other)))
        };
        let with_room = stages.last_mut().filter(|stage| stage.len() < vttc_plan::MAX_STAGE);
        match with_room.filter(|stage| !stage.iter().any(|&id| must_finish_first(&commands[id]))) {
            Some(stage) => stage.push(commands.next_key()),
            None => stages.push(vec![commands.next_key()]),
        }
        commands.push(Command { name, kernel: Arc::new(kernel), accesses, completes });
    }

    /// Whether one buffer is written in an earlier stage of this phase than another.
    pub fn is_written_before(&self, first: BufferId, second: BufferId) -> bool {
        let Program { commands, phases } = &*self.program;
        let writes =
            |stage: &[CommandId], buffer| stage.iter().any(|&id| commands[id].written().any(|it| it == buffer));
        let mut stages = phases.last().expect("a phase has started").stages.iter().rev();
        stages.find(|stage| writes(stage, first) || writes(stage, second)).is_some_and(|stage| !writes(stage, first))
    }

    pub fn finish(self) -> Trace {
        self.trace
    }
}
