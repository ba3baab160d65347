//! A schedule's text form, with whichever side tables there are so far.

use std::fmt::{Display, Formatter, Result};

use vttc_kernels::{Mode, RowSet, STEP};

use super::{Access, BufferId, CommandId, Contents, Memory, Schedule};
use crate::{Address, Placement, Sharding};

/// Displays as the buffers, then the traces. `b7[32 x 0..2 of 4]` is the first two of four records in each of 32 rows;
/// an access to a whole buffer has no brackets.
pub struct Text<'a> {
    pub schedule: &'a Schedule,
    pub sharding: Option<&'a Sharding>,
    pub placement: Option<&'a Placement>,
}

impl Display for Schedule {
    fn fmt(&self, out: &mut Formatter) -> Result {
        Text { schedule: self, sharding: None, placement: None }.fmt(out)
    }
}

impl Display for Text<'_> {
    fn fmt(&self, out: &mut Formatter) -> Result {
        self.schedule.buffers.keys().try_for_each(|id| self.buffer(out, id))?;
        for (id, trace) in self.schedule.traces.iter_enumerated() {
            write!(out, "\n{id} {:?}, {} rows", trace.name, trace.rows)?;
            match self.placement {
                Some(placement) => writeln!(out, ", ring from {}", placement.rings[id])?,
                None => writeln!(out)?,
            }
            for &id in &trace.phases {
                let phase = &self.schedule.phases[id];
                let needs = phase.needs.map_or(String::new(), |rows| format!(", if there is a {}", row_of(rows)));
                writeln!(out, "  {id} {:?}{needs}", phase.name)?;
                for stage in &phase.stages {
                    for (index, &command) in stage.iter().enumerate() {
                        // A dash opens each stage.
                        write!(out, "    {} ", if index == 0 { '-' } else { ' ' })?;
                        self.command(out, command)?;
                    }
                }
            }
        }
        Ok(())
    }
}

fn row_of(rows: RowSet) -> &'static str {
    match rows {
        RowSet::All => "row",
        RowSet::Sampled => "sampled row",
    }
}

impl Text<'_> {
    fn buffer(&self, out: &mut Formatter, id: BufferId) -> Result {
        let buffer = &self.schedule.buffers[id];
        let contents = match &buffer.contents {
            Contents::Weight(part) => {
                format!("{} rows {:?}", part.layout.encoding, part.first_row..part.first_row + part.layout.rows)
            }
            Contents::Angles { .. } => "angles".into(),
            Contents::Chip => "chip".into(),
            Contents::PageTable => "page table".into(),
            Contents::KvCache => "KV cache".into(),
            Contents::State => "state".into(),
            Contents::Window(positions) => format!("window of {positions}"),
            Contents::History => "history".into(),
            Contents::Activation => "activation".into(),
            Contents::Control => "control".into(),
        };
        write!(out, "{id} {:?}: {contents}, {} x {} bytes, ", buffer.name, buffer.records, buffer.record_bytes)?;
        match (self.sharding.and_then(|sharding| sharding.streamed[id]), buffer.memory) {
            (Some(deal), _) => write!(out, "streamed to {} cores from {}", deal.cores, deal.first)?,
            (None, Memory::Dram) => write!(out, "in DRAM")?,
            (None, Memory::Cores) => write!(out, "over the cores")?,
            (None, Memory::Everywhere) => write!(out, "on every core")?,
            (None, Memory::Leader) => write!(out, "on the leader")?,
            (None, Memory::Host) => write!(out, "on the host")?,
        }
        if let Some(placement) = self.placement {
            match &placement.addresses[id] {
                Address::Banks(address) => write!(out, " at {address}")?,
                Address::L1(address) => write!(out, " at {address}")?,
                Address::Host(address) => write!(out, " at {address}")?,
                Address::Streams(addresses) => write!(out, ", the first at {}", addresses[0])?,
            }
            placement.lifetimes[id].map_or(Ok(()), |life| write!(out, ", from {} to {}", life.first, life.last))?;
        }
        writeln!(out)
    }

    fn command(&self, out: &mut Formatter, id: CommandId) -> Result {
        let command = &self.schedule.commands[id];
        let shown = command.accesses.iter().filter(|access| access.operand.name != STEP || access.operand.writes());
        let accesses: Vec<String> = shown.map(|access| self.access(access)).collect();
        let kernel = command.kernel.as_product().map_or_else(|| command.kernel.name(), |_| "product".into());
        let items = command.items();
        write!(out, "{id} {:?}: {kernel}({}), {} items", command.name, accesses.join(", "), items.count)?;
        items.per_row.map_or(Ok(()), |rows| write!(out, " a {}", row_of(rows)))?;
        self.sharding.map_or(Ok(()), |sharding| write!(out, " from {}", sharding.deals[id].first))?;
        writeln!(out)
    }

    fn access(&self, Access { operand, buffer, extent }: &Access) -> String {
        let arrow = match operand.mode {
            Mode::Read => "<-",
            Mode::Write => "->",
            Mode::Update => "<->",
        };
        let records = self.schedule.buffers.get(*buffer).map(|buffer| buffer.records);
        let is_whole = extent.touched == (0..extent.per_row) && Some(extent.records()) == records;
        let part = format!("[{} x {:?} of {}]", extent.rows, extent.touched, extent.per_row);
        format!("{} {arrow} {buffer}{}", operand.name, if is_whole { "" } else { &part })
    }
}
