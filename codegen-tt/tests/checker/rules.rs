//! Each rule of the checker refuses a good plan that has been corrupted against it.

use std::sync::LazyLock;

use vttc_codegen_tt::Compiled;
use vttc_plan::lane::{CELLS, DigitShape, Inst, Packing, Program, REGISTERS, S, SCALARS, Shortcut, Test, Transfer, V};
use vttc_plan::mailbox::port;
use vttc_plan::patches::Patches;
use vttc_plan::{
    Access, Buffer, BufferId, Command, Extent, Home, Kind, Manifest, Mode, Product, RowSetId, Sections, Stream, Target,
    Violations, WideProduct, Work,
};

/// A sound plan's sections, and the bytes of its data.
pub struct Good(Sections, u64);

static GOOD: LazyLock<Good> = LazyLock::new(|| Good::of(crate::hybrid().1));

impl Good {
    pub fn of(compiled: Compiled) -> Good {
        let data_bytes = compiled.data_bytes();
        Good(compiled.sections, data_bytes)
    }

    pub fn violations<T>(&self, corrupt: impl FnOnce(&mut Manifest) -> T) -> Vec<String> {
        let mut sections = self.0.clone();
        corrupt(&mut sections.manifest);
        match vttc_plan::violations(&sections, Some(self.1)) {
            Ok(()) => Vec::new(),
            Err(Violations::Rules(found)) => found,
            Err(error) => panic!("{error}"),
        }
    }

    #[track_caller]
    pub fn refused<T>(&self, words: &str, corrupt: impl FnOnce(&mut Manifest) -> T) {
        let found = self.violations(corrupt);
        assert!(found.iter().any(|violation| violation.contains(words)), "no {words:?} in {found:#?}");
    }
}

#[track_caller]
pub fn refused<T>(words: &str, corrupt: impl FnOnce(&mut Manifest) -> T) {
    GOOD.refused(words, corrupt);
}

fn first(manifest: &mut Manifest, kind: Kind) -> &mut Buffer {
    manifest.buffers.iter_mut().find(|buffer| buffer.kind == kind).unwrap()
}

/// Of the decode trace.
fn body(manifest: &mut Manifest) -> &mut Vec<Command> {
    &mut manifest.traces[1].phases[0].commands
}

fn streams(manifest: &mut Manifest) -> &mut Vec<Stream> {
    &mut manifest.streams
}

pub fn command<'m>(manifest: &'m mut Manifest, name: &str) -> &'m mut Command {
    manifest.traces[1]
        .phases
        .iter_mut()
        .flat_map(|phase| &mut phase.commands)
        .find(|command| command.name == name)
        .unwrap()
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
    &mut body(manifest)[0]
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
    assert_eq!(GOOD.violations(|_| ()), [""; 0]);
}

#[test]
fn limits() {
    refused("not printable", |m| m.buffers[0].name.push('\x1b'));
    refused("too long", |m| up(m).name = "a".repeat(1000));
    refused("commands, and the limit", |m| *body(m) = vec![up(m).clone(); 1 << 16]);
    refused("phases", |m| m.traces[0].phases = vec![m.traces[0].phases[0].clone(); 64]);
    refused("segments", |m| streams(m)[0].segments = vec![streams(m)[0].segments[0]; 1 << 20]);
    refused("ranges", |m| offsets(operand(m, 1)).resize(1 << 21, 0));
    let flood = GOOD.violations(|m| program(m).code = vec![Inst::Splat { to: V(u16::MAX), value: S(0) }; 100_000]);
    assert!((1..20_000).contains(&flood.len()), "{} violations were kept", flood.len());
}

