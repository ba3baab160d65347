//! Reads a route, or what a row's chosen experts have.

use vttc_ir::{Graph, Type, ValueId};
use vttc_plan::activations::{Activations, MAX_TOKENS};
use vttc_plan::experts::{MAX_CHOSEN, MAX_EXPERTS, Mixture, ROUTES_IN_RECORD};
use vttc_plan::tile::{PLANE_RECORD_BYTES, TILE_COLUMNS};
use vttc_plan::{BufferId, Command, Manifest, Trace};
use vttc_runtime::{Error, Pause};

use super::{layout_of, nonsense};

#[derive(Clone, Copy)]
pub struct ExpertsForm {
    mixture: Mixture,
    /// Of each choice. A route has none.
    width: Option<usize>,
    quantised: Option<Activations>,
    table: Option<BufferId>,
}

impl ExpertsForm {
    /// `command` completes so many values of each choice, in a buffer with records of these bytes.
    pub(super) fn new(
        manifest: &Manifest,
        (trace, command): (&Trace, &Command),
        graph: &Graph,
        (value, width): (ValueId, usize),
        record_bytes: u32,
    ) -> Option<ExpertsForm> {
        let sizes = |value: ValueId| match graph[value].ty {
            Type::Route { experts, chosen } => Some((experts as u32, chosen as u32)),
            _ => None,
        };
        let (experts, chosen) = graph.operands(value).into_iter().chain([value]).find_map(sizes)?;
        (experts <= MAX_EXPERTS && chosen <= MAX_CHOSEN).then_some(())?;
        let mixture = Mixture { experts, chosen, rows: trace.rows, group_size: 1 };
        let mut form = ExpertsForm { mixture, width: None, quantised: None, table: None };
        let Type::Chosen { precision, .. } = graph[value].ty else { return Some(form) };
        form.width = Some(width);
        if let Some(precision) = precision {
            let layout = layout_of(record_bytes, precision, MAX_TOKENS)?;
            (form.quantised, form.mixture.group_size) = (Some(layout), layout.tokens);
        }
        if form.mixture.has_table() {
            let is_table = |&id: &BufferId| manifest.buffer(id).record_bytes == form.mixture.table_bytes();
            form.table = Some(command.operands.last().map(|access| access.buffer).filter(is_table)?);
        }
        Some(form)
    }

    pub(super) fn record_bytes(self) -> u32 {
        match (self.width, self.quantised) {
            (None, _) => self.mixture.routes_record_bytes(),
            (_, Some(layout)) => layout.record_bytes(),
            _ => PLANE_RECORD_BYTES,
        }
    }

    /// For each of a row's choices: the row of records that has it, and its place in those.
    fn places(self, pause: &mut Pause, row: u32) -> Result<Vec<(u32, u32)>, Error> {
        let choices = row * self.mixture.chosen..(row + 1) * self.mixture.chosen;
        let Some(table) = self.table else { return Ok(choices.map(|choice| (choice, 0)).collect()) };
        let groups = self.mixture.groups(&pause.read(table, 0)?);
        let place = |choice: u32| {
            let mut all = (0..).zip(&groups);
            let found =
                all.find_map(|(group, (_, members))| Some((group, members.iter().position(|&it| it == choice)?)));
            found.map(|(group, place)| (group, place as u32)).ok_or_else(|| nonsense("a chosen expert is in no group"))
        };
        choices.map(place).collect()
    }

    pub(super) fn records(self, pause: &mut Pause, row: u32) -> Result<Vec<u32>, Error> {
        let Some(width) = self.width else { return Ok(vec![row / ROUTES_IN_RECORD]) };
        let blocks = width.div_ceil(TILE_COLUMNS) as u32;
        Ok(self.places(pause, row)?.into_iter().flat_map(|(own, _)| own * blocks..(own + 1) * blocks).collect())
    }

    pub(super) fn read(
        self,
        pause: &mut Pause,
        (chip, buffer): (usize, BufferId),
        row: u32,
    ) -> Result<Vec<f32>, Error> {
        let (mixture, chosen) = (self.mixture, self.mixture.chosen as usize);
        let Some(width) = self.width else {
            let record = pause.read(buffer, row / ROUTES_IN_RECORD)?;
            let route = record.chunks(mixture.route_bytes() as usize).nth((row % ROUTES_IN_RECORD) as usize);
            let route = route.ok_or_else(|| nonsense("its step has more rows than its trace"))?;
            let (indices, weights) = route.as_chunks().0.split_at(mixture.weights_offset() as usize / 4);
            let indices = indices[..chosen].iter().map(|&word| u32::from_le_bytes(word) as f32);
            return Ok(indices.chain(weights[..chosen].iter().map(|&word| f32::from_le_bytes(word))).collect());
        };
        let (mut values, blocks) = (vec![0.0; chosen * width], width.div_ceil(TILE_COLUMNS) as u32);
        for ((own, place), values) in self.places(pause, row)?.into_iter().zip(values.chunks_mut(width)) {
            for (record, values) in (own * blocks..).zip(values.chunks_mut(TILE_COLUMNS)) {
                let bytes = pause.read_chip(chip, buffer, record)?;
                match self.quantised {
                    Some(layout) => layout.decode(&bytes, place, values),
                    None => {
                        values.iter_mut().zip(bytes.as_chunks().0).for_each(|(x, word)| *x = f32::from_le_bytes(*word))
                    }
                }
            }
        }
        Ok(values)
    }
}
