//! A plan's weights as the reference interpreter reads them.

use std::collections::HashMap;
use std::ops::Range;

use vttc_ir::{Encoding, Graph, Op, Weights};
use vttc_kernels::layout::{Layout, Role};
use vttc_plan::Plan;

use crate::Notes;

pub struct StoredWeights<'p>(HashMap<&'p str, (Layout, &'p [u8])>);

impl<'p> StoredWeights<'p> {
    /// Fails with the name of a weight of `graph` that the plan does not hold in that shape.
    pub fn new(plan: &'p Plan, notes: &Notes, graph: &Graph) -> Result<StoredWeights<'p>, String> {
        let stored = notes.tensors.iter().filter_map(|tensor| {
            let buffer = plan.manifest().buffers.get(tensor.buffer.0 as usize)?;
            let encoding = Encoding::from_name(&tensor.encoding)?;
            let sane = [tensor.rows, tensor.columns].iter().all(|size| (1..1 << 28).contains(size))
                && tensor.columns.is_multiple_of(encoding.block_weights());
            let role = if tensor.plane { Role::Plane } else { Role::Matrix };
            let layout = Layout::new(encoding, tensor.rows, tensor.columns, role).filter(|_| sane)?;
            let whole =
                (layout.record_bytes(), layout.records()) == (buffer.record_bytes as usize, buffer.records as usize);
            Some((buffer.name.as_str(), (layout, plan.contents(buffer).filter(|_| whole)?)))
        });
        let stored: HashMap<&str, (Layout, &[u8])> = stored.collect();
        for node in graph.values().map(|value| &graph[value]) {
            if let Op::Weight { rows, columns, .. } = node.op
                && stored
                    .get(node.name.as_str())
                    .is_none_or(|(layout, _)| (layout.rows, layout.columns) != (rows, columns))
            {
                return Err(node.name.clone());
            }
        }
        Ok(StoredWeights(stored))
    }
}

impl Weights for StoredWeights<'_> {
    fn decode_rows(&self, name: &str, rows: Range<usize>, out: &mut [f32]) {
        let (layout, stored) = &self.0[name];
        layout.decode_rows(stored, rows, out);
    }
}