#[test]
fn shapes() {
    refused("asks for 0 cores", |m| streams(m).clear());
    refused("asks for 121 cores", |m| streams(m).resize(121, Stream::default()));
    refused("65 slots", |m| m.slots = 65);
    refused("context is 0", |m| m.context = 0);
    refused("no trace to run", |m| m.traces.truncate(1));
    refused("has 1057 rows", |m| m.traces[1].rows = 1057);
    refused("streams from bank 8", |m| streams(m)[1].bank = 8);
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
    refused("the requests buffer", |m| m.ports.insert(port::REQUESTS.into(), BufferId(u32::MAX)));
    refused("the events buffer", |m| m.ports.insert(port::EVENTS.into(), m.ports[port::REQUESTS]));
    refused("the step buffer", |m| m.traces[4].rows -= 48);
    refused("the pages buffer", |m| m.ports.remove(port::PAGES));
    refused("no use for its port masks", |m| m.ports.insert("masks".into(), BufferId(0)));
    refused("has no phase", |m| m.traces[1].phases.clear());
    refused("has 1 versions of its state", |m| m.state_versions = 1);
    refused("records for each version", |m| m.state_versions = 7);
    refused("its pool has 0 pages", |m| m.pool_pages = Some(0));
    refused("records for each page", |m| first(m, Kind::KvCache).records -= 1);
    refused("the set of rows", |m| m.row_sets[0].count.buffer = m.ports[port::REQUESTS]);
    refused("the set of rows", |m| m.row_sets[0].count.offset = 1 << 20);
    refused("the set of rows", |m| m.row_sets[1].members.as_mut().unwrap().stride = 1 << 20);
}

#[test]
fn placement() {
    refused("entry point", |m| m.image.compute_entry = m.image.base - 4);
    refused("entry point", |m| m.image.scaler_entry = Some(0));
    refused("entry point", |m| m.image.streamer_entry = Target::L1_BYTES);
    refused("outside its memory", |m| first(m, Kind::KvCache).offset = Target::BANK_BYTES - 64);
    refused("outside its memory", |m| operand(m, 3).offset = u64::MAX - 63);
    refused("events lies outside its memory", |m| m.buffers[m.ports[port::EVENTS].0 as usize].offset = 0);
    refused("overlaps", |m| first(m, Kind::KvCache).offset = first(m, Kind::Weight).offset);
    refused("overlaps", |m| offsets(operand(m, 1))[1] -= 64);
    refused("overlaps the loader's words", |m| operand(m, 3).offset = 64);
    refused("overlaps scratch memory", |m| operand(m, 3).offset = vttc_plan::abi::SCRATCH.into());
    refused("misstates its scratch memory", |m| gather(m).scratch_end = 0);
    refused("overlaps the weight ring", |m| operand(m, 3).offset = u64::from(m.traces[1].ring) + 64);
    refused("has no weight ring", |m| m.traces[2].ring = m.image.base);
    refused("overlaps the code", |m| operand(m, 3).offset = u64::from(m.image.base) + 64);
    refused("the stored code", |m| m.image.overlays.as_mut().unwrap().offset -= 64);
    refused("a bank that the target lacks", |m| m.image.overlays.as_mut().unwrap().bank = 8);
    refused("longer than the code section", |m| m.image.overlays.as_mut().unwrap().resident_bytes = 1 << 30);
    refused("the code lies outside its memory", |m| m.image.overlays.as_mut().unwrap().window_bytes = 1 << 20);
}

#[test]
fn commands() {
    refused("does not end at a barrier", |m| body(m).last_mut().unwrap().barrier = false);
    refused("does not end at a barrier", |m| m.traces[1].phases[1].commands.clear());
    refused("rows that may not be there", |m| m.traces[1].phases[1].needs = Some(RowSetId(2)));
    refused("set of rows that does not exist", |m| gather(m).per_row = Some(RowSetId(2)));
    refused("a word that it does not read", |m| gather(m).operands[0] = gather(m).operands[2]);
    refused("program that does not exist", |m| gather(m).work = Work::Lanes(u32::MAX));
    refused("core that does not exist", |m| gather(m).first_core = 4);
    refused("items", |m| gather(m).items = u32::MAX);
    refused("too many operands", |m| gather(m).operands = vec![gather(m).operands[0]; 17]);
    refused("buffer that does not exist", |m| up(m).operands[2].buffer = BufferId(u32::MAX));
    refused("records into", |m| up(m).operands[3].extent.rows += 1);
    refused("past the rows of", |m| up(m).operands[3].extent.first += 1);
    refused("writes the constant", |m| up(m).operands[1].mode = Mode::Write);
    refused("no barrier to broadcast it", |m| body(m).iter_mut().for_each(|c| c.barrier = false));
}

