//! Each rule of the checker refuses a good plan that has been corrupted against it.

use std::sync::LazyLock;

use vttc_plan::lane::{Inst, Packing, Program, REGISTERS, S, SCALARS, SLOTS, Shortcut, Test, Transfer, V};
use vttc_plan::{Access, Buffer, BufferId, Command, Home, Kind, Manifest, Product, Sections, Target, Violations, Work};

static GOOD: LazyLock<(Sections, u64)> = LazyLock::new(|| {
    let (_, compiled) = crate::hybrid();
    let data_bytes = compiled.data_bytes();
    (compiled.sections, data_bytes)
});

fn violations<T>(corrupt: impl FnOnce(&mut Manifest) -> T) -> Vec<String> {
    let (mut sections, data_bytes) = GOOD.clone();
    corrupt(&mut sections.manifest);
    match vttc_plan::violations(&sections, Some(data_bytes)) {
        Ok(()) => Vec::new(),
        Err(Violations::Rules(found)) => found,
        Err(error) => panic!("{error}"),
    }
}

#[track_caller]
fn refused<T>(words: &str, corrupt: impl FnOnce(&mut Manifest) -> T) {
    let found = violations(corrupt);
    assert!(found.iter().any(|violation| violation.contains(words)), "no {words:?} in {found:#?}");
}

fn first(manifest: &mut Manifest, kind: Kind) -> &mut Buffer {
    manifest.buffers.iter_mut().find(|buffer| buffer.kind == kind).unwrap()
}

fn command<'m>(manifest: &'m mut Manifest, name: &str) -> &'m mut Command {
    manifest.traces[1].commands.iter_mut().find(|command| command.name == name).unwrap()
}

/// A product. Its operands are the step, the weights, x and the result.
fn up(manifest: &mut Manifest) -> &mut Command {
    command(manifest, "blk.0.ffn_up")
}

fn product(manifest: &mut Manifest) -> &mut Product {
    let Work::Product(product) = &mut up(manifest).work else { panic!("it is not a product") };
    product
}

fn operand(manifest: &mut Manifest, position: usize) -> &mut Buffer {
    let id = up(manifest).operands[position].buffer;
    &mut manifest.buffers[id.0 as usize]
}

fn offsets(buffer: &mut Buffer) -> &mut Vec<u64> {
    let Home::Streams { offsets, .. } = &mut buffer.home else { panic!("it is not streamed") };
    offsets
}

/// The embedding's gather.
fn gather(manifest: &mut Manifest) -> &mut Command {
    &mut manifest.traces[1].commands[0]
}

fn program(manifest: &mut Manifest) -> &mut Program {
    let Work::Lanes(index) = gather(manifest).work else { panic!("it is not a lane program") };
    &mut manifest.programs[index as usize]
}

fn transfer(operand: usize) -> Transfer {
    Transfer { operand: operand as u8, record: S(0), offset: S(0), bytes: S(0), scratch: S(0) }
}

#[test]
fn the_uncorrupted_plan_passes() {
    assert_eq!(violations(|_| ()), [""; 0]);
}

#[test]
fn limits() {
    refused("not printable", |m| m.buffers[0].name.push('\x1b'));
    refused("too long", |m| up(m).name = "a".repeat(1000));
    refused("commands, and the limit", |m| m.traces[1].commands = vec![up(m).clone(); 1 << 16]);
    refused("ranges", |m| offsets(operand(m, 1)).resize(1 << 21, 0));
    let flood = violations(|m| program(m).code = vec![Inst::Splat { to: V(u16::MAX), value: S(0) }; 100_000]);
    assert!((1..20_000).contains(&flood.len()), "{} violations were kept", flood.len());
}

