//! Rows 1 to 6. The streams are shorter than the originals, which does not change their rates.

use vttc_emulator::{CLOCKS_PER_SECOND, RiscV};
use vttc_runtime::chip::Tile;

use super::{Figure, between, by_rows, clocks, figure, microseconds, run, start};
use crate::asm::*;
use crate::rig::{DATA, tile};

/// Banks as the experiments number them: four in the left column and four in the right, with the rows of their ports
/// for NoC 0.
const BANKS: [(Tile, u8); 8] = [
    (Tile { x: 18, y: 14 }, 11),
    (Tile { x: 18, y: 15 }, 2),
    (Tile { x: 18, y: 21 }, 9),
    (Tile { x: 18, y: 18 }, 5),
    (Tile { x: 17, y: 14 }, 11),
    (Tile { x: 17, y: 17 }, 3),
    (Tile { x: 17, y: 23 }, 8),
    (Tile { x: 17, y: 20 }, 6),
];

fn bank(index: usize) -> Tile {
    BANKS[index % 8].0
}

fn port(index: usize, port: usize) -> Tile {
    tile(bank(index).x, bank(index).y / 3 * 3 + (port % 3) as u8)
}

fn by_columns() -> Vec<Tile> {
    let mut tiles = by_rows();
    tiles.sort();
    tiles
}

fn gigabytes_per_second(bytes: usize, clocks: f64) -> f64 {
    bytes as f64 / clocks * CLOCKS_PER_SECOND / 1e9
}

/// Reads from the ports in turn, with an id for each request in flight.
fn stream(own: Tile, ports: &[Tile], bytes: u32, depth: usize, requests: usize) -> (Tile, RiscV, Asm) {
    let (mut asm, turn) = (Asm::default(), if ports.len() == 1 { depth } else { depth.max(ports.len()) });
    asm.prepare(NOC0, Request::read(ports[0], 0, own, DATA, bytes)).repeat(A, (requests / turn) as u32, |asm| {
        for index in 0..turn {
            let id = (index % depth) as u32;
            asm.poll(NOC0 + OUTSTANDING + 4 * id, NE, ZERO);
            asm.resend(NOC0, &[(8, ports[index % ports.len()].bits()), (24, id << 10)]);
        }
    });
    (0..depth as u32).fold(&mut asm, |asm, id| asm.poll(NOC0 + OUTSTANDING + 4 * id, NE, ZERO));
    (own, RiscV::Ncrisc, asm)
}

fn streams(readers: impl IntoIterator<Item = (Tile, Vec<Tile>)>, bytes: u32, depth: usize, requests: usize) -> f64 {
    let programs = Vec::from_iter(readers.into_iter().map(|(own, ports)| stream(own, &ports, bytes, depth, requests)));
    gigabytes_per_second(programs.len() * requests * bytes as usize, clocks(programs))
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
    let beside = BANKS.map(|(port, row)| (tile(if port.x == 18 { 1 } else { 10 }, row), vec![port]));
    vec![
        figure(
            "A request per tile, waiting after each block, GB/s",
            188.0,
            gigabytes_per_second(8 << 20, clocks(blocks)),
        ),
        figure(
            "16 KiB, two in flight",
            344.0,
            streams(unplaced().map(|(index, own)| (own, vec![bank(index)])), 16384, 2, 64),
        ),
        figure("The same, beside the banks", 500.0, streams(beside.clone(), 16384, 2, 64)),
        figure("The same, four in flight", 500.0, streams(beside, 16384, 4, 64)),
    ]
}

fn small_requests() -> Vec<Figure> {
    let share = |bytes| streams(by_rows()[..8].iter().map(|&own| (own, vec![bank(1)])), bytes, 16, 256) / 64.0 * 100.0;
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

fn large_requests() -> Vec<Figure> {
    let halves = [true, false].map(|left| Vec::from_iter(by_rows().into_iter().filter(|own| (own.x < 8) == left)));
    // A bank's readers are spread over its half of the chip.
    let readers = |each: usize, depth| {
        let reader = |index: usize| {
            let half = &halves[index / (4 * each)];
            (half[index % (4 * each) * half.len() / (4 * each)], vec![bank(index / (4 * each) * 4 + index % 4)])
        };
        streams((0..8 * each).map(reader), 16384, depth, 48)
    };
    let everyone = |banks: usize| {
        let ports = |index: usize, first: usize| (0..banks).map(|turn| bank(first + (index + turn) % banks)).collect();
        // The halves have 70 and 50 cores, so equal work for the banks is unequal work for the cores.
        let requests = |own: Tile| {
            if banks == 8 {
                24
            } else if own.x < 8 {
                20
            } else {
                28
            }
        };
        let programs = by_rows().into_iter().enumerate().map(|(index, own)| {
            stream(own, &ports(index, if own.x < 8 { 0 } else { 8 - banks }) as &Vec<Tile>, 16384, 1, requests(own))
        });
        gigabytes_per_second(16384 * by_rows().into_iter().map(requests).sum::<usize>(), clocks(programs))
    };
    vec![
        between("16 KiB reads, 8 in flight per bank, GB/s", [500.0, 506.0], readers(8, 1)),
        between("24 in flight", [500.0, 506.0], readers(8, 3)),
        figure("64 in flight", 467.0, readers(8, 8)),
        figure("128 in flight", 452.0, readers(8, 16)),
        between("Two readers per bank", [505.0, 511.0], readers(2, 4)),
        figure("120 cores, the banks of their own half", 505.0, everyone(4)),
        between("120 cores, all banks", [485.0, 490.0], everyone(8)),
    ]
}

fn fairness() -> Vec<Figure> {
    let groups = |depth| {
        let programs = by_rows().into_iter().take(64).enumerate();
        let stamps = run(programs.map(|(index, own)| stream(own, &[bank(index)], 4144, depth, 256)));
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
    (1..)
        .zip([one_core_per_bank(), small_requests(), striped_reads(), writes(), large_requests(), fairness()])
        .collect()
}
