//! When each core entered each command of one step.

use std::collections::BTreeMap;

use serde_json::json;
use vttc_emulator::{CLOCKS_PER_SECOND, Record};
use vttc_ir::split_layer;
use vttc_plan::{Command, Manifest};

use super::{Causes, OpTime, Phase, StepTime};

/// Each core's records, by row and column. They run from the first command of a step, through the scheduler after it,
/// to the first command of the next.
pub struct Timeline {
    cores: BTreeMap<(u8, u8), Vec<Record>>,
    expected: usize,
}

fn has_step(records: &[Record]) -> bool {
    matches!(records, [.., scheduler, _] if scheduler.value == 0)
}

impl Timeline {
    pub fn new(cores: usize) -> Timeline {
        Timeline { cores: BTreeMap::new(), expected: cores }
    }

    pub fn extend(&mut self, records: Vec<Record>) {
        for record in records {
            let own = self.cores.entry((record.tile.y, record.tile.x)).or_default();
            if !has_step(own) && (record.value != 0 || !own.is_empty()) {
                own.push(record);
            }
        }
    }

    pub fn is_complete(&self) -> bool {
        self.cores.len() == self.expected && self.cores.values().all(|records| has_step(records))
    }

    pub(super) fn summary(&self, phase: Phase, manifest: &Manifest) -> StepTime {
        let commands: Vec<&Command> = manifest.commands().collect();
        // The leader is the last core, and enters a stage as it releases it.
        let leader = self.cores.values().next_back().expect("a complete timeline has cores");
        let end = leader.len() - 1;
        let spent = |part: fn(&Record) -> u64, from: usize, to: usize| {
            self.cores.values().map(move |own| part(&own[to]) - part(&own[from]))
        };
        let mut by_op: Vec<OpTime> = Vec::new();
        let mut first = 0;
        for last in (0..end).filter(|&index| commands[leader[index].value as usize].barrier) {
            let names: Vec<&str> = leader[first..=last]
                .iter()
                .map(|record| split_layer(&commands[record.value as usize].name).1)
                .collect();
            let name = names.join(" + ");
            let index = by_op.iter().position(|op| op.name == name).unwrap_or_else(|| {
                by_op.push(OpTime { name, stages: 0, clocks: 0, compute_clocks: 0 });
                by_op.len() - 1
            });
            by_op[index].stages += 1;
            by_op[index].clocks += leader[last + 1].clock - leader[first].clock;
            by_op[index].compute_clocks += spent(|record| record.computing, first, last + 1).max().unwrap_or(0);
            first = last + 1;
        }
        let total = spent(|record| record.clock, 0, end).sum::<u64>() as f64;
        let share = |part: fn(&Record) -> u64| spent(part, 0, end).sum::<u64>() as f64 / total;
        let by_cause = Causes {
            compute: share(|r| r.computing),
            dram: share(|r| r.waiting_on_dram),
            waiting: share(|r| r.waiting_on_others),
        };
        StepTime { phase, clocks: leader[end].clock - leader[0].clock, by_cause, by_op }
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
