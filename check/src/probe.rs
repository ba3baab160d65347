//! Reads the output of an op from a device that has paused after it.

mod experts;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use vttc_codegen_tt::Notes;
use vttc_ir::{Cut, Graph, Precision, Type, ValueId};
use vttc_kernels::CacheLayout;
use vttc_plan::activations::{Activations, MAX_TOKENS, PANEL};
use vttc_plan::mailbox::{Row, port};
use vttc_plan::tile::{PLANE_RECORD_BYTES, TILE_COLUMNS};
use vttc_plan::{BufferId, Kind, Manifest, RowSet, RowSetId};
use vttc_runtime::{Error, Pause};

pub use self::experts::ExpertsForm;
use crate::BAD_NOTES;

/// Where a command leaves a value.
#[derive(Clone)]
pub struct Output {
    pub value: ValueId,
    pub buffer: BufferId,
    width: usize,
    pub form: Form,
    /// It has a row for each of these.
    rows: RowSetId,
    /// If each chip has only a share of the value: the cut, and how many chips there are.
    cut: Option<(Arc<Cut>, usize)>,
}

#[derive(Clone, Copy)]
pub enum Form {
    Plane,
    Quantised(Activations),
    Cache { layout: CacheLayout, page_table: BufferId, page_positions: usize },
    Experts(ExpertsForm),
}

/// The sequence and the position that a row of an output belongs to.
#[derive(Clone, Copy)]
pub struct Place {
    pub row: usize,
    pub slot: usize,
    pub position: usize,
    /// Of the state.
    version: usize,
}

pub struct Probe {
    step: BufferId,
    row_sets: Vec<RowSet>,
    /// For each command.
    outputs: Vec<Option<Output>>,
    pub logits: ValueId,
    /// The names of the values that are routes.
    pub routes: HashMap<ValueId, String>,
    /// The values that some trace never holds whole. A wide step makes them a swath at a time, or sends them on quantised.
    pub fleeting: HashSet<ValueId>,
}

impl Probe {
    /// `graph` is the one that was scheduled.
    pub fn new(manifest: &Manifest, notes: &Notes, graph: &Graph) -> Result<Probe> {
        Probe::from_taps(manifest, notes, graph).context(BAD_NOTES)
    }

    fn from_taps(manifest: &Manifest, notes: &Notes, graph: &Graph) -> Option<Probe> {
        let values: Vec<ValueId> = graph.values().collect();
        let page_table = manifest.ports.get(port::PAGES).copied();
        let mut outputs = Vec::new();
        for (index, trace) in manifest.traces.iter().enumerate() {
            let needs = trace.phases.iter().flat_map(|phase| phase.commands.iter().map(|_| phase.needs));
            for (command, needs) in needs.enumerate() {
                let Some(tap) = notes.taps.get(index)?.get(command)? else {
                    outputs.push(None);
                    continue;
                };
                let value = *values.get(tap.value)?;
                let (whole, chips) = (graph[value].ty.of_one_expert().width(), manifest.chips as usize);
                let cut = match &tap.cut {
                    Some(text) => Some(text.parse().ok().filter(|cut: &Cut| cut.width == whole && cut.suits(chips))?),
                    None => None,
                };
                let width = cut.as_ref().map_or(whole, Cut::share);
                let (rows, buffer) = (needs.unwrap_or(RowSetId::ALL), manifest.buffers.get(tap.buffer.0 as usize)?);
                let (form, record_bytes) = match graph[value].ty {
                    Type::Plane { .. } => (Form::Plane, PLANE_RECORD_BYTES as usize),
                    Type::Quantised { precision, .. } => {
                        let layout = layout_of(buffer.record_bytes, precision, trace.rows)?;
                        (Form::Quantised(layout), buffer.record_bytes as usize)
                    }
                    Type::Cache { .. } => {
                        let mut layout = CacheLayout::of(graph, value, manifest.context, manifest.most_rows())?;
                        layout.heads =
                            Some(width / layout.head_dim).filter(|heads| heads * layout.head_dim == width)?;
                        // Format 1 has longer pages, and no rings.
                        layout.pages = manifest.pages_per_slot() as usize;
                        layout.ring = layout.ring.filter(|_| buffer.kind == Kind::State);
                        let page_positions = manifest.page_positions() as usize;
                        (Form::Cache { layout, page_table: page_table?, page_positions }, layout.record_bytes())
                    }
                    Type::Route { .. } | Type::Chosen { .. } => {
                        let command = trace.commands().nth(command)?;
                        let form =
                            ExpertsForm::new(manifest, (trace, command), graph, (value, width), buffer.record_bytes)?;
                        (Form::Experts(form), form.record_bytes() as usize)
                    }
                    _ => return None,
                };
                (buffer.record_bytes as usize == record_bytes).then_some(())?;
                let cut = cut.map(|cut| (Arc::new(cut), chips));
                outputs.push(Some(Output { value, buffer: tap.buffer, width, form, rows, cut }));
            }
        }
        let logits = graph.logits().filter(|&logits| graph[logits].ty.width() == manifest.vocabulary_size as usize)?;
        let routes = values.into_iter().filter(|&value| matches!(graph[value].ty, Type::Route { .. }));
        let routes = routes.map(|value| (value, graph[value].name.clone())).collect();
        let (step, row_sets) = (manifest.ports[port::STEP], manifest.row_sets.clone());
        Some(Probe { step, row_sets, outputs, logits, routes, fleeting: fleeting(notes, graph) })
    }

