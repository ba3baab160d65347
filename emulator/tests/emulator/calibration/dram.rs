//! Rows 1 to 6, and 26 to 28. Long streams are shorter than the originals, which does not change their rates.

use vttc_emulator::{CLOCKS_PER_SECOND, RiscV};
use vttc_runtime::chip::Tile;

use super::{Figure, between, by_rows, clocks, figure, microseconds, run, start};
use crate::asm::*;
use crate::rig::{DATA, tile};

/// Banks as the experiments number them: four in the left column and four in the right. Each has its usual port for
/// NoC 0, and the rows in which its three ports lie.
const BANKS: [(Tile, [u8; 3]); 8] = [
    (Tile { x: 18, y: 14 }, [0, 1, 11]),
    (Tile { x: 18, y: 15 }, [2, 10, 3]),
    (Tile { x: 18, y: 21 }, [9, 4, 8]),
    (Tile { x: 18, y: 18 }, [5, 7, 6]),
    (Tile { x: 17, y: 14 }, [0, 1, 11]),
    (Tile { x: 17, y: 17 }, [2, 10, 3]),
    (Tile { x: 17, y: 23 }, [9, 4, 8]),
    (Tile { x: 17, y: 20 }, [5, 7, 6]),
];
/// The two ports of a bank that metalium-rs reads through. It writes through the third.
const READ_PORTS: [usize; 2] = [0, 2];
const WRITE_PORT: usize = 1;
const LARGE: u32 = 16384;
/// What that project's readers spend on an entry of their lists.
const SOFTWARE_CLOCKS: f64 = 360.0;

fn bank(index: usize) -> Tile {
    BANKS[index % 8].0
}

fn port(index: usize, port: usize) -> Tile {
    tile(bank(index).x, bank(index).y / 3 * 3 + (port % 3) as u8)
}

/// The rows that a port's data goes down to reach a core.
fn rows_down(index: usize, port: usize, own: Tile) -> u8 {
    (own.y + 12 - BANKS[index].1[port]) % 12
}

fn nearest_port(index: usize, own: Tile) -> usize {
    READ_PORTS.into_iter().min_by_key(|&port| rows_down(index, port, own)).unwrap()
}

/// A core's own half of the chip, and the bank there whose ports lie in its quarter of the rows.
fn near_bank(own: Tile) -> usize {
    let half = Vec::from_iter(by_rows().into_iter().filter(|other| (other.x < 8) == (own.x < 8)));
    let quarter = half.iter().position(|&other| other == own).unwrap() * 4 / half.len();
    [1, 3, 2, 0][quarter] + if own.x < 8 { 0 } else { 4 }
}

/// A core for each bank, with its port.
fn beside_the_banks() -> [(Tile, Vec<Tile>); 8] {
    BANKS.map(|(port, rows)| (tile(if port.x == 18 { 1 } else { 10 }, rows[usize::from(port.y % 3)]), vec![port]))
}

fn by_columns() -> Vec<Tile> {
    let mut tiles = by_rows();
    tiles.sort();
    tiles
}

fn gigabytes_per_second(bytes: usize, clocks: f64) -> f64 {
    bytes as f64 / clocks * CLOCKS_PER_SECOND / 1e9
}

/// A core's share of an experiment: requests of `bytes` to the ports in turn, so many `in_flight` at a time.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub bytes: u32,
    pub in_flight: usize,
    pub total_bytes: usize,
}

impl Stream {
    fn of(requests: usize, bytes: u32, in_flight: usize) -> Stream {
        Stream { bytes, in_flight, total_bytes: requests * bytes as usize }
    }

