//! Builds the routines that a schedule needs, and links them with its commands into a plan's code.

use std::collections::HashMap;

use rayon::prelude::*;
use typed_index_collections::TiVec;
use vttc_kernels::{Built, Call, Code, CodeStore, Kernel, L1Layout, Reach, Route, Shape, TraceCalls};
use vttc_passes::schedule::{Access, CommandId, L1Addr, Memory, RoutineId, TraceId};
use vttc_passes::{Address, Placement, Schedule, Sharding};

use crate::fit::Placed;
use crate::manifest::offset;

/// Each distinct routine, and the one that each command runs.
pub struct Routines {
    pub built: TiVec<RoutineId, Built>,
    pub used: TiVec<CommandId, RoutineId>,
}

fn shape(schedule: &Schedule, sharding: &Sharding, access: &Access) -> Shape {
    if access.operand.route == Route::Ring {
        // The streamer fetches these, so where they lie makes no difference to the routine.
        return Shape { reach: Reach::Streams, spread: 0, record_bytes: 0 };
    }
    let buffer = &schedule.buffers[access.buffer];
    let (reach, spread) = match (sharding.streamed[access.buffer], buffer.memory) {
        (Some(deal), _) => (Reach::Streams, deal.cores),
        (None, Memory::Dram) => (Reach::Banks, schedule.options.target.banks()),
        (None, Memory::Cores) if access.operand.route == Route::Aside => (Reach::CoresAside, schedule.options.cores),
        (None, Memory::Cores) => (Reach::Cores, schedule.options.cores),
        (None, Memory::Everywhere | Memory::Leader) => (Reach::Leader, 1),
        (None, Memory::Host) => (Reach::Host, 1),
    };
    Shape { reach, spread, record_bytes: buffer.record_bytes }
}

impl Routines {
    pub fn build(schedule: &Schedule, sharding: &Sharding) -> Routines {
        let mut wanted: TiVec<RoutineId, (&dyn Kernel, Vec<Shape>)> = TiVec::new();
        let mut known: HashMap<(String, Vec<Shape>), RoutineId> = HashMap::new();
        let used = schedule.commands.iter().map(|command| {
            let shapes: Vec<Shape> = command.accesses.iter().map(|access| shape(schedule, sharding, access)).collect();
            let key = (command.kernel.routine_key(), shapes.clone());
            *known.entry(key).or_insert_with(|| wanted.push_and_get_key((&*command.kernel, shapes)))
        });
        let used = used.collect();
        let built: Vec<Built> = wanted.raw.into_par_iter().map(|(kernel, shapes)| kernel.build(shapes)).collect();
        Routines { built: built.into(), used }
    }

    pub fn scratch_ends(&self) -> TiVec<CommandId, L1Addr> {
        self.used.iter().map(|&routine| L1Addr(self.built[routine].scratch_end().into())).collect()
    }

    /// The length of a command's routine.
    pub fn words(&self, code: &Code, command: CommandId) -> usize {
        // The kernels' routines are the last ones in the code.
        code.routines[code.routines.len() - self.built.len() + usize::from(self.used[command])].1.len()
    }
}

fn call(placed: &Placed, id: CommandId, routine: RoutineId, barrier: bool) -> Call {
    let Placed { schedule, sharding, placement } = placed;
    let (command, deal, items) = (&schedule.commands[id], sharding.deals[id], schedule.commands[id].items());
    let address = |buffer| offset(&placement.addresses[buffer]) as u32;
    // A table that is also a product's weights lies in the streams, and is read from there.
    let streamed = command.accesses.iter().enumerate().find_map(|(index, access)| {
        let Address::Streams(addresses) = &placement.addresses[access.buffer] else { return None };
        let shares = sharding.streamed[access.buffer]?.shares(addresses.len() as u32, schedule.options.cores);
        let turns = addresses.iter().zip(shares).map(|(address, (core, _))| (address.0 as u32, core.0));
        (access.operand.route != Route::Ring).then(|| (index, turns.collect()))
    });
    let sent = schedule.broadcast(command);
    Call {
        kernel: routine.into(),
        items: items.count,
        per_row: items.per_row,
        first_core: deal.first.0,
        cores: deal.cores,
        barrier,
        broadcast: sent.map_or((0, 0), |buffer| (address(buffer), schedule.buffers[buffer].bytes() as u32)),
        is_pumped: command.kernel.is_pumped(),
        words: command.accesses.iter().map(|access| address(access.buffer)).chain(command.kernel.arguments()).collect(),
        streamed,
    }
}

/// The code lies on top of the emptiest bank. If even that is full, the plan does not fit and is never stored.
pub fn store(placement: &Placement) -> CodeStore {
    let (bank, height) =
        (0..).zip(&placement.bank_heights).min_by_key(|(_, height)| height.0).expect("there are banks");
    CodeStore { bank, offset: height.0 as u32 }
}

pub fn link(placed: &Placed, routines: &Routines) -> Code {
    let Placed { schedule, placement, .. } = placed;
    let traces = schedule.traces.iter_enumerated().map(|(id, trace)| {
        let calls = schedule
            .stages(id)
            .flat_map(|stage| stage.iter().map(|&id| call(placed, id, routines.used[id], Some(&id) == stage.last())));
        let body = schedule.phases[trace.phases[0]].commands().count();
        TraceCalls { calls: calls.collect(), body, ring: placement.rings[id].0 as u32 }
    });
    let step = offset(&placement.addresses[schedule.ports.step]) as u32;
    let ring_end = (placement.ring_end.0 as u32).saturating_sub(vttc_kernels::RING_SLACK);
    let last_scheduling = schedule.commands_of(TraceId(0)).count() as u32 - 1;
    let layout = L1Layout { cores: schedule.options.cores, step, last_scheduling, store: store(placement), ring_end };
    vttc_kernels::link(&routines.built.raw, &traces.collect::<Vec<_>>(), layout)
}