#[test]
fn shapes() {
    refused("asks for 0 cores", |m| m.streams.clear());
    refused("asks for 121 cores", |m| m.streams.resize(121, m.streams[0]));
    refused("65 slots", |m| m.slots = 65);
    refused("context is 0", |m| m.context = 0);
    refused("no trace to run", |m| m.traces.truncate(1));
    refused("has 65 rows", |m| m.traces[1].rows = 65);
    refused("streams from bank 8", |m| m.streams[1].bank = 8);
    refused("is empty", |m| first(m, Kind::KvCache).records = 0);
    refused("not aligned", |m| first(m, Kind::KvCache).offset += 4);
    refused("not aligned to 64 bytes in the streams", |m| offsets(operand(m, 1))[0] += 4);
    refused("only if it is a constant", |m| first(m, Kind::KvCache).data = Some(0));
    refused("only if it is a constant", |m| first(m, Kind::Weight).data = None);
    refused("outside the file", |m| first(m, Kind::Weight).data = Some(u64::MAX - 8));
    refused("does not match the cores' streams", |m| offsets(operand(m, 1)).clear());
    refused("does not match the cores' streams", |m| offsets(operand(m, 1)).push(0));
    refused("overlaps", |m| offsets(operand(m, 1)).pop());
    refused("may not lie in host memory", |m| first(m, Kind::KvCache).home = Home::Host);
    refused("the history buffer", |m| m.context *= 1000);
    refused("the requests buffer", |m| m.ports.requests = BufferId(u32::MAX));
    refused("the events buffer", |m| m.ports.events = m.ports.requests);
    refused("the step buffer", |m| m.traces[2].rows = 64);
}

#[test]
fn placement() {
    refused("entry point", |m| m.image.compute_entry = m.image.base - 4);
    refused("entry point", |m| m.image.scaler_entry = Some(0));
    refused("entry point", |m| m.image.streamer_entry = Target::L1_BYTES);
    refused("outside its memory", |m| first(m, Kind::KvCache).offset = Target::BANK_BYTES - 64);
    refused("outside its memory", |m| operand(m, 3).offset = u64::MAX - 63);
    refused("events lies outside its memory", |m| m.buffers[m.ports.events.0 as usize].offset = 0);
    refused("overlaps", |m| first(m, Kind::KvCache).offset = first(m, Kind::Weight).offset);
    refused("overlaps", |m| offsets(operand(m, 1))[1] -= 64);
    refused("overlaps scratch memory", |m| operand(m, 3).offset = 64);
    refused("overlaps the weight ring", |m| operand(m, 3).offset = u64::from(m.traces[1].ring) + 64);
    refused("has no weight ring", |m| m.traces[2].ring = m.image.base);
    refused("overlaps the code", |m| operand(m, 3).offset = u64::from(m.image.base) + 64);
}

#[test]
fn commands() {
    refused("does not end at a barrier", |m| m.traces[1].commands.last_mut().unwrap().barrier = false);
    refused("does not end at a barrier", |m| m.traces[1].body = u32::MAX);
    refused("program that does not exist", |m| gather(m).work = Work::Lanes(u32::MAX));
    refused("core that does not exist", |m| gather(m).first_core = 4);
    refused("items", |m| gather(m).items = u32::MAX);
    refused("too many operands", |m| gather(m).operands = vec![gather(m).operands[0]; 17]);
    refused("buffer that does not exist", |m| up(m).operands[2].buffer = BufferId(u32::MAX));
    refused("records into", |m| up(m).operands[3].records += 1);
    refused("writes the constant", |m| up(m).operands[1].writes = true);
    refused("no barrier to broadcast it", |m| m.traces[1].commands.iter_mut().for_each(|c| c.barrier = false));
}

#[test]
fn products_and_streams() {
    refused("unknown kind", |m| product(m).format = u32::MAX);
    refused("unknown kind", |m| product(m).columns += 1);
    refused("unknown kind", |m| product(m).digits = 3);
    refused("unknown kind", |m| product(m).tokens = 8);
    refused("do not match the shape of its product", |m| product(m).row_records = 0);
    refused("extents that its product touches", |m| product(m).digits = 2);
    refused("extents that its product touches", |m| product(m).row_records += 1);
    refused("not where its cores look", |m| up(m).first_core ^= 1);
    refused("is not next in the streams", |m| up(m).operands[1] = command(m, "blk.0.ffn_gate").operands[1]);
    refused("the body of trace", |m| m.streams[0].body_bytes += 64);
    refused("trace decode does not take the bytes", |m| m.streams[0].bytes += 64);
}