    /// Each request in flight has an id of its own. Reads go on NoC 0 from NCRISC, and writes on NoC 1 from BRISC.
    pub(super) fn program(self, own: Tile, ports: &[Tile], writes: bool) -> (Tile, RiscV, Asm) {
        let (noc, riscv, request, peer) = match writes {
            true => (NOC1, RiscV::Brisc, Request::write(own, DATA, ports[0], 0, self.bytes), 20),
            false => (NOC0, RiscV::Ncrisc, Request::read(ports[0], 0, own, DATA, self.bytes), 8),
        };
        let send = |asm: &mut Asm, index: usize| {
            let id = (index % self.in_flight) as u32;
            asm.poll(noc + OUTSTANDING + 4 * id, NE, ZERO);
            asm.resend(noc, &[(peer, ports[index % ports.len()].bits()), (24, id << 10)]);
        };
        let (requests, rest) = (self.total_bytes / self.bytes as usize, self.total_bytes as u32 % self.bytes);
        let turn = (1..).map(|count| count * ports.len()).find(|turn| turn % self.in_flight == 0).unwrap();
        let mut asm = Asm::default();
        asm.prepare(noc, request);
        if requests >= turn {
            asm.repeat(A, (requests / turn) as u32, |asm| (0..turn).for_each(|index| send(asm, index)));
        }
        (0..requests % turn).for_each(|index| send(&mut asm, index));
        if rest > 0 {
            send(asm.set(noc + 32, rest), requests);
        }
        (0..self.in_flight as u32).fold(&mut asm, |asm, id| asm.poll(noc + OUTSTANDING + 4 * id, NE, ZERO));
        (own, riscv, asm)
    }

    /// In GB/s, for these cores with their ports.
    fn read_by(self, readers: impl IntoIterator<Item = (Tile, Vec<Tile>)>) -> f64 {
        let programs = Vec::from_iter(readers.into_iter().map(|(own, ports)| self.program(own, &ports, false)));
        gigabytes_per_second(programs.len() * self.total_bytes, clocks(programs))
    }
}

/// Sends a request of 2 KiB to each port of the batch, waits for them all, and starts again.
fn batches(own: Tile, riscv: RiscV, (noc, writes): (u32, bool), batch: &[Tile], count: u32) -> (Tile, RiscV, Asm) {
    let (mut asm, id) = (Asm::default(), u32::from(riscv == RiscV::Ncrisc));
    let (request, offset) = match writes {
        true => (Request::write(own, DATA, batch[0], 0, 2048), 20),
        false => (Request::read(batch[0], 0, own, DATA, 2048), 8),
    };
    asm.prepare(noc + 0x800 * id, request.id(id)).repeat(A, count, |asm| {
        batch.iter().fold(&mut *asm, |asm, port| asm.resend(noc + 0x800 * id, &[(offset, port.bits())]));
        asm.poll(noc + OUTSTANDING + 4 * id, NE, ZERO);
    });
    (own, riscv, asm)
}

/// Two streams on each core, with the NoC of each and whether it writes.
fn striped(cores: usize, ways: [(u32, bool); 2], place: impl Fn(usize, usize) -> Tile) -> f64 {
    const BATCHES: u32 = 6;
    let programs = (0..2 * cores).map(|stream| {
        let batch = Vec::from_iter((0..32).map(|page| place(stream, (stream + page) % 8)));
        batches(by_columns()[stream / 2], [RiscV::Brisc, RiscV::Ncrisc][stream % 2], ways[stream % 2], &batch, BATCHES)
    });
    gigabytes_per_second(2 * cores * 32 * 2048 * BATCHES as usize, clocks(programs))
}

fn rotating(stream: usize, bank: usize) -> Tile {
    port(bank, stream + bank)
}

fn one_core_per_bank() -> Vec<Figure> {
    let unplaced = || by_rows().into_iter().take(8).enumerate();
    let blocks = unplaced().map(|(index, own)| batches(own, RiscV::Ncrisc, (NOC0, false), &[bank(index); 8], 64));
    vec![
        figure(
            "A request per tile, waiting after each block, GB/s",
            188.0,
            gigabytes_per_second(8 << 20, clocks(blocks)),
        ),
        figure(
            "16 KiB, two in flight",
            344.0,
            Stream::of(64, LARGE, 2).read_by(unplaced().map(|(index, own)| (own, vec![bank(index)]))),
        ),
        figure("The same, beside the banks", 500.0, Stream::of(64, LARGE, 2).read_by(beside_the_banks())),
        figure("The same, four in flight", 500.0, Stream::of(64, LARGE, 4).read_by(beside_the_banks())),
    ]
}

