//! A placed schedule to a manifest and a code image.

use std::collections::HashMap;

use rayon::prelude::*;
use vttc_kernels::{Built, Call, Kernel, L1Layout, Reach, Shape, TraceCalls};
use vttc_passes::{Placement, Planned, Schedule, ScheduleOptions};
use vttc_plan::{Buffer, Command, Home, Image, Kind, Manifest, Trace, Work};

use crate::Routine;

/// Each distinct routine, and for each trace the one that each command runs.
pub struct Kernels {
    pub built: Vec<Built>,
    pub used: Vec<Vec<usize>>,
}

fn shape(buffer: &Buffer, options: &ScheduleOptions) -> Shape {
    let (reach, spread) = match &buffer.home {
        Home::Banks => (Reach::Banks, options.target.banks()),
        Home::Streams { offsets, .. } => (Reach::Streams, offsets.len() as u32),
        Home::Cores => (Reach::Cores, options.cores),
        Home::Everywhere | Home::Hub => (Reach::Hub, 1),
        Home::Host => (Reach::Host, 1),
    };
    Shape { reach, spread, record_bytes: buffer.record_bytes }
}

impl Kernels {
    pub fn build(schedule: &Schedule, options: &ScheduleOptions) -> Kernels {
        let mut wanted: Vec<(&Kernel, Vec<Shape>)> = Vec::new();
        let mut known: HashMap<(String, Vec<Shape>), usize> = HashMap::new();
        let mut used = Vec::new();
        for trace in &schedule.traces {
            let routines = trace.commands.iter().map(|command| {
                let buffers = command.operands.iter().map(|access| &schedule.buffers[access.buffer.0 as usize]);
                let mut shapes: Vec<Shape> = buffers.map(|buffer| shape(buffer, options)).collect();
                if let Kernel::Product { .. } = command.kernel {
                    // Its weights come through the ring, so their layout does not shape its code.
                    (shapes[1].record_bytes, shapes[1].spread) = (0, 0);
                }
                *known.entry((command.kernel.routine_key(), shapes.clone())).or_insert_with(|| {
                    wanted.push((&command.kernel, shapes));
                    wanted.len() - 1
                })
            });
            used.push(routines.collect());
        }
        Kernels { built: wanted.into_par_iter().map(|(kernel, shapes)| kernel.build(shapes)).collect(), used }
    }

    pub fn scratch_end(&self) -> u32 {
        self.built.iter().map(Built::scratch_end).max().unwrap_or(vttc_plan::abi::SCRATCH)
    }
}

pub struct Linked {
    pub manifest: Manifest,
    pub code: Vec<u8>,
    pub routines: Vec<Routine>,
}

fn call(command: &Planned, kernel: usize, buffers: &[Buffer], cores: u32) -> Call {
    let operands = || command.operands.iter().map(|access| (&buffers[access.buffer.0 as usize], access.writes));
    let sent = operands().find(|(buffer, writes)| *writes && buffer.home == Home::Everywhere);
    let streamed = operands().enumerate().find_map(|(index, (buffer, _))| match (&buffer.home, &command.kernel) {
        (_, Kernel::Product { .. }) => None,
        (Home::Streams { first_core, offsets }, _) => {
            Some((index, (*first_core..).zip(offsets).map(|(core, &offset)| (offset as u32, core % cores)).collect()))
        }
        _ => None,
    });
    Call {
        kernel,
        items: command.items,
        per: command.per,
        first_core: command.first_core,
        cores: command.cores(buffers, cores),
        barrier: command.barrier,
        broadcast: sent.map_or((0, 0), |(buffer, _)| (buffer.offset as u32, buffer.bytes() as u32)),
        is_pumped: matches!(command.kernel, Kernel::Rowwise(rowwise) if rowwise.goes_by_octets()),
        words: operands()
            .map(|(buffer, _)| buffer.offset as u32)
            .chain(command.kernel.arguments(command.items))
            .collect(),
        streamed,
    }
}

pub fn link(
    schedule: &mut Schedule,
    options: &ScheduleOptions,
    placement: &Placement,
    kernels: &Kernels,
    vocabulary: usize,
) -> Linked {
    let mut data_end = 0;
    for (buffer, _) in &schedule.constants {
        let buffer = &mut schedule.buffers[buffer.0 as usize];
        buffer.data = Some(data_end);
        data_end += buffer.bytes();
    }

    let mut programs = Vec::new();
    let program_of: Vec<u32> = (kernels.built.iter())
        .map(|built| {
            programs.extend(built.program());
            programs.len().saturating_sub(1) as u32
        })
        .collect();
    let (mut traces, mut calls) = (Vec::new(), Vec::new());
    for ((trace, used), &ring) in schedule.traces.iter().zip(&kernels.used).zip(&placement.rings) {
        let each = || trace.commands.iter().zip(used.iter().copied());
        let commands = each().map(|(command, kernel)| Command {
            name: command.name.clone(),
            work: if let Kernel::Product { product, .. } = command.kernel {
                Work::Product(product)
            } else {
                Work::Lanes(program_of[kernel])
            },
            operands: command.operands.clone(),
            items: command.items,
            per: command.per,
            first_core: command.first_core,
            barrier: command.barrier,
        });
        traces.push(Trace {
            name: trace.name.into(),
            rows: trace.rows,
            commands: commands.collect(),
            body: trace.body as u32,
            ring,
        });
        let trace_calls = each().map(|(command, kernel)| call(command, kernel, &schedule.buffers, options.cores));
        calls.push(TraceCalls { calls: trace_calls.collect(), body: trace.body, ring });
    }

    let step = schedule.buffers[schedule.ports.step.0 as usize].offset as u32;
    let code = vttc_kernels::link(&kernels.built, &calls, L1Layout { cores: options.cores, step });
    let image = Image {
        base: L1Layout::CODE,
        compute_entry: code.compute_entry,
        streamer_entry: code.streamer_entry,
        scratch_end: kernels.scratch_end(),
        scaler_entry: code.scaler_entry,
        released: vttc_plan::abi::RELEASED,
    };
    let is_recurrent =
        |(index, buffer): (u32, &Buffer)| buffer.kind == Kind::State && index != schedule.ports.history.0;
    let manifest = Manifest {
        target: options.target,
        context: options.context,
        slots: options.slots,
        vocabulary_size: vocabulary as u32,
        recurrent: (0..).zip(&schedule.buffers).any(is_recurrent),
        minus_zero: !options.safe_codes && placement.streams.iter().any(|stream| stream.bytes > 0),
        streams: placement.streams.clone(),
        buffers: schedule.buffers.clone(),
        programs,
        traces,
        ports: schedule.ports,
        image,
    };
    let routines =
        code.routines.into_iter().map(|(name, words)| Routine { name, first_word: words.start, words: words.len() });
    Linked {
        manifest,
        code: code.words.iter().flat_map(|word| word.to_le_bytes()).collect(),
        routines: routines.collect(),
    }
}
