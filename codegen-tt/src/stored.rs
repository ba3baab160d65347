//! A plan's weights, read back for the reference interpreter and for an upgrade.

use std::collections::HashMap;
use std::ops::Range;

use vttc_ir::{Encoding, Graph, Op, Weights};
use vttc_kernels::layout::{Layout, Role};
use vttc_plan::Plan;

use crate::Notes;

/// Each tensor's parts, in the order of their rows.
pub struct StoredWeights<'p>(HashMap<String, Vec<(Layout, &'p [u8])>>);

impl<'p> StoredWeights<'p> {
    /// Fails with the name of a weight of `graph` that the plan does not hold in that shape.
    pub fn new(plan: &'p Plan, notes: &Notes, graph: &Graph) -> Result<StoredWeights<'p>, String> {
        let parts = notes.tensors.iter().filter_map(|tensor| {
            let buffer = plan.manifest().buffers.get(tensor.buffer.0 as usize)?;
            let encoding = Encoding::from_name(&tensor.encoding)?;
            let sane = [tensor.rows, tensor.columns].iter().all(|size| (1..1 << 28).contains(size))
                && tensor.columns.is_multiple_of(encoding.block_weights());
            let role = if tensor.plane { Role::Plane } else { Role::Matrix };
            let layout = Layout::new(encoding, tensor.rows, tensor.columns, role).filter(|_| sane)?;
            let contents =
                plan.contents(buffer).filter(|bytes| bytes.len() == layout.record_bytes() * layout.records())?;
            // Format 1 has a tensor's name nowhere but on its buffer.
            Some((tensor.name.as_ref().unwrap_or(&buffer.name).clone(), tensor.first_row, (layout, contents)))
        });
        let mut stored: HashMap<String, Vec<(Layout, &[u8])>> = HashMap::new();
        for (name, first_row, part) in parts {
            let known = stored.entry(name).or_default();
            if first_row == known.iter().map(|(layout, _)| layout.rows).sum::<usize>() {
                known.push(part);
            }
        }
        for node in graph.values().map(|value| &graph[value]) {
            let Op::Weight { rows, columns, .. } = node.op else { continue };
            let layouts = || stored.get(node.name.as_str()).into_iter().flatten().map(|(layout, _)| layout);
            if layouts().any(|layout| layout.columns != columns)
                || layouts().map(|layout| layout.rows).sum::<usize>() != rows
            {
                return Err(node.name.clone());
            }
        }
        Ok(StoredWeights(stored))
    }

    /// The piece that starts at this row of a tensor, if it is stored as `wanted` would store it.
    pub(crate) fn piece(&self, name: &str, wanted: &Layout, mut row: usize) -> Option<&'p [u8]> {
        for (layout, stored) in self.0.get(name)? {
            if row < layout.rows {
                let form = |layout: &Layout| (layout.encoding, layout.columns, layout.role(), layout.piece_bytes());
                let is_same = form(layout) == form(wanted) && row.is_multiple_of(layout.piece_rows());
                return stored.chunks_exact(layout.piece_bytes()).nth(row / layout.piece_rows()).filter(|_| is_same);
            }
            row -= layout.rows;
        }
        None
    }
}

impl Weights for StoredWeights<'_> {
    fn decode_rows(&self, name: &str, rows: Range<usize>, out: &mut [f32]) {
        let mut first = 0;
        for (layout, stored) in &self.0[name] {
            let (start, end) = (rows.start.max(first), rows.end.min(first + layout.rows));
            if start < end {
                let out = &mut out[(start - rows.start) * layout.columns..(end - rows.start) * layout.columns];
                layout.decode_rows(stored, start - first..end - first, out);
            }
            first += layout.rows;
        }
    }
}