fn small_requests() -> Vec<Figure> {
    let readers = || by_rows().into_iter().take(8).map(|own| (own, vec![bank(1)]));
    let share = |bytes| Stream::of(256, bytes, 16).read_by(readers()) / 64.0 * 100.0;
    [(576, 62.0), (1088, 91.0), (2048, 98.0)]
        .map(|(bytes, card)| figure(format!("{bytes} B requests to one port, % of peak"), card, share(bytes)))
        .into()
}

fn striped_reads() -> Vec<Figure> {
    let reads = [(NOC0, false); 2];
    let by_count =
        [(16, 177.0), (32, 291.0), (48, 386.0), (64, 452.0), (96, 483.0), (117, 491.0)].map(|(cores, card)| {
            figure(format!("Striped reads, {cores} cores, GB/s"), card, striped(cores, reads, rotating))
        });
    let others = [
        between("117 cores, one port per bank", [389.0, 400.0], striped(117, reads, |_, index| bank(index))),
        figure("117 cores, NoC 1", 232.0, striped(117, [(NOC1, false); 2], rotating)),
        figure("12 cores, one bank", 63.0, striped(12, reads, |stream, _| port(0, stream))),
    ];
    by_count.into_iter().chain(others).collect()
}

fn writes() -> Vec<Figure> {
    let (own, mut asm) = (tile(1, 2), Asm::default());
    asm.prepare(NOC1, Request::write(own, DATA, port(0, 1), 0, 1024));
    start(&mut asm).resend(NOC1, &[]).poll(NOC1 + ACKS, EQ, ZERO);
    vec![
        figure("Striped writes, NoC 1, GB/s", 475.0, striped(117, [(NOC1, true); 2], rotating)),
        figure("Through one port", 300.0, striped(117, [(NOC1, true); 2], |_, index| port(index, 1))),
        figure("NoC 0", 179.0, striped(117, [(NOC0, true); 2], rotating)),
        figure("Half reads, half writes", 434.0, striped(117, [(NOC0, false), (NOC1, true)], rotating)),
        figure("One write of 1 KiB, clocks", 352.0, clocks([(own, RiscV::Ncrisc, asm)])),
    ]
}

/// Row 5: the cores nearest to each bank read it, each through the nearer port.
fn near_readers(each: usize, stream: Stream) -> f64 {
    stream.read_by((0..8).flat_map(|index| {
        let mut near = Vec::from_iter(by_rows().into_iter().filter(|&own| near_bank(own) == index));
        near.sort_by_key(|&own| (rows_down(index, nearest_port(index, own), own), own.x));
        near.into_iter().take(each).map(move |own| (own, vec![port(index, nearest_port(index, own))]))
    }))
}

/// Some banks in turn, from a core's own place among them, and then the same through their other ports.
pub(super) fn bank_by_bank(core: usize, banks: std::ops::Range<usize>) -> Vec<Tile> {
    let count = banks.len();
    let visit = |turn: usize| port(banks.start + (core + turn) % count, READ_PORTS[(core / count + turn / count) % 2]);
    (0..2 * count).map(visit).collect()
}

/// Row 5 again, with every core on the banks of its own half of the chip.
fn own_halves(stream: Stream) -> f64 {
    // The halves have 70 and 50 cores, so equal work for the banks is unequal work for the cores.
    let share = |own: Tile| Stream { total_bytes: stream.total_bytes * if own.x < 8 { 5 } else { 7 } / 6, ..stream };
    let programs = by_rows()
        .into_iter()
        .enumerate()
        .map(|(core, own)| share(own).program(own, &bank_by_bank(core, if own.x < 8 { 0..4 } else { 4..8 }), false));
    gigabytes_per_second(by_rows().into_iter().map(|own| share(own).total_bytes).sum(), clocks(programs))
}

fn all_banks(cores: usize, stream: Stream) -> f64 {
    stream.read_by(by_rows().into_iter().take(cores).enumerate().map(|(core, own)| (own, bank_by_bank(core, 0..8))))
}

fn large_requests() -> Vec<Figure> {
    let near = |each, in_flight| near_readers(each, Stream::of(96, LARGE, in_flight));
    vec![
        between("16 KiB reads, 8 in flight per bank, GB/s", [500.0, 506.0], near(8, 1)),
        between("24 in flight", [500.0, 506.0], near(8, 3)),
        figure("64 in flight", 467.0, near(8, 8)),
        figure("128 in flight", 452.0, near(8, 16)),
        between("Two readers per bank", [505.0, 511.0], near(2, 4)),
        figure("120 cores, the banks of their own half", 505.0, own_halves(Stream::of(96, LARGE, 1))),
        between("120 cores, all banks", [485.0, 490.0], all_banks(120, Stream::of(48, LARGE, 1))),
    ]
}

