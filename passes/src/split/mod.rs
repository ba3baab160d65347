//! Turns a model's graph into the one that each of several chips runs.
//!
//! Matrices are cut by rows, and attention and recurrences by heads, so no sum crosses chips and no bit changes. Where an op needs
//! the whole of a value that is cut, the chips exchange their shares. Norms and routers run on every chip.

mod choose;
mod heads;

use std::collections::HashMap;

use vttc_ir::{ChipOp, Cut, ExpertOp, Graph, Op, Rowwise, Type, ValueId, elementwise};

/// A value of the whole graph, or with a cut one chip's share of it.
pub type Origin = (ValueId, Option<Cut>);

pub struct Split {
    pub graph: Graph,
    /// For each value of that graph, what it is of the whole one. Each of those is named once, as a whole if it exists as one.
    pub origins: Vec<Option<Origin>>,
}

struct Splitter<'g> {
    whole: &'g Graph,
    cuts: Vec<(Option<Cut>, Vec<Option<Cut>>)>,
    /// The new graph's ops, names and operands.
    nodes: Vec<(Op, String, Vec<usize>)>,
    made: HashMap<Origin, usize>,
}

/// The graph must have been fused.
pub fn split(whole: &Graph, chips: usize) -> Result<Split, vttc_ir::Error> {
    let mut splitter = Splitter { whole, cuts: choose::cuts(whole, chips), nodes: Vec::new(), made: HashMap::new() };
    for value in whole.values().filter(|&value| !matches!(whole[value].op, Op::Weight { .. })) {
        splitter.compute(value, chips);
    }
    let outputs: Vec<(&str, usize)> =
        whole.outputs().into_iter().map(|(name, value)| (name, splitter.get(value, None))).collect();

    // Weights come first, as they do in the whole graph.
    let Splitter { nodes, made, cuts, .. } = splitter;
    let is_weight = |node: usize| matches!(nodes[node].0, Op::Weight { .. } | Op::Chips(ChipOp::Weight { .. }));
    let (weights, others): (Vec<usize>, Vec<usize>) = (0..nodes.len()).partition(|&node| is_weight(node));
    let (mut graph, mut values) = (Graph::default(), HashMap::new());
    for node in weights.into_iter().chain(others) {
        let (op, name, operands) = &nodes[node];
        let operands: Vec<ValueId> = operands.iter().map(|operand| values[operand]).collect();
        values.insert(node, graph.add(op.clone(), name, &operands)?);
    }
    outputs.into_iter().for_each(|(name, node)| graph.add_output(name, values[&node]));

    let mut origins = vec![None; nodes.len()];
    for value in whole.values().filter(|&value| whole[value].ty.has_rows()) {
        let mut forms = [None, cuts[value.index()].0.clone()].into_iter().map(|cut| (value, cut));
        if let Some(origin) = forms.find(|origin| made.contains_key(origin)) {
            let node = values[&made[&origin]];
            origins[node.index()] = Some(origin);
        }
    }
    Ok(Split { graph, origins })
}

impl Splitter<'_> {
    fn add(&mut self, op: Op, name: String, operands: Vec<usize>) -> usize {
        self.nodes.push((op, name, operands));
        self.nodes.len() - 1
    }

    fn compute(&mut self, value: ValueId, chips: usize) {
        let (whole, (cut, mut needed)) = (self.whole, self.cuts[value.index()].clone());
        let operands = whole.operands(value);
        let op = match (&whole[value].op, &cut) {
            (Op::PackedGather, _) => {
                let Type::Matrix { rows, .. } = whole[operands[1]].ty else { unreachable!("the verifier saw a table") };
                let cut = choose::vocabulary(rows, chips);
                needed[1] = Some(cut.clone());
                Op::Chips(ChipOp::LookUp(cut))
            }
            // A share stays f32, since it need not end where a unit of the quantised whole does.
            (Op::Rowwise { kind, .. }, Some(_)) => Op::Rowwise { kind: kind.clone(), quantise: None },
            (Op::Experts(ExpertOp::Dispatch { expression, .. }), Some(_)) => {
                Op::Experts(ExpertOp::Dispatch { expression: expression.clone(), quantise: None })
            }
            (op, _) => heads::by_heads(whole, value, chips).map_or_else(|| op.clone(), |own| own.op),
        };
        let operands = operands.into_iter().zip(needed).map(|(operand, cut)| self.get(operand, cut)).collect();
        let node = self.add(op, whole[value].name.clone(), operands);
        self.made.insert((value, cut), node);
    }

    /// A weight, or a value that has been computed, in this cut.
    fn get(&mut self, value: ValueId, cut: Option<Cut>) -> usize {
        if let Some(&node) = self.made.get(&(value, cut.clone())) {
            return node;
        }
        let (node, name) = (&self.whole[value], self.whole[value].name.clone());
        let made = match (&node.op, cut.clone()) {
            (Op::Weight { .. }, None) => self.add(node.op.clone(), name, Vec::new()),
            (&Op::Weight { encoding, rows, columns }, Some(cut)) => {
                let [rows, columns] =
                    if rows == 1 && columns == cut.width { [1, cut.share()] } else { [cut.share(), columns] };
                self.add(Op::Chips(ChipOp::Weight { encoding, rows, columns, cut }), name, Vec::new())
            }
            (_, Some(cut)) => {
                let whole = self.get(value, None);
                self.add(Op::Chips(ChipOp::OwnShare(cut)), name + ".share", vec![whole])
            }
            (_, None) => self.gather(value),
        };
        self.made.insert((value, cut), made);
        made
    }

    fn gather(&mut self, value: ValueId) -> usize {
        let (node, cut) =
            (&self.whole[value], self.cuts[value.index()].0.clone().expect("it is not whole, so it is cut"));
        let share = self.made[&(value, Some(cut.clone()))];
        let whole = self.add(Op::Chips(ChipOp::AllGather(cut)), format!("{}.exchange", node.name), vec![share]);
        let (name, expression) = (format!("{}.quantised", node.name), elementwise::X);
        match node.op {
            Op::Rowwise { quantise: quantise @ Some(_), .. } => {
                self.add(Op::Rowwise { kind: Rowwise::Elementwise(expression), quantise }, name, vec![whole])
            }
            Op::Experts(ExpertOp::Dispatch { quantise: quantise @ Some(_), .. }) => {
                let route = self.get(*self.whole.operands(value).last().expect("the verifier saw a route"), None);
                self.add(Op::Experts(ExpertOp::Dispatch { expression, quantise }), name, vec![whole, route])
            }
            _ => whole,
        }
    }
}
