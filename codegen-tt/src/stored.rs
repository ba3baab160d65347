//! A plan's weights, read back for the reference interpreter and for an upgrade.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use vttc_ir::{Cut, Encoding, Graph, Op, Weights};
use vttc_kernels::layout::{Layout, Role};
use vttc_passes::schedule::WeightPart;
use vttc_plan::Plan;

use crate::{Notes, Tensor};

/// A tensor as it is stored, or each chip's share of it.
struct Stored<'p> {
    cut: Option<Cut>,
    /// In the order of their rows.
    parts: Vec<Part<'p>>,
}

/// Some rows, with their records on every chip.
type Part<'p> = (Layout, Vec<&'p [u8]>);

/// A tensor that ops take in different cuts is stored once for each.
pub struct StoredWeights<'p>(HashMap<String, Vec<Stored<'p>>>);

/// Whether a share is some values of a vector, and not some rows.
pub(crate) fn cuts_values(layout: &Layout, cut: &Cut) -> bool {
    (layout.rows, layout.columns) == (1, cut.share())
}

/// `None` unless the plan has what the notes say.
fn part<'p>(plan: &'p Plan, tensor: &Tensor) -> Option<(String, Option<Cut>, Part<'p>)> {
    let (buffer, chips) = (plan.manifest().buffers.get(tensor.buffer.0 as usize)?, plan.manifest().chips);
    let encoding = Encoding::from_name(&tensor.encoding)?;
    let sane = [tensor.rows, tensor.columns].iter().all(|size| (1..1 << 28).contains(size))
        && tensor.columns.is_multiple_of(encoding.block_weights());
    let role = if tensor.plane {
        Role::Plane
    } else if tensor.rounded {
        Role::Rounded
    } else {
        Role::Matrix
    };
    let layout = Layout::new(encoding, tensor.rows, tensor.columns, role).filter(|_| sane)?;
    let contents =
        |chip| plan.contents(buffer, chip).filter(|bytes| bytes.len() == layout.record_bytes() * layout.records());
    let cut = match &tensor.cut {
        Some(text) => Some(text.parse().ok().filter(|cut: &Cut| cut.suits(chips as usize))?),
        None => None,
    };
    // Format 1 has a tensor's name nowhere but on its buffer.
    let name = tensor.name.as_ref().unwrap_or(&buffer.name).clone();
    Some((name, cut, (layout, (0..chips).map(contents).collect::<Option<_>>()?)))
}

impl<'p> StoredWeights<'p> {
    /// Fails with the name of a weight of `graph` that the plan does not hold in that shape.
    pub fn new(plan: &'p Plan, notes: &Notes, graph: &Graph) -> Result<StoredWeights<'p>, String> {
        let mut all: HashMap<String, Vec<Stored>> = HashMap::new();
        for tensor in &notes.tensors {
            let Some((name, cut, rows)) = part(plan, tensor) else { continue };
            let forms = all.entry(name).or_default();
            let form = forms.iter().position(|stored| stored.cut == cut).unwrap_or(forms.len());
            forms.extend((form == forms.len()).then(|| Stored { cut, parts: Vec::new() }));
            if tensor.first_row == forms[form].rows() {
                forms[form].parts.push(rows);
            }
        }
        for node in graph.values().map(|value| &graph[value]) {
            let Op::Weight { rows, columns, .. } = node.op else { continue };
            if all.get(node.name.as_str()).and_then(|forms| forms[0].whole_shape()) != Some([rows, columns]) {
                return Err(node.name.clone());
            }
        }
        Ok(StoredWeights(all))
    }

    /// The piece that starts at this row of a chip's share, as `wanted` would store it. Format 1 has no tiles of floats.
    pub(crate) fn piece(&self, wanted: &WeightPart, chip: usize, row: usize) -> Option<Cow<'p, [u8]>> {
        if let Some(piece) = self.piece_as_it_is(wanted, chip, row) {
            return Some(piece.into());
        }
        let WeightPart { layout, first_row, .. } = *wanted;
        let groups = Layout::new(layout.encoding, layout.rows, layout.columns, Role::Matrix)
            .filter(|_| layout.role() == Role::Rounded)?;
        let (old, rows) =
            (WeightPart { layout: groups, ..wanted.clone() }, layout.piece_rows().min(first_row + layout.rows - row));
        let mut source = Vec::new();
        for row in (row..row + rows).step_by(groups.piece_rows()) {
            source.extend(groups.rows_of_halves(self.piece_as_it_is(&old, chip, row)?));
        }
        let mut piece = vec![0; layout.piece_bytes()];
        layout.repack(&source[..rows * layout.encoding.row_bytes(layout.columns)], &mut piece).ok()?;
        Some(piece.into())
    }

    fn piece_as_it_is(&self, wanted: &WeightPart, chip: usize, mut row: usize) -> Option<&'p [u8]> {
        for (layout, stored) in &self.0.get(&wanted.tensor)?.iter().find(|stored| stored.cut == wanted.cut)?.parts {
            if row < layout.rows {
                let form = |layout: &Layout| (layout.encoding, layout.columns, layout.role(), layout.piece_bytes());
                let is_same = form(layout) == form(&wanted.layout) && row.is_multiple_of(layout.piece_rows());
                return stored[chip]
                    .chunks_exact(layout.piece_bytes())
                    .nth(row / layout.piece_rows())
                    .filter(|_| is_same);
            }
            row -= layout.rows;
        }
        None
    }
}

impl Stored<'_> {
    fn rows(&self) -> usize {
        self.parts.iter().map(|(layout, _)| layout.rows).sum()
    }

    /// The rows and columns of the tensor, if the parts make one.
    fn whole_shape(&self) -> Option<[usize; 2]> {
        let (first, _) = self.parts.first()?;
        self.parts.iter().all(|(layout, _)| layout.columns == first.columns).then_some(())?;
        match &self.cut {
            None => Some([self.rows(), first.columns]),
            Some(cut) if cuts_values(first, cut) => (self.rows() == 1).then_some([1, cut.width]),
            Some(cut) => (self.rows() == cut.share()).then_some([cut.width, first.columns]),
        }
    }

    fn decode(&self, chip: usize, rows: Range<usize>, out: &mut [f32]) {
        let mut first = 0;
        for (layout, stored) in &self.parts {
            let (start, end) = (rows.start.max(first), rows.end.min(first + layout.rows));
            if start < end {
                let out = &mut out[(start - rows.start) * layout.columns..(end - rows.start) * layout.columns];
                layout.decode_rows(stored[chip], start - first..end - first, out);
            }
            first += layout.rows;
        }
    }
}

impl Weights for StoredWeights<'_> {
    fn decode_rows(&self, name: &str, rows: Range<usize>, out: &mut [f32]) {
        let stored = &self.0[name][0];
        let (Some(cut), (layout, chips)) = (&stored.cut, &stored.parts[0]) else { return stored.decode(0, rows, out) };
        if cuts_values(layout, cut) {
            let mut shares = vec![vec![0.0; layout.columns]; chips.len()];
            shares.iter_mut().enumerate().for_each(|(chip, share)| stored.decode(chip, 0..1, share));
            return out.copy_from_slice(&cut.join(&shares));
        }
        let mut row = rows.start;
        while row < rows.end {
            let (chip, run) = cut.holder(row);
            let count = run.len().min(rows.end - row);
            stored.decode(chip, run.start..run.start + count, &mut out[(row - rows.start) * layout.columns..]);
            row += count;
        }
    }
}