/// Rows 26 and 27: each of the first cores in row order reads from the bank of its index modulo 8. The source's times
/// include its software before the first request and after the last.
fn contiguous(cores: usize, stream: Stream) -> f64 {
    let readers = by_rows().into_iter().take(cores).enumerate();
    let programs = readers.map(|(core, own)| stream.program(own, &READ_PORTS.map(|which| port(core, which)), false));
    gigabytes_per_second(cores * stream.total_bytes, clocks(programs) + 2.0 * SOFTWARE_CLOCKS)
}

/// `shares` has the kilobytes that each core reads, with the card's GB/s for 1, 2 and 3 requests in flight.
fn weight_streams(cores: usize, shares: [(usize, [f64; 3]); 2]) -> Vec<Figure> {
    let figures = shares.into_iter().flat_map(|(kilobytes, rates)| {
        (1..).zip(rates).map(move |(in_flight, card)| {
            let stream = Stream { bytes: LARGE, in_flight, total_bytes: 1000 * kilobytes };
            figure(
                format!("{cores} cores, {kilobytes} KB each, {in_flight} in flight, GB/s"),
                card,
                contiguous(cores, stream),
            )
        })
    });
    figures.collect()
}

/// Row 28: every core writes to all banks in turn, and reads as much if it `also_reads`.
fn long_writes(cores: usize, stream: Stream, also_reads: bool) -> f64 {
    let programs = Vec::from_iter(by_rows().into_iter().take(cores).enumerate().flat_map(|(core, own)| {
        let writer = stream.program(own, &Vec::from_iter((core..core + 8).map(|index| port(index, WRITE_PORT))), true);
        [writer].into_iter().chain(also_reads.then(|| stream.program(own, &bank_by_bank(core, 0..8), false)))
    }));
    gigabytes_per_second(programs.len() * stream.total_bytes, clocks(programs))
}

fn long_streams() -> Vec<Figure> {
    let stream = Stream::of(48, LARGE, 8);
    vec![
        between("Long reads by 120 cores, GB/s", [487.0, 489.0], all_banks(120, Stream::of(240, LARGE, 1))),
        figure("8 cores, each beside its bank", 508.0, Stream::of(128, LARGE, 4).read_by(beside_the_banks())),
        figure("Writes by 120 cores", 389.0, long_writes(120, stream, false)),
        figure("Reads and writes together", 403.0, long_writes(120, stream, true)),
    ]
}

fn fairness() -> Vec<Figure> {
    let groups = |depth| {
        let programs = by_rows().into_iter().take(64).enumerate();
        let stamps = run(programs.map(|(index, own)| {
            Stream::of(256, 4144, depth).program(own, &READ_PORTS.map(|which| port(index, which)), false)
        }));
        Vec::from_iter(
            stamps.chunks(16).map(|group| microseconds(group.iter().map(|stamp| stamp[1]).fold(0.0, f64::max))),
        )
    };
    let deep = groups(8).into_iter().zip([150.0, 154.0, 126.0, 113.0]).zip(1..);
    let deep =
        deep.map(|((time, card), group)| figure(format!("8 in flight, group {group} of 16 cores, us"), card, time));
    deep.chain([between("2 in flight, the last core", [145.0, 151.0], groups(2).into_iter().fold(0.0, f64::max))])
        .collect()
}

pub(super) fn rows() -> Vec<(u32, Vec<Figure>)> {
    let first = [one_core_per_bank(), small_requests(), striped_reads(), writes(), large_requests(), fairness()];
    let later = [
        weight_streams(120, [(577, [469.5, 470.1, 453.8]), (218, [460.2, 462.6, 454.5])]),
        weight_streams(64, [(541, [495.9, 483.2, 476.0]), (135, [472.4, 461.4, 455.5])]),
        long_streams(),
    ];
    (1..).zip(first).chain((26..).zip(later)).collect()
}