#[test]
fn products_and_streams() {
    refused("unknown kind", |m| product(m).format = u32::MAX);
    refused("unknown kind", |m| product(m).columns += 1);
    refused("unknown kind", |m| product(m).digits = 3);
    refused("unknown kind", |m| product(m).tokens = 7);
    refused("unknown kind", |m| m.traces[1].rows = 2);
    refused("extents that its product touches", |m| up(m).operands[3].extent.count -= 1);
    refused("do not match the shape of its product", |m| product(m).row_records = 0);
    refused("extents that its product touches", |m| product(m).digits = 2);
    refused("extents that its product touches", |m| {
        // It makes no difference to a single row.
        let wide = m.traces[2].phases[0].commands.iter_mut().find(|command| command.name == "blk.0.ffn_up").unwrap();
        let Work::Product(product) = &mut wide.work else { panic!("it is not a product") };
        product.row_records += 1;
    });
    refused("not where its cores look", |m| up(m).first_core ^= 1);
    refused("is not next in the streams", |m| up(m).operands[1] = command(m, "blk.0.ffn_gate").operands[1]);
    refused("phase body of trace decode does not take the bytes", |m| streams(m)[0].segments[0].bytes += 64);
    refused("phase head of trace decode does not take the bytes", |m| streams(m)[0].segments[1].bytes += 64);
    refused("is not next in the streams", |m| streams(m)[0].segments[1].offset += 64);
    refused("equally many segments", |m| streams(m)[3].segments.pop());
    refused("segments that do not exist", |m| m.traces[1].phases[1].segments.end += 1);
    refused("a segment that no phase takes", |m| streams(m).iter_mut().for_each(|it| it.segments.push(it.segments[0])));
}

#[test]
fn wide_products() {
    fn named<'m>(manifest: &'m mut Manifest, name: &str) -> &'m mut Command {
        manifest.traces[4].phases[0].commands.iter_mut().find(|command| command.name == name).unwrap()
    }
    fn work<'m>(manifest: &'m mut Manifest, name: &str) -> &'m mut WideProduct {
        let Work::WideProduct(product) = &mut named(manifest, name).work else { panic!("it is not a wide product") };
        product
    }
    const PLANE: &str = "blk.0.ffn_up";
    refused("unknown kind", |m| work(m, PLANE).product.tokens = 32);
    refused("unknown kind", |m| work(m, PLANE).product.legs = 3);
    refused("do not match the shape of its product", |m| work(m, PLANE).first_band += 1);
    refused("extents that its product touches", |m| work(m, PLANE).bands -= 1);
    refused("extents that its product touches", |m| work(m, PLANE).skipped_bands += 1);
    refused("extents that its product touches", |m| named(m, PLANE).operands.pop());

    // Four cores have no room for the totals of a swath.
    let in_swaths = Good::of(crate::hybrid_with(1, 33).1);
    const TOTALS: &str = "blk.0.ffn_up.0";
    let changes: [fn(&mut Patches); 5] = [
        |patches| patches.first_record += 33,
        |patches| patches.team.bands *= 8,
        |patches| patches.team.workers *= 8,
        |patches| patches.team.workers = 0,
        |patches| patches.run = 0,
    ];
    for change in changes {
        in_swaths.refused("extents that its product touches", |m| change(work(m, TOTALS).patches.as_mut().unwrap()));
    }
    in_swaths.refused("extents that its product touches", |m| work(m, TOTALS).patches = None);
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
        Inst::Fetch { cell: V(CELLS - 2), rows: 8, address: S(0) },
        Inst::Flush { cell: V(0), rows: 3, address: S(0), packing: Packing::Words },
        Inst::Flush { cell: V(0), rows: 8, address: S(0), packing: Packing::Bfp8 },
        Inst::Read(Transfer { bytes: S(u16::MAX), ..transfer(0) }),
    ] {
        refused("is out of range", |m| program(m).code.push(inst));
    }
    let multiply = |cell, [rows, depth, digits]: [u8; 3], right| Inst::DigitProduct {
        cell: V(cell),
        shape: DigitShape { rows, depth, columns: 1, digits: [1, digits], transposes: false },
        left: S(0),
        right: S(right),
    };
    let last = (CELLS - 8) / 8 * 8;
    assert_eq!(GOOD.violations(|m| program(m).code.push(multiply(last, [1, 16, 2], 0))), [""; 0]);
    let misplaced = [(4, [1, 1, 1]), (last, [2, 1, 1]), (u16::MAX - 7, [1, 1, 1])];
    let misshapen = [[0, 1, 1], [1, 0, 1], [1, 17, 1], [1, 1, 0], [1, 1, 3]].map(|sizes| (0, sizes));
    for (cell, sizes) in misplaced.into_iter().chain(misshapen) {
        refused("is out of range", |m| program(m).code.push(multiply(cell, sizes, 0)));
    }
    refused("is out of range", |m| program(m).code.push(multiply(0, [1, 1, 1], u16::MAX)));
    refused("lacks an operand", |m| program(m).code.push(Inst::Read(transfer(15))));
    refused("a shortcut for an impossible shape", |m| {
        let op = m.programs.iter_mut().find_map(|program| match &mut program.shortcut {
            Some(Shortcut::IntegerAttend(op)) => Some(op),
            _ => None,
        });
        let op = op.unwrap();
        op.head_dim = 7;
    });
    refused("writes step without saying so", |m| program(m).code.push(Inst::Write(transfer(0))));
    refused("reads residual without saying so", |m| program(m).code.push(Inst::Read(transfer(1))));
    let result = |m: &mut Manifest| gather(m).operands.iter().position(|access| access.writes()).unwrap();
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
    refused("does not find", |m| body(m)[0] = Command { operands: Vec::new(), ..idle(m) });
    refused("does not find", |m| gather(m).barrier = false);
    refused("does not find", |m| {
        let residual = gather(m).operands.iter().find(|access| access.writes()).unwrap().buffer;
        let product = body(m).iter().find(|command| matches!(command.work, Work::Product(_))).unwrap();
        let result = product.operands[3].buffer;
        m.buffers[result.0 as usize].offset = m.buffer(residual).offset;
    });
    refused("while blk.0.ffn_gate uses", |m| {
        let other = command(m, "blk.0.ffn_gate").operands[3].buffer;
        operand(m, 3).offset = m.buffer(other).offset;
    });
    refused("too much going on", |m| {
        let step = Access { buffer: m.ports[port::STEP], mode: Mode::Read, extent: Extent::leading(1) };
        let idle = Command { operands: vec![step], barrier: false, ..idle(m) };
        body(m).splice(0..0, vec![idle; 100]);
    });
    // The head reads what a body that is skipped has not written.
    refused("output_norm does not find residual", |m| m.traces[1].phases[0].needs = Some(RowSetId::ALL));
}

