//! What passes between a model and a graph that drafts for it.

use vttc_ir::{Graph, Op, Type, ValueId};
use vttc_kernels::RESULT;
use vttc_kernels::ops::recall::{MODELS, OWN, PAST, Recall, Remember};
use vttc_kernels::ops::rowwise::Rowwise;
use vttc_kernels::ops::scheduler::Drafter;

use super::buffers::Buffers;
use super::trace::Lowering;
use crate::schedule::{BufferId, Contents, Memory};

/// The head would be most of what a draft block reads, so it chooses among only the first tokens. Tokenizers number theirs
/// roughly from the most common on.
const DRAFT_VOCABULARY: usize = 1 << 16;

#[derive(Clone, Copy, Default)]
pub(super) struct Drafting {
    /// Where the model and its draft block leave the hidden values of each row, and where the model keeps its latest.
    pub hidden: Option<(Recall, [BufferId; 3])>,
    /// How many rows of the head this trace takes, if not all.
    pub vocabulary: Option<usize>,
}

pub(super) fn previous(graph: &Graph) -> Option<ValueId> {
    graph.values().find(|&value| matches!(graph[value].op, Op::Input { .. }) && graph[value].name == Graph::PREVIOUS)
}

pub(super) fn kind(drafter: Option<&Graph>) -> Drafter {
    drafter.map_or(Drafter::Lookup, |graph| if previous(graph).is_some() { Drafter::Block } else { Drafter::Model })
}

/// The last product's operands.
fn head(graph: &Graph) -> Vec<ValueId> {
    let mut products = graph.values().filter(|&value| graph[value].op == Op::Product);
    graph.operands(products.next_back().expect("the logits come from a product"))
}

/// For the model's traces, and for the drafter's.
pub(super) fn prepare(model: &Graph, drafter: Option<&Graph>, buffers: &mut Buffers) -> [Drafting; 2] {
    let Some((drafter, input)) = drafter.and_then(|graph| Some((graph, previous(graph)?))) else {
        return Default::default();
    };
    let recall =
        Recall { width: drafter[input].ty.width(), rows: buffers.options.most_rows(), slots: buffers.options.slots };
    let hidden = [("hidden values", MODELS), ("draft hidden values", OWN), ("past hidden values", PAST)]
        .map(|(name, operand)| buffers.lasting(name, Contents::Control, Memory::Dram, &recall, operand));
    let (own, shared) = (&drafter[head(drafter)[1]], &model[head(model)[1]]);
    let tokens = drafter.logits().map_or(0, |logits| drafter[logits].ty.width());
    let is_long = matches!(own.ty, Type::Matrix { encoding, .. } if !encoding.is_dense() && tokens > DRAFT_VOCABULARY);
    let vocabulary = (is_long && own.name == shared.name).then_some(DRAFT_VOCABULARY);
    [None, vocabulary].map(|vocabulary| Drafting { hidden: Some((recall, hidden)), vocabulary })
}

impl Lowering<'_> {
    pub(super) fn recall(&mut self, value: ValueId) {
        let (kernel, [models, own, past]) = self.drafting.hidden.expect("only a draft block has an input");
        let bound = [(RESULT, self.result(value, &kernel)), (MODELS, models), (OWN, own), (PAST, past)];
        self.complete(value, kernel, &bound);
    }

    /// Runs the head's norm for all rows, if a draft block will want that.
    pub(super) fn keep_hidden(&mut self) {
        let (Some((_, hidden)), norm) = (self.drafting.hidden, head(self.graph)[0]) else { return };
        let Op::Rowwise { ref kind, .. } = self.graph[norm].op else { unreachable!("the head starts with a norm") };
        let (width, tokens, row_set, cores) = (self.width(norm), self.tokens, self.row_set, self.options().cores);
        let kernel = Rowwise { kind: kind.clone(), width, quantise: None, tokens, vector: true, row_set, cores };
        self.push_rowwise(norm, kernel, hidden[usize::from(self.is_drafters())], None);
    }

    /// Keeps the hidden values of the rows that want logits, so that a draft block may fall behind.
    pub(super) fn remember_hidden(&mut self) {
        if let Some((recall, [models, _, past])) = self.drafting.hidden.filter(|_| !self.is_drafters()) {
            self.push("remember".into(), Remember(recall), &[(PAST, past), (MODELS, models)], None);
        }
    }
}