#[test]
fn lane_programs() {
    refused("too many constants", |m| program(m).scalars.resize(SCALARS, 0));
    refused("too much scratch memory", |m| program(m).scratch_end = m.image.scratch_end + 1);
    for inst in [
        Inst::Splat { to: V(u16::MAX), value: S(0) },
        Inst::Load { to: S(REGISTERS), address: S(0) },
        Inst::Store { value: S(u16::MAX), address: S(0) },
        Inst::Transpose { to: [V(0); 4], from: [V(u16::MAX); 4] },
        Inst::Branch { test: Test::Equal, a: S(0), b: S(0), target: u32::MAX },
        Inst::Fetch { slot: V(SLOTS - 2), rows: 8, address: S(0) },
        Inst::Flush { slot: V(0), rows: 3, address: S(0), packing: Packing::Words },
        Inst::Flush { slot: V(0), rows: 8, address: S(0), packing: Packing::Bfp8 },
        Inst::Read(Transfer { bytes: S(u16::MAX), ..transfer(0) }),
    ] {
        refused("is out of range", |m| program(m).code.push(inst));
    }
    refused("lacks an operand", |m| program(m).code.push(Inst::Read(transfer(15))));
    refused("a shortcut for an impossible shape", |m| {
        let Shortcut::Attend(op) = m.programs.iter_mut().find_map(|program| program.shortcut.as_mut()).unwrap();
        op.block = 64;
    });
    refused("without saying so", |m| program(m).code.push(Inst::Write(transfer(0))));
    let result = |m: &mut Manifest| gather(m).operands.iter().position(|access| access.writes).unwrap();
    refused("in the wrong core", |m| {
        let peek = Inst::Peek { to: S(0), operand: result(m) as u8, offset: S(0) };
        program(m).code.push(peek);
    });
    refused("before its inputs are ready", |m| {
        let write = Inst::Write(transfer(result(m)));
        program(m).code.insert(0, write);
    });
}

#[test]
fn the_flow_of_values() {
    // Never written, written too late, and overwritten in between.
    refused("does not find", |m| m.traces[1].commands[0] = Command { operands: Vec::new(), ..idle(m) });
    refused("does not find", |m| gather(m).barrier = false);
    refused("does not find", |m| {
        let residual = gather(m).operands.iter().find(|access| access.writes).unwrap().buffer;
        let product = m.traces[1].commands.iter().find(|command| matches!(command.work, Work::Product(_))).unwrap();
        let result = product.operands[3].buffer;
        m.buffers[result.0 as usize].offset = m.buffer(residual).offset;
    });
    refused("while blk.0.ffn_gate uses", |m| {
        let other = command(m, "blk.0.ffn_gate").operands[3].buffer;
        operand(m, 3).offset = m.buffer(other).offset;
    });
    refused("too much going on", |m| {
        let step = Access { buffer: m.ports.step, records: 1, writes: false };
        let idle = Command { operands: vec![step], barrier: false, ..idle(m) };
        m.traces[1].commands.splice(0..0, vec![idle; 100]);
        m.traces[1].body += 100;
    });
}

/// A command with an empty program.
fn idle(manifest: &mut Manifest) -> Command {
    manifest.programs.push(Program::default());
    Command { work: Work::Lanes(manifest.programs.len() as u32 - 1), ..gather(manifest).clone() }
}

#[test]
fn a_shortcut_needs_its_operands_whatever_the_code_uses() {
    refused("lacks an operand", |m| {
        let index = m.programs.iter().position(|program| program.shortcut.is_some()).unwrap();
        m.programs[index].code.clear();
        let commands = m.traces.iter_mut().flat_map(|trace| &mut trace.commands);
        commands.filter(|command| command.work == Work::Lanes(index as u32)).for_each(|it| it.operands.clear());
    });
}
