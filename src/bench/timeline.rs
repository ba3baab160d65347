//! When each core entered each command of one step.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use serde_json::json;
use vttc_emulator::{CLOCKS_PER_SECOND, Record};
use vttc_ir::split_layer;
use vttc_plan::{Command, Manifest};

use super::{Causes, OpTime, Phase, StepTime};

/// Each core's records, by row and column. They run from the first command of a step, through the scheduler and any
/// drafter's steps after it, to the first command of the model's next step.
pub struct Timeline {
    cores: BTreeMap<(u8, u8), Vec<Record>>,
    expected: usize,
    /// If not all stages had work: how many of the step's each of those stands for, by its first command.
    pub(super) repeats: Option<HashMap<usize, u64>>,
    /// The scheduler's commands come before these, and a drafter's after them.
    model_commands: Range<u32>,
}

fn has_step(records: &[Record], model_commands: &Range<u32>) -> bool {
    matches!(records, [.., scheduler, next] if scheduler.value < model_commands.start && model_commands.contains(&next.value))
}

impl Timeline {
    pub fn new(manifest: &Manifest) -> Timeline {
        let model_commands =
            manifest.scheduling_commands() as u32..vttc_codegen_tt::first_drafter_command(manifest) as u32;
        Timeline { cores: BTreeMap::new(), expected: manifest.cores() as usize, model_commands, repeats: None }
    }

    pub fn extend(&mut self, records: Vec<Record>) {
        for record in records {
            let own = self.cores.entry((record.tile.y, record.tile.x)).or_default();
            if !has_step(own, &self.model_commands) && (record.value >= self.model_commands.start || !own.is_empty()) {
                own.push(record);
            }
        }
    }

    pub fn is_complete(&self) -> bool {
        self.cores.len() == self.expected && self.cores.values().all(|records| has_step(records, &self.model_commands))
    }

    /// The leader is the last core, and enters a stage as it releases it.
    fn leader(&self) -> &[Record] {
        self.cores.values().next_back().expect("a complete timeline has cores")
    }

    /// The records of each stage that had work, and its repeats. The scheduler is the last.
    fn stages(&self, manifest: &Manifest) -> Vec<(Range<usize>, u64)> {
        let (commands, leader): (Vec<&Command>, _) = (manifest.commands().collect(), self.leader());
        let ends = (1..leader.len()).filter(|&end| commands[leader[end - 1].value as usize].barrier);
        let stages = ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end)).filter_map(|records| {
            let first = leader[records.start].value as usize;
            Some((records, self.repeats.as_ref().map_or(Some(&1), |repeats| repeats.get(&first)).copied()?))
        });
        stages.collect()
    }

    /// Of the stages whose first commands are `wanted`.
    pub(super) fn clocks(&self, manifest: &Manifest, wanted: &dyn Fn(usize) -> bool) -> u64 {
        let (leader, stages) = (self.leader(), self.stages(manifest).into_iter());
        let stages = stages.filter(|(records, _)| wanted(leader[records.start].value as usize));
        stages.map(|(records, repeats)| repeats * (leader[records.end].clock - leader[records.start].clock)).sum()
    }

    pub(super) fn summary(&self, phase: Phase, manifest: &Manifest) -> StepTime {
        let commands: Vec<&Command> = manifest.commands().collect();
        let (leader, stages) = (self.leader(), self.stages(manifest));
        let spent = |part: fn(&Record) -> u64, Range { start, end }: Range<usize>| {
            self.cores.values().map(move |own| part(&own[end]) - part(&own[start]))
        };
        let mut by_op: Vec<OpTime> = Vec::new();
        for (records, repeats) in stages.iter().cloned() {
            let names: Vec<&str> = leader[records.clone()]
                .iter()
                .map(|record| split_layer(&commands[record.value as usize].name).1)
                .collect();
            let name = names.join(" + ");
            let index = by_op.iter().position(|op| op.name == name).unwrap_or_else(|| {
                by_op.push(OpTime { name, stages: 0, clocks: 0, compute_clocks: 0 });
                by_op.len() - 1
            });
            by_op[index].stages += repeats;
            by_op[index].clocks += repeats * (leader[records.end].clock - leader[records.start].clock);
            by_op[index].compute_clocks += repeats * spent(|record| record.computing, records).max().unwrap_or(0);
        }
        let total = |part: fn(&Record) -> u64| {
            stages.iter().map(|(records, repeats)| repeats * spent(part, records.clone()).sum::<u64>()).sum::<u64>()
                as f64
        };
        let share = |part: fn(&Record) -> u64| total(part) / total(|record| record.clock);
        let by_cause = Causes {
            compute: share(|r| r.computing),
            dram: share(|r| r.waiting_on_dram),
            waiting: share(|r| r.waiting_on_others),
        };
        StepTime { phase, clocks: self.clocks(manifest, &|_| true), by_cause, by_op }
    }

    /// Chrome's trace-event JSON, with a process for each core.
    pub fn to_trace_events(&self, manifest: &Manifest) -> String {
        let commands: Vec<&Command> = manifest.commands().collect();
        let microseconds = |clocks: u64| clocks as f64 * 1e6 / CLOCKS_PER_SECOND;
        let mut events = Vec::new();
        for (core, ((y, x), records)) in self.cores.iter().enumerate() {
            let name = format!("core {core} at ({x}, {y})");
            events.push(json!({"ph": "M", "name": "process_name", "pid": core, "args": {"name": name}}).to_string());
            events.extend(records.iter().zip(&records[1..]).map(|(start, end)| {
                let causes = json!({
                    "compute_us": microseconds(end.computing - start.computing),
                    "dram_us": microseconds(end.waiting_on_dram - start.waiting_on_dram),
                    "waiting_us": microseconds(end.waiting_on_others - start.waiting_on_others),
                });
                let (name, at, length) = (
                    &commands[start.value as usize].name,
                    microseconds(start.clock),
                    microseconds(end.clock - start.clock),
                );
                json!({"ph": "X", "name": name, "pid": core, "tid": 0, "ts": at, "dur": length, "args": causes})
                    .to_string()
            }));
        }
        format!("{{\"traceEvents\":[\n{}\n]}}\n", events.join(",\n"))
    }
}
