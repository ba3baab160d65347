//! The static cost model of a decoding step.

use vttc_kernels::Kernel;
use vttc_passes::{Placement, Schedule, ScheduleOptions};
use vttc_plan::{BufferId, Kind};

use crate::link::Kernels;
use crate::{Speed, notes};

pub fn speed(schedule: &Schedule, options: &ScheduleOptions, placement: &Placement, _kernels: &Kernels) -> Speed {
    let commands = &schedule.traces[1].commands;
    let is_read = |buffer: BufferId| {
        let mut readers = commands.iter().filter(|command| !matches!(command.kernel, Kernel::Gather { .. }));
        readers.any(|command| command.operands.iter().any(|access| access.buffer == buffer))
    };
    let weight_bytes =
        notes::tensors(schedule).iter().filter(|tensor| is_read(tensor.buffer)).map(|tensor| tensor.file_bytes).sum();
    let per_slot = |kind: Kind| {
        let buffers =
            (0..).zip(&schedule.buffers).filter(|(id, buffer)| buffer.kind == kind && *id != schedule.ports.history.0);
        buffers.map(|(_, buffer)| buffer.bytes()).sum::<u64>() / u64::from(options.slots)
    };
    let positions = options.context.next_multiple_of(vttc_kernels::CacheLayout::PAGE as u32);
    let streamed: u64 = placement.streams.iter().map(|stream| stream.bytes).sum();
    Speed {
        weight_bytes,
        state_bytes: per_slot(Kind::State) / 2,
        bytes_per_position: per_slot(Kind::KvCache) / u64::from(positions),
        estimated_tokens_per_s: options.target.bandwidth() / streamed.max(weight_bytes) as f64,
    }
}