    /// What the command that has just finished completes.
    pub fn output(&self, pause: &Pause) -> Option<Output> {
        self.outputs.get(pause.command)?.clone()
    }

    pub fn places(&self, pause: &mut Pause, output: &Output) -> Result<Vec<Place>, Error> {
        let set = self.row_sets.get(output.rows.0 as usize).ok_or_else(|| nonsense("its step has no rows"))?;
        let members =
            set.rows(&pause.read(set.count.buffer, 0)?).ok_or_else(|| nonsense("its step has too many rows"))?;
        let step = pause.read(self.step, 0)?;
        let place = |(row, member): (usize, u32)| {
            let Row { position, slot, state_to, .. } =
                Row::of_step(&step, member).ok_or_else(|| nonsense("its step names a row that does not exist"))?;
            Ok(Place { row, slot: slot as usize, position: position as usize, version: state_to as usize })
        };
        members.into_iter().enumerate().map(place).collect()
    }
}

fn fleeting(notes: &Notes, graph: &Graph) -> HashSet<ValueId> {
    let tapped = notes.taps.iter().map(|taps| taps.iter().flatten().map(|tap| tap.value).collect::<HashSet<_>>());
    // The scheduler's trace and a drafter's have no taps.
    let tapped: Vec<_> = tapped.filter(|values| !values.is_empty()).collect();
    let traces_with = |value: &ValueId| tapped.iter().filter(|values| values.contains(&value.index())).count();
    graph.values().filter(|value| (1..tapped.len()).contains(&traces_with(value))).collect()
}

/// The size of a record tells how many tokens it has room for. If they come in panels, they are all of the trace's `rows`.
fn layout_of(record_bytes: u32, precision: Precision, rows: u32) -> Option<Activations> {
    let digits = vttc_kernels::digits(precision);
    let mut layouts = (1..=MAX_TOKENS).chain([rows]).map(|tokens| Activations { tokens, digits });
    layouts.find(|layout| layout.is_known() && layout.record_bytes() == record_bytes)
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
            Form::Quantised(layout) => {
                (place.row / PANEL as usize..layout.records(self.width)).step_by(layout.panels() as usize).collect()
            }
            Form::Experts(form) => return form.records(pause, place.row as u32),
            Form::Cache { layout, page_table, page_positions } => {
                let (table, index) = (pause.read(page_table, 0)?, place.position / page_positions);
                let entry = table.as_chunks().0.get(place.slot * layout.pages + index);
                let listed = u32::from_le_bytes(*entry.ok_or_else(|| nonsense("a row lies outside the page table"))?);
                let page = layout.ring.map_or(listed as usize, |ring| place.version * ring + index % ring);
                let at = page * page_positions + place.position % page_positions;
                (0..layout.heads).map(|head| layout.record_of(at, head)).collect()
            }
        };
        Ok(records.into_iter().map(|record| record as u32).collect())
    }

    /// One row, as the numbers that it stands for.
    pub fn read(&self, pause: &mut Pause, place: Place) -> Result<Vec<f32>, Error> {
        let Some((cut, chips)) = &self.cut else { return self.read_chip(pause, 0, place) };
        let shares: Vec<Vec<f32>> =
            (0..*chips).map(|chip| self.read_chip(pause, chip, place)).collect::<Result<_, _>>()?;
        let choice =
            |start: usize| cut.join(&Vec::from_iter(shares.iter().map(|share| share[start..][..self.width].to_vec())));
        Ok((0..shares[0].len() / self.width).flat_map(|number| choice(number * self.width)).collect())
    }

    fn read_chip(&self, pause: &mut Pause, chip: usize, place: Place) -> Result<Vec<f32>, Error> {
        if let Form::Experts(form) = self.form {
            return form.read(pause, (chip, self.buffer), place.row as u32);
        }
        let mut values = vec![0.0; self.width];
        let run = match self.form {
            Form::Cache { layout, .. } => layout.head_dim,
            Form::Quantised(layout) => layout.record_columns(),
            _ => TILE_COLUMNS,
        };
        for (record, values) in self.records(pause, place)?.into_iter().zip(values.chunks_mut(run)) {
            let bytes = pause.read_chip(chip, self.buffer, record)?;
            match self.form {
                Form::Plane | Form::Experts(_) => {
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
