//! Reads the output of an op from a device that has paused after it.

use anyhow::{Context, Result};
use vttc_codegen_tt::Notes;
use vttc_ir::{Graph, Type, ValueId};
use vttc_kernels::CacheLayout;
use vttc_plan::activations::{Activations, head_tokens};
use vttc_plan::mailbox::{Row, Step};
use vttc_plan::tile::{PLANE_RECORD_BYTES, TILE_COLUMNS};
use vttc_plan::{BufferId, Manifest};
use vttc_runtime::{Error, Pause};
use zerocopy::FromBytes;

use crate::BAD_NOTES;

/// Where a command leaves a value.
#[derive(Clone, Copy)]
pub struct Output {
    pub value: ValueId,
    pub buffer: BufferId,
    width: usize,
    pub form: Form,
    /// Whether it has a row only for each row that wants logits.
    sampled: bool,
}

#[derive(Clone, Copy)]
pub enum Form {
    Plane,
    Quantised(Activations),
    Cache { layout: CacheLayout, page_table: BufferId },
}

/// Whose a row of an output is.
#[derive(Clone, Copy)]
pub struct Place {
    pub row: usize,
    pub slot: usize,
    pub position: usize,
}

pub struct Probe {
    step: BufferId,
    /// For each command.
    outputs: Vec<Option<Output>>,
    pub logits: ValueId,
}

impl Probe {
    /// `graph` is the one that was scheduled.
    pub fn new(manifest: &Manifest, notes: &Notes, graph: &Graph) -> Result<Probe> {
        Probe::from_taps(manifest, notes, graph).context(BAD_NOTES)
    }

    fn from_taps(manifest: &Manifest, notes: &Notes, graph: &Graph) -> Option<Probe> {
        let values: Vec<ValueId> = graph.values().collect();
        let page_table = manifest.buffers.iter().position(|buffer| buffer.name == CacheLayout::PAGE_TABLE);
        let mut outputs = Vec::new();
        for (index, trace) in manifest.traces.iter().enumerate() {
            for command in 0..trace.commands.len() {
                let Some(tap) = notes.taps.get(index)?.get(command)? else {
                    outputs.push(None);
                    continue;
                };
                let value = *values.get(tap.value)?;
                let width = graph[value].ty.width();
                let sampled = command >= trace.body as usize;
                let (form, record_bytes) = match graph[value].ty {
                    Type::Plane { .. } => (Form::Plane, PLANE_RECORD_BYTES as usize),
                    Type::Quantised { precision, .. } => {
                        let tokens = if sampled { head_tokens(trace.rows, manifest.slots) } else { trace.rows };
                        let layout = Activations { tokens, digits: vttc_kernels::digits(precision) };
                        (Form::Quantised(layout), layout.is_known().then(|| layout.record_bytes())? as usize)
                    }
                    Type::Cache { .. } => {
                        let layout = CacheLayout::of(graph, value, manifest.context)?;
                        (Form::Cache { layout, page_table: BufferId(page_table? as u32) }, layout.record_bytes())
                    }
                    _ => return None,
                };
                manifest.buffers.get(tap.buffer.0 as usize).filter(|own| own.record_bytes as usize == record_bytes)?;
                outputs.push(Some(Output { value, buffer: tap.buffer, width, form, sampled }));
            }
        }
        let logits = graph.logits().filter(|&logits| graph[logits].ty.width() == manifest.vocabulary_size as usize)?;
        Some(Probe { step: manifest.ports.step, outputs, logits })
    }

    /// What the command that has just finished completes.
    pub fn output(&self, pause: &Pause) -> Option<Output> {
        *self.outputs.get(pause.command)?
    }

    pub fn places(&self, pause: &mut Pause, output: &Output) -> Result<Vec<Place>, Error> {
        let bytes = pause.read(self.step, 0)?;
        let (step, rest) = Step::read_from_prefix(&bytes).map_err(|_| nonsense("its step is cut short"))?;
        let entry = |index: usize| {
            let row = rest.get(index * size_of::<Row>()..).and_then(|bytes| Row::read_from_prefix(bytes).ok());
            row.map(|(row, _)| row).ok_or_else(|| nonsense("its step names a row that does not exist"))
        };
        let place = |row: usize| {
            let Row { position, slot, .. } =
                entry(if output.sampled { entry(row)?.sampled_row as usize } else { row })?;
            Ok(Place { row, slot: slot as usize, position: position as usize })
        };
        (0..if output.sampled { step.samples } else { step.rows } as usize).map(place).collect()
    }
}

fn nonsense(what: &str) -> Error {
    Error::Fault { commands: "the scheduler".into(), what: what.into() }
}

impl Output {
    /// The records that hold a row: one for each 256 values, or for each head of a cache.
    pub fn records(&self, pause: &mut Pause, place: Place) -> Result<Vec<u32>, Error> {
        let blocks = self.width.div_ceil(TILE_COLUMNS);
        let records: Vec<usize> = match self.form {
            Form::Plane => (place.row * blocks..(place.row + 1) * blocks).collect(),
            Form::Quantised(_) => (0..blocks).collect(),
            Form::Cache { layout, page_table } => {
                let table = pause.read(page_table, 0)?;
                let entry = table.as_chunks().0.get(place.slot * layout.pages + place.position / CacheLayout::PAGE);
                let page = u32::from_le_bytes(*entry.ok_or_else(|| nonsense("a row lies outside the page table"))?);
                (0..layout.heads).map(|head| layout.record_of(page as usize, head, place.position)).collect()
            }
        };
        Ok(records.into_iter().map(|record| record as u32).collect())
    }

    /// One row, as the numbers that it stands for.
    pub fn read(&self, pause: &mut Pause, place: Place) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; self.width];
        let run = if let Form::Cache { layout, .. } = self.form { layout.head_dim } else { TILE_COLUMNS };
        for (record, values) in self.records(pause, place)?.into_iter().zip(values.chunks_mut(run)) {
            let bytes = pause.read(self.buffer, record)?;
            match self.form {
                Form::Plane => {
                    values.iter_mut().zip(bytes.as_chunks().0).for_each(|(x, b)| *x = f32::from_le_bytes(*b))
                }
                Form::Quantised(layout) if place.row >= layout.tokens as usize => {
                    return Err(nonsense("its step has more rows than its trace"));
                }
                Form::Quantised(layout) => layout.decode(&bytes, place.row as u32, values),
                Form::Cache { layout, .. } => layout.decode(&bytes, place.position, values),
            }
        }
        Ok(values)
    }
}
