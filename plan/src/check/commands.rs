//! Rules about single commands and the weight streams.

use super::{MAX_VIOLATIONS, program, require};
use crate::activations::head_tokens;
use crate::tile::{Format, PLANE_RECORD_BYTES, TILE_COLUMNS};
use crate::{Addend, Command, Home, Manifest, Per, Product, Trace, Work};

const MAX_OPERANDS: usize = 16;
const MAX_ITEMS: u32 = 1 << 20;

pub(super) fn check(manifest: &Manifest, found: &mut Vec<String>) {
    let uses: Vec<program::Uses> = manifest.programs.iter().map(|p| program::check(manifest, p, found)).collect();
    for trace in &manifest.traces {
        let ends_stage = |count: usize| count > 0 && trace.commands.get(count - 1).is_some_and(|last| last.barrier);
        let closed = ends_stage(trace.body as usize) && ends_stage(trace.commands.len());
        require!(found, closed, "trace {} does not end at a barrier", trace.name);
        for command in &trace.commands {
            if found.len() < MAX_VIOLATIONS && accesses(manifest, command, found) {
                match command.work {
                    Work::Product(product) => self::product(manifest, trace, command, product, found),
                    Work::Lanes(index) => match uses.get(index as usize) {
                        Some(uses) => uses.check(manifest, command, found),
                        None => found.push(format!("command {} runs a program that does not exist", command.name)),
                    },
                }
            }
        }
    }
    if found.is_empty() {
        manifest.traces[1..].iter().for_each(|trace| streams(manifest, trace, found));
    }
}

fn accesses(manifest: &Manifest, command: &Command, found: &mut Vec<String>) -> bool {
    let (name, before) = (&command.name, found.len());
    require!(found, command.first_core < manifest.cores(), "command {name} starts on a core that does not exist");
    require!(found, command.items <= MAX_ITEMS, "command {name} has {} items", command.items);
    require!(found, command.operands.len() <= MAX_OPERANDS, "command {name} has too many operands");
    for access in command.operands.iter().take(MAX_OPERANDS) {
        let Some(buffer) = manifest.buffers.get(access.buffer.0 as usize) else {
            found.push(format!("command {name} uses a buffer that does not exist"));
            continue;
        };
        let (wanted, held) = (access.records, buffer.records);
        require!(
            found,
            wanted <= held,
            "command {name} reaches {wanted} records into {}, which has {held}",
            buffer.name
        );
        require!(found, !access.writes || buffer.data.is_none(), "command {name} writes the constant {}", buffer.name);
        let unsent = access.writes && buffer.home == Home::Everywhere && !command.barrier;
        require!(found, !unsent, "command {name} writes {} with no barrier to broadcast it", buffer.name);
    }
    found.len() == before
}

fn product(manifest: &Manifest, trace: &Trace, command: &Command, product: Product, found: &mut Vec<String>) {
    let (name, columns) = (&command.name, product.columns as usize);
    let format =
        Format::by_id(product.format).filter(|format| columns > 0 && columns.is_multiple_of(format.column_step()));
    let tokens = if product.samples { head_tokens(trace.rows, manifest.slots) } else { trace.rows };
    let known = product.activations().is_known() && product.tokens == tokens;
    let Some(format) = format.filter(|_| known && command.per == Per::Step) else {
        return found.push(format!("command {name} is a product of an unknown kind"));
    };
    let (row_records, tiles) = (product.row_records, columns.div_ceil(TILE_COLUMNS) as u32);
    let whole_tiles = columns.is_multiple_of(TILE_COLUMNS) && command.items.is_multiple_of(tiles);
    if !(command.items.div_ceil(8)..=MAX_ITEMS).contains(&row_records) || product.by_tile && !whole_tiles {
        return found.push(format!("the items of {name} do not match the shape of its product"));
    }
    let plane = |rows: u32, writes: bool| (u64::from(PLANE_RECORD_BYTES), rows * row_records, writes);
    let mut wanted = vec![
        (manifest.buffer(manifest.ports.step).record_bytes.into(), 1, false),
        (format.band_bytes(if product.by_tile { TILE_COLUMNS } else { columns }) as u64, command.items, false),
        (product.activations().record_bytes().into(), tiles, false),
        plane(product.tokens, true),
    ];
    match product.addend {
        Addend::None => {}
        Addend::Plane => wanted.push(plane(product.tokens, false)),
        Addend::Vector => wanted.push(plane(1, false)),
    }
    let given =
        command.operands.iter().map(|a| (u64::from(manifest.buffer(a.buffer).record_bytes), a.records, a.writes));
    if !given.eq(wanted) {
        return found.push(format!("the operands of {name} do not have the extents that its product touches"));
    }
    let home = |operand: usize| &manifest.buffer(command.operands[operand].buffer).home;
    let streamed = matches!(home(1), Home::Streams { first_core, .. } if *first_core == command.first_core);
    require!(found, streamed && *home(2) == Home::Everywhere, "the operands of {name} are not where its cores look");
}

fn streams(manifest: &Manifest, trace: &Trace, found: &mut Vec<String>) {
    let cores = manifest.cores();
    let mut taken = vec![0u64; cores as usize];
    for (index, command) in trace.commands.iter().enumerate() {
        if let Work::Product(_) = command.work {
            let weights = manifest.buffer(command.operands[1].buffer);
            let mut in_order = command.items == weights.records;
            for (turn, (_, address, bytes)) in manifest.ranges(weights).enumerate() {
                let core = ((command.first_core + turn as u32) % cores) as usize;
                in_order &= address == manifest.streams[core].offset.saturating_add(taken[core]);
                taken[core] += bytes;
            }
            require!(found, in_order, "{} is not next in the streams when {} runs", weights.name, command.name);
        }
        if index + 1 == trace.body as usize {
            let whole = manifest.streams.iter().zip(&taken).all(|(stream, &bytes)| stream.body_bytes == bytes);
            require!(found, whole, "the body of trace {} does not take the bytes that the cores stream", trace.name);
        }
    }
    let whole = manifest.streams.iter().zip(&taken).all(|(stream, &bytes)| stream.bytes == bytes);
    require!(found, whole, "trace {} does not take the bytes that the cores stream", trace.name);
}