/// Has the gather write these records of the residual's two, and a second command of its stage those.
fn write_in_parts(manifest: &mut Manifest, parts: [(u32, u32); 2]) {
    let residual = gather(manifest).operands[1].buffer;
    manifest.buffers[residual.0 as usize].records = 2;
    let commands = parts.map(|(first, count)| {
        let mut command = idle(manifest);
        command.operands[1].extent = Extent { rows: 1, stride: 2, first, count };
        command
    });
    body(manifest).splice(0..1, commands);
    body(manifest)[0].barrier = false;
    let reads = body(manifest)[2].operands.iter_mut().filter(|access| access.buffer == residual);
    reads.for_each(|access| access.extent = Extent::leading(2));
}

#[test]
fn accesses_count_only_for_their_own_records() {
    assert_eq!(GOOD.violations(|m| write_in_parts(m, [(0, 1), (1, 1)])), [""; 0]);
    refused("writes residual while", |m| write_in_parts(m, [(0, 2), (1, 1)]));
    refused("does not find residual", |m| write_in_parts(m, [(0, 1), (1, 0)]));
}

/// A command with an empty program.
fn idle(manifest: &mut Manifest) -> Command {
    manifest.programs.push(Program::default());
    Command { work: Work::Lanes(manifest.programs.len() as u32 - 1), per_row: None, ..gather(manifest).clone() }
}

#[test]
fn a_shortcut_needs_its_operands_whatever_the_code_uses() {
    refused("lacks an operand", |m| {
        let index = m.programs.iter().position(|program| program.shortcut.is_some()).unwrap();
        m.programs[index].code.clear();
        let commands = m.traces.iter_mut().flat_map(|trace| &mut trace.phases).flat_map(|phase| &mut phase.commands);
        commands.filter(|command| command.work == Work::Lanes(index as u32)).for_each(|it| it.operands.truncate(1));
    });
}
