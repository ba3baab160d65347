//! The commands by which the chips of a plan work together.

use vttc_ir::{ChipOp, Cut, Op, Precision, Rowwise, Type, ValueId, elementwise};
use vttc_kernels::layout::Role;
use vttc_kernels::ops::chips::{AllGather, CHIP, OnFirstChip, OwnShare};
use vttc_kernels::ops::{gather, rowwise};
use vttc_kernels::{Kernel, Name, RESULT, X};
use vttc_plan::activations::PANEL;
use vttc_plan::exchange::{Form, Gathering};
use vttc_plan::tile::TILE_COLUMNS;

use super::buffers::{Wish, weight_part};
use super::trace::Lowering;
use crate::schedule::BufferId;

impl Lowering<'_> {
    pub(super) fn across_chips(&mut self, value: ValueId, operands: &[ValueId], op: &ChipOp) {
        let choices = if let Type::Chosen { chosen, .. } = self.graph[value].ty { chosen as u32 } else { 1 };
        match op {
            ChipOp::Weight { .. } => {}
            ChipOp::OwnShare(cut) => {
                let kernel = OwnShare { cut: cut.clone(), rows: self.rows(), choices };
                let bound = [(X, self.input(operands[0])), (CHIP, self.buffers.chip(&kernel))];
                let bound = [&bound[..], &[(RESULT, self.result(value, &kernel))]].concat();
                self.complete(value, kernel, &bound);
            }
            ChipOp::LookUp(_) => self.look_up(value, operands[1]),
            ChipOp::AllGather(cut) => match self.quantiser_after(value) {
                Some(quantised) => self.gather_panels([operands[0], value, quantised], cut),
                None => {
                    let (x, op) = (self.input(operands[0]), self.gathering(cut, Form::Planes { choices }));
                    self.exchange(self.graph[value].name.clone(), value, op, x);
                }
            },
        }
    }

    /// Adds a lane program that only chip 0 is to run.
    pub(super) fn push_on_first_chip(&mut self, name: &str, kernel: impl Kernel + 'static, bound: &[(Name, BufferId)]) {
        if self.options().chips == 1 {
            return self.push(name.into(), kernel, bound, None);
        }
        let kernel = OnFirstChip(kernel);
        let bound = [bound, &[(CHIP, self.buffers.chip(&kernel))]].concat();
        self.push(name.into(), kernel, &bound, None);
    }

    fn gathering(&self, cut: &Cut, form: Form) -> Gathering {
        let (run, chips) = (cut.parts[0].length, self.options().chips as usize);
        let drafted = self.drafting.vocabulary.filter(|_| self.row_set == vttc_kernels::RowSet::Sampled);
        let [share, width] = drafted.map_or([cut.share(), cut.width], |tokens| [tokens / chips, tokens]);
        Gathering { rows: self.row_set.id(), form, share: share as u32, run: run as u32, width: width as u32 }
    }

    fn exchange(&mut self, name: String, value: ValueId, op: Gathering, x: BufferId) {
        let (chips, cores) = (self.options().chips, self.options().cores);
        let kernel = AllGather { op, row_set: self.row_set, rows: self.rows(), chips, cores };
        let result = match self.graph[value].ty {
            Type::Chosen { .. } => self.temporary(&name, Wish::CoresIfAtAll, &kernel, RESULT),
            _ => self.result(value, &kernel),
        };
        self.holds[value.index()] = Some(result);
        let bound = [(RESULT, result), (X, x), (CHIP, self.buffers.chip(&kernel))];
        self.push(name, kernel, &bound, Some(value));
    }

    fn look_up(&mut self, value: ValueId, table: ValueId) {
        let part = weight_part(self.graph, table, Role::Matrix, None);
        let (name, kernel) =
            (&self.graph[value].name, gather::Gather { table: part.layout, chips: self.options().chips as usize });
        let own = self.temporary(name, Wish::Cores, &kernel, RESULT);
        let bound = [(RESULT, own), (gather::TABLE, self.buffers.weight(part, 1))];
        self.push(name.clone(), kernel, &bound, None);
        let (width, run) = (self.width(value) as u32, gather::Gather::RUN as u32);
        let op = Gathering { rows: self.row_set.id(), form: Form::LookedUp, share: width, run, width };
        self.exchange(self.part_of(value, "exchange"), value, op, own);
    }

    /// In a wide step, shares that are only to be quantised travel quantised, in under a third of the bytes.
    fn quantiser_after(&self, gathered: ValueId) -> Option<ValueId> {
        let Op::Chips(ChipOp::AllGather(cut)) = &self.graph[gathered].op else { return None };
        let copy = Op::Rowwise { kind: Rowwise::Elementwise(elementwise::X), quantise: Some(Precision::Balanced) };
        let is_whole_blocks = [cut.parts[0].length, cut.width].iter().all(|size| size.is_multiple_of(TILE_COLUMNS));
        self.only_user(gathered).filter(|&user| self.is_wide() && is_whole_blocks && self.graph[user].op == copy)
    }

    pub(super) fn only_user(&self, value: ValueId) -> Option<ValueId> {
        self.graph.users(value).next().filter(|_| self.graph.users(value).count() == 1)
    }

    /// Whether a value is left to the commands of such an exchange: as the expression that it quantises, or as its result.
    pub(super) fn goes_with_exchange(&self, value: ValueId) -> bool {
        let is_quantised_share = self.only_user(value).and_then(|user| self.quantiser_after(user)).is_some();
        matches!(self.graph[value].op, Op::Rowwise { .. })
            && (is_quantised_share || self.holds[value.index()].is_some())
    }

    fn gather_panels(&mut self, [share, gathered, quantised]: [ValueId; 3], cut: &Cut) {
        let graph = self.graph;
        let (source, kind) = match &graph[share].op {
            Op::Rowwise { kind, .. } if self.holds[share.index()].is_none() => (share, kind.clone()),
            _ => (gathered, Rowwise::Elementwise(elementwise::X)),
        };
        let vector = graph.operands(source).get(1).is_some_and(|&second| self.is_weight(second));
        let (tokens, row_set, cores) = (self.tokens, self.row_set, self.options().cores);
        let kernel = rowwise::Rowwise {
            kind,
            width: cut.share(),
            quantise: Some(Precision::Balanced),
            tokens,
            vector,
            row_set,
            cores,
        };
        let own = self.temporary(&graph[share].name, Wish::Cores, &kernel, RESULT);
        let mut bound = vec![(RESULT, own)];
        bound.extend(self.inputs(&[X, rowwise::SECOND], &graph.operands(source)));
        self.push(self.part_of(share, "quantised"), kernel, &bound, None);
        self.exchange(graph[gathered].name.clone(), quantised, self.gathering(cut, Form::Panels(tokens / PANEL)), own);
    }
}
