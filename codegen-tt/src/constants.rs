//! The data section: repacked tensors and the compiler's tables.

use rayon::prelude::*;
use vttc_ir::blocks::decode_row;
use vttc_ir::{Rope, Weights};
use vttc_passes::Schedule;
use vttc_passes::schedule::{Contents, WeightPart};
use vttc_plan::Manifest;

use crate::manifest::buffer_id;
use crate::stored::cuts_values;
use crate::{Error, Rows, StoredWeights};

/// Two batches are in memory at a time: one being made, and one being written.
const BATCH_BYTES: usize = 4 << 20;

type Sink<'a> = dyn FnMut(&[u8]) -> std::io::Result<()> + Send + 'a;

/// Where a model's tensors come from.
#[derive(Clone, Copy)]
pub enum Tensors<'a, 'w> {
    Model(&'a Rows<'w>),
    /// An earlier plan of the same model.
    Plan(&'a StoredWeights<'w>),
}

/// Writes each constant where the manifest says.
pub fn write(schedule: &Schedule, manifest: &Manifest, tensors: Tensors, sink: &mut Sink) -> Result<(), Error> {
    let (mut making, mut made) = (Vec::new(), Vec::new());
    let (mut offenders, mut offset) = (Vec::new(), 0);
    for (id, buffer) in schedule.buffers.iter_enumerated().filter(|(_, buffer)| buffer.is_constant()) {
        assert_eq!(manifest.buffer(buffer_id(id)).data, Some(offset), "the constants lie back to back");
        offset += schedule.stored_bytes(buffer);
        let (piece_bytes, divisors) = match &buffer.contents {
            Contents::Weight(part) => (part.layout.piece_bytes(), None),
            Contents::Angles { divisors: Some(part), .. } => {
                (buffer.record_bytes as usize, Some(vector(part, tensors)))
            }
            _ => (buffer.record_bytes as usize, None),
        };
        let [each, pieces] = [buffer.bytes(), schedule.stored_bytes(buffer)].map(|bytes| bytes as usize / piece_bytes);
        let batch = BATCH_BYTES.div_ceil(piece_bytes);
        let fill = |index: usize, piece: &mut [u8]| match &buffer.contents {
            Contents::Weight(part) => weight(part, [index / each, index % each], piece, tensors),
            Contents::Chip => {
                piece.as_chunks_mut().0.fill((index as u32).to_le_bytes());
                None
            }
            Contents::Angles { rope, .. } => angles(rope, divisors.as_deref(), index, piece),
            _ => unreachable!("it is a constant"),
        };
        for first in (0..pieces).step_by(batch) {
            making.resize(batch.min(pieces - first) * piece_bytes, 0);
            let make = || {
                making
                    .par_chunks_mut(piece_bytes)
                    .enumerate()
                    .filter_map(|(index, piece)| fill(first + index, piece))
                    .min()
            };
            // After an offender nothing more is written, but the search for others goes on.
            let (written, bad_row) = rayon::join(|| if offenders.is_empty() { sink(&made) } else { Ok(()) }, make);
            written?;
            std::mem::swap(&mut making, &mut made);
            if let Some(row) = bad_row {
                let name = if let Contents::Weight(part) = &buffer.contents { &part.tensor } else { &buffer.name };
                offenders.push((name, row));
                break;
            }
        }
    }
    // A tensor may be in two buffers.
    offenders.dedup_by_key(|(name, _)| *name);
    let offenders: Vec<String> = offenders.iter().map(|(name, row)| format!("{name} (first in row {row})")).collect();
    if offenders.is_empty() { Ok(sink(&made)?) } else { Err(Error::NotFinite(offenders)) }
}

/// Like the others, it returns the first row that is not finite, if there is one.
fn weight(part: &WeightPart, [chip, index]: [usize; 2], piece: &mut [u8], tensors: Tensors) -> Option<usize> {
    let WeightPart { tensor, cut, first_row, layout } = part;
    let first = first_row + index * layout.piece_rows();
    let rows = match tensors {
        Tensors::Model(rows) => rows,
        Tensors::Plan(stored) => {
            piece.copy_from_slice(&stored.piece(part, chip, first).expect("the upgrade has looked for each piece"));
            return None;
        }
    };
    let wanted = first..(first_row + layout.rows).min(first + layout.piece_rows());
    let Some(cut) = cut else { return layout.repack(rows(tensor, wanted), piece).err().map(|bad| first + bad.row) };

    // Zeros are a finite row of any encoding, and serve as padding.
    let is_vector = cuts_values(layout, cut);
    let (indices, unit) = if is_vector { (0..layout.columns, 1) } else { (wanted, layout.columns) };
    let mut share = vec![0; indices.len() * layout.encoding.row_bytes(unit)];
    for (index, bytes) in indices.zip(share.chunks_exact_mut(layout.encoding.row_bytes(unit))) {
        match cut.source(chip, index) {
            Some(value) if is_vector => {
                bytes.copy_from_slice(&rows(tensor, 0..1)[value * bytes.len()..][..bytes.len()])
            }
            Some(row) => bytes.copy_from_slice(rows(tensor, row..row + 1)),
            None => {}
        }
    }
    let bad = layout.repack(&share, piece).err()?;
    Some(cut.source(chip, first + bad.row).filter(|_| !is_vector).unwrap_or(0))
}

fn angles(rope: &Rope, divisors: Option<&[f32]>, position: usize, piece: &mut [u8]) -> Option<usize> {
    let mut values = vec![0.0; rope.rotary];
    vttc_kernels::ops::heads::angles(rope, position, divisors, &mut values);
    piece.as_chunks_mut().0.iter_mut().zip(&values).for_each(|(bytes, value)| *bytes = value.to_le_bytes());
    values.iter().any(|value| !value.is_finite()).then_some(position)
}

fn vector(WeightPart { tensor, layout, .. }: &WeightPart, tensors: Tensors) -> Vec<f32> {
    let mut values = vec![0.0; layout.columns];
    match tensors {
        Tensors::Model(rows) => decode_row(layout.encoding, rows(tensor, 0..1), &mut values),
        Tensors::Plan(stored) => stored.decode_rows(tensor, 0..1, &mut values),
    }
    values
}
