//! The commands of a mixture of experts.

use vttc_ir::{ExpertOp, Expression, Op, Precision, Routing, Slice, Type, ValueId, elementwise};
use vttc_kernels::layout::Role;
use vttc_kernels::ops::experts::{
    self, BIASES, BlockExperts, Combine, DenseExperts, Dispatch, GROUPS, Grouping, Join, Layer, ROUTES, RouteToAll,
    Router, RowDigits, SCALES, SECOND, SHARED, SHARED_GATE, SORTED, Sorting,
};
use vttc_kernels::ops::product::{ADDEND, Addend, Product, Split, WEIGHTS};
use vttc_kernels::registry::{Method, method};
use vttc_kernels::{Kernel, Name, RESULT, X};
use vttc_plan::abi::TOP_PANELS;
use vttc_plan::experts::Mixture;

use super::buffers::{Wish, weight_part};
use super::trace::Lowering;
use crate::schedule::BufferId;

/// Even for a plan of few cores, the host's threads should all have work.
const LEAST_SHARES: u32 = 8;
const SHORT_BAND_COLUMNS: u32 = 1024;

impl Lowering<'_> {
    pub(super) fn experts(&mut self, value: ValueId, operands: &[ValueId], op: &ExpertOp) {
        let graph = self.graph;
        let is_route = |value: &&ValueId| matches!(graph[**value].ty, Type::Route { .. });
        let route = *operands.iter().find(is_route).unwrap_or(&value);
        let layer = self.layer(route);
        match *op {
            ExpertOp::Route(routing) => self.route(value, operands, layer, routing),
            ExpertOp::RouteToAll { .. } => {
                self.complete_for_experts(value, RouteToAll(layer), Vec::new());
                self.group(value, layer);
            }
            ExpertOp::Dispatch { ref expression, quantise } => {
                self.dispatch(value, route, expression.clone(), quantise, None)
            }
            ExpertOp::Deal { slice, quantise } => self.dispatch(value, route, elementwise::X, quantise, Some(slice)),
            ExpertOp::Join => {
                let kernel = Join { layer, width: self.width_for_one(operands[0]) };
                let bound = [(X, self.input(operands[0])), (RESULT, self.result(value, &kernel))];
                self.complete(value, kernel, &bound);
            }
            ExpertOp::Product => self.expert_product(value, operands, layer),
            ExpertOp::Combine => {
                let (has_shared, has_addend) = (operands.len() >= 4, operands.len() % 2 == 1);
                let kernel = Combine { layer, width: self.width(value), has_shared, has_addend };
                let names: &[Name] =
                    if has_shared { &[X, ROUTES, SHARED, SHARED_GATE, ADDEND] } else { &[X, ROUTES, ADDEND] };
                let mut bound = self.inputs(names, operands);
                bound.push((RESULT, self.result(value, &kernel)));
                self.complete(value, kernel, &bound);
            }
        }
    }

    fn dispatch(
        &mut self,
        value: ValueId,
        route: ValueId,
        expression: Expression,
        quantise: Option<Precision>,
        slice: Option<Slice>,
    ) {
        let (operands, width) = (self.graph.operands(value), self.width_for_one(value));
        let from_plane = matches!(self.graph[operands[0]].ty, Type::Plane { .. });
        let (layer, digits) = (self.layer(route), self.digits.get(&value).copied());
        let kernel = Dispatch { layer, expression, width, quantise, from_plane, slice, has_digits: digits.is_some() };
        let mut bound = digits
            .map_or_else(|| self.inputs(&[X, SECOND], &operands[..operands.len() - 1]), |digits| vec![(X, digits)]);
        bound.extend(kernel.goes_by_octets().then(|| (GROUPS, self.tables[&route])));
        self.complete_for_experts(value, kernel, bound);
    }

    fn layer(&self, route: ValueId) -> Layer {
        let Type::Route { experts, chosen } = self.graph[route].ty else { unreachable!("the verifier saw a route") };
        let quantised = self.graph.users(route).filter_map(|user| match self.graph[user].ty {
            Type::Chosen { width, precision, .. } => Some((width, precision?)),
            _ => None,
        });
        let mut mixture = Mixture { experts: experts as u32, chosen: chosen as u32, rows: self.rows(), group_size: 1 };
        mixture.group_size = experts::group_size(mixture, &quantised.collect::<Vec<_>>());
        Layer { mixture, row_set: self.row_set, shares: self.options().cores.max(LEAST_SHARES) }
    }

    fn width_for_one(&self, value: ValueId) -> usize {
        self.graph[value].ty.of_one_expert().width()
    }

    /// The experts' values come and go in small pieces, which DRAM would be slow to take.
    fn complete_for_experts(
        &mut self,
        value: ValueId,
        kernel: impl Kernel + 'static,
        mut bound: Vec<(Name, BufferId)>,
    ) {
        // Further panels gain less than DRAM would cost a product whose bands are short, and so end often.
        let is_short = kernel.as_expert_product().is_some_and(|it| it.product.columns <= SHORT_BAND_COLUMNS);
        let wish = if is_short && self.options().panels > TOP_PANELS { Wish::Cores } else { Wish::CoresIfAtAll };
        let result = self.temporary(&self.graph[value].name, wish, &kernel, RESULT);
        self.holds[value.index()] = Some(result);
        bound.push((RESULT, result));
        self.complete(value, kernel, &bound);
    }

    fn route(&mut self, value: ValueId, operands: &[ValueId], layer: Layer, routing: Routing) {
        let names = [Some(X), routing.biased.then_some(BIASES), routing.scaled.then_some(SCALES)];
        let bound = self.inputs(&Vec::from_iter(names.into_iter().flatten()), operands);
        self.complete_for_experts(value, Router { layer, routing }, bound);
        self.group(value, layer);
    }

    /// Makes the table of a route's groups, if the trace needs one.
    fn group(&mut self, value: ValueId, layer: Layer) {
        if layer.mixture.has_table() {
            let (name, kernel, mut source) =
                (self.part_of(value, "groups"), Grouping(layer), (ROUTES, self.input(value)));
            if layer.mixture.has_bunches() {
                let (name, kernel) = (self.part_of(value, "sorted"), Sorting(layer));
                let sorted = (SORTED, self.temporary(&name, Wish::Cores, &kernel, SORTED));
                self.push(name, kernel, &[sorted, source], None);
                source = sorted;
                self.start_stage();
                self.quantise_rows(value, layer);
            }
            let table = self.temporary(&name, Wish::Everywhere, &kernel, GROUPS);
            self.tables.insert(value, table);
            self.push(name, kernel, &[(GROUPS, table), source], None);
        }
    }

    /// For each dispatch that would quantise a plane which is there already.
    fn quantise_rows(&mut self, route: ValueId, layer: Layer) {
        let copies =
            Op::Experts(ExpertOp::Dispatch { expression: elementwise::X, quantise: Some(Precision::Balanced) });
        let graph = self.graph;
        for dispatch in graph.users(route).filter(|&user| graph[user].op == copies) {
            let plane = graph.operands(dispatch)[0];
            let (Type::Plane { .. }, Some(x)) = (graph[plane].ty, self.holds[plane.index()]) else { continue };
            let (name, kernel) = (self.part_of(dispatch, "digits"), RowDigits { layer, width: self.width(plane) });
            let digits = self.temporary(&name, Wish::CoresIfAtAll, &kernel, RESULT);
            self.push(name, kernel, &[(RESULT, digits), (X, x)], None);
            self.digits.insert(dispatch, digits);
        }
    }

    fn expert_product(&mut self, value: ValueId, operands: &[ValueId], layer: Layer) {
        let (graph, &[x, matrix, route, ref biases @ ..]) = (self.graph, operands) else {
            unreachable!("the verifier saw these")
        };
        let Type::Matrix { encoding, columns, .. } = graph[matrix].ty else {
            unreachable!("the verifier saw a matrix")
        };
        let (outputs, biased) = (self.width_for_one(value), !biases.is_empty());
        let weights = self.buffers.weight(weight_part(graph, matrix, Role::Matrix, None), 1);
        let groups = self.tables.get(&route).copied().unwrap_or_else(|| self.input(route));
        let mut bound = vec![(WEIGHTS, weights), (X, self.input(x)), (GROUPS, groups)];
        bound.extend(self.inputs(&[BIASES], biases));

        let (Some(Method::Tiles(format)), Type::Chosen { precision: Some(precision), .. }) =
            (method(encoding), graph[x].ty)
        else {
            return self.complete_for_experts(value, DenseExperts { layer, encoding, outputs, columns, biased }, bound);
        };
        let product = Product {
            format,
            outputs,
            columns,
            tokens: layer.mixture.group_size,
            row_set: layer.row_set,
            precision,
            addend: if biased { Addend::Vector } else { Addend::None },
            split: Split::Bands { width: outputs },
            may_be_folded: false,
            safe_codes: self.options().safe_codes,
        };
        let x_buffer = self.input(x);
        let starts_early = self.is_written_before(groups, x_buffer);
        let is_dealt = matches!(graph[x].op, Op::Experts(ExpertOp::Deal { .. }));
        let is_plane = matches!(graph[graph.operands(x)[0]].ty, Type::Plane { .. });
        let has_one_input = !layer.mixture.has_table() && is_plane && !is_dealt;
        let is_staggered = graph.users(x).any(|other| other < value);
        let (cores, banks) = (self.options().cores, self.options().target.banks());
        let kernel = BlockExperts { layer, product, starts_early, has_one_input, is_staggered, cores, banks };
        self.complete_for_experts(value, kernel, bound);
    }
}
