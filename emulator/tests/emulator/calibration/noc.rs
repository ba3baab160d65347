//! Rows 7 to 11, and 29.

use vttc_emulator::RiscV::{Brisc, Ncrisc};
use vttc_runtime::chip::Tile;

use super::dram::{Stream, bank_by_bank};
use super::{Figure, between, by_rows, clocks, figure, microseconds, run, start};
use crate::asm::*;
use crate::rig::{DATA, FLAGS, tile};

const SENDER: Tile = Tile { x: 1, y: 4 };
const NEIGHBOUR: Tile = Tile { x: 2, y: 4 };

/// From the send until the neighbour sees the last word, averaged over the 13 clocks of its polling loop.
fn one_way(noc: u32, request: Request, bytes: u32) -> f64 {
    (50..63).map(|pause| one_way_after(pause, noc, request, bytes)).sum::<f64>() / 13.0
}

fn one_way_after(pause: u32, noc: u32, request: Request, bytes: u32) -> f64 {
    let (mut sender, mut receiver) = (Asm::default(), Asm::default());
    sender.set(DATA + bytes - 4, 1).prepare(noc, request);
    // What is timed then lies in one line of the instruction cache.
    while sender.here() % 16 != 0 {
        sender.addi(ZERO, ZERO, 0);
    }
    sender.repeat(A, pause, |_| {});
    start(&mut sender).resend(noc, &[]);
    receiver.poll(DATA + bytes - 4, EQ, ZERO);
    let stamps = run([(SENDER, Brisc, sender), (NEIGHBOUR, Brisc, receiver)]);
    stamps[1][1] - stamps[0][0]
}

fn write(noc: u32, bytes: u32) -> f64 {
    one_way(noc, Request::write(SENDER, DATA, NEIGHBOUR, DATA, bytes), bytes)
}

fn latencies() -> Vec<Figure> {
    let round_trip = |to| {
        let mut asm = Asm::default();
        asm.prepare(NOC0, Request::increment(SENDER, FLAGS, to, FLAGS)).li(B, 0);
        start(&mut asm).repeat(A, 32, |asm| {
            asm.resend(NOC0, &[]).poll(NOC0 + ATOMIC_REPLIES, EQ, B).addi(B, B, 1);
        });
        clocks([(SENDER, Brisc, asm)]) / 32.0
    };
    let cases =
        [(0, 64, 43.0), (0, 1024, 60.0), (0, 16384, 307.0), (1, 64, 180.0), (1, 1024, 194.0), (1, 16384, 443.0)];
    let writes = cases.map(|(noc, bytes, card)| {
        figure(format!("{bytes} B to a neighbour on NoC {noc}, clocks"), card, write([NOC0, NOC1][noc], bytes))
    });
    let atomics = [
        figure("An atomic's round trip in a row", 240.0, round_trip(tile(6, 4))),
        figure("In a column", 200.0, round_trip(tile(1, 9))),
    ];
    writes.into_iter().chain(atomics).collect()
}

/// In bytes per clock, for requests of 16 KiB.
fn rate(noc: u32, request: Request, counter: u32, replies: u32) -> f64 {
    let mut asm = Asm::default();
    asm.prepare(noc, request).repeat(A, 200, |asm| {
        asm.resend(noc, &[]);
    });
    asm.li(A, 200 * replies).poll(noc + counter, NE, A);
    200.0 * 16384.0 / clocks([(SENDER, Brisc, asm)])
}

fn streams() -> Vec<Figure> {
    let (card, peer) = ([62.0, 65.0], tile(11, 9));
    vec![
        between(
            "Writes to a peer, B/clock",
            card,
            rate(NOC0, Request::write(SENDER, DATA, peer, DATA, 16384), ACKS, 1),
        ),
        between("Reads, on NoC 1", card, rate(NOC1, Request::read(peer, DATA, SENDER, DATA, 16384), READ_REPLIES, 1)),
    ]
}

fn multicasts() -> Vec<Figure> {
    let along_row = [(1, 2, 44.5), (4, 5, 40.0), (8, 11, 32.0), (11, 14, 29.0)].map(|(receivers, last, card)| {
        let request = Request::multicast(SENDER, DATA, [NEIGHBOUR, tile(last, 4)], DATA, 16384);
        figure(format!("Multicast to {receivers}, B/clock"), card, rate(NOC0, request, ACKS, receivers))
    });
    let added = |noc| one_way(noc, Request::multicast(SENDER, DATA, [NEIGHBOUR; 2], DATA, 64), 64) - write(noc, 64);
    let reserving =
        [figure("Reserving one hop, clocks", 18.0, added(NOC0)), figure("The long way round", 227.0, added(NOC1))];
    along_row.into_iter().chain([figure("To 8, four packets linked", 49.0, linked_rate())]).chain(reserving).collect()
}

fn linked_rate() -> f64 {
    let mut asm = Asm::default();
    asm.prepare(NOC0, Request::multicast(SENDER, DATA, [NEIGHBOUR, tile(11, 4)], DATA, 16384)).repeat(A, 50, |asm| {
        [0x81F2, 0x81F2, 0x81F2, 0x81B2].into_iter().fold(asm, |asm, control| asm.resend(NOC0, &[(28, control)]));
    });
    asm.li(A, 200 * 8).poll(NOC0 + ACKS, NE, A);
    200.0 * 16384.0 / clocks([(SENDER, Brisc, asm)])
}

/// The source's readers spend up to 360 clocks on each request.
fn software(asm: &mut Asm) -> &mut Asm {
    asm.repeat(C, 170, |_| {})
}

fn gather_by_multicast(corner: Tile, readers: u32) -> f64 {
    microseconds(clocks((0..).zip(&by_rows()[..64]).map(|(index, &own)| {
        let mut asm = Asm::default();
        for piece in [2 * index, 2 * index + 1] {
            let request = Request::multicast(own, DATA, [tile(1, 2), corner], DATA + 64 * piece, 64);
            software(&mut asm).send(NOC0, request.with(28, 0x2_81B2));
        }
        asm.li(A, 2 * readers).poll(NOC0 + ACKS, NE, A);
        (own, Brisc, asm)
    })))
}

/// 64 producers write to every holder and meet at a barrier; then 104 readers each pull 8 KiB from one holder.
fn gather_through(holders: &[Tile]) -> f64 {
    let (tiles, mut leader) = (by_rows(), Asm::default());
    leader
        .li(A, 64)
        .poll(FLAGS, NE, A)
        .send(NOC1, Request::multicast(tiles[119], FLAGS, [tiles[119], tiles[0]], FLAGS + 16, 4));
    let workers = (0..).zip(&tiles[..104]).map(|(index, &own)| {
        let mut asm = Asm::default();
        if index < 64 {
            for (holder, piece) in holders.iter().flat_map(|&holder| [(holder, 2 * index), (holder, 2 * index + 1)]) {
                software(&mut asm).send(NOC1, Request::write(own, DATA, holder, DATA + 64 * piece, 64));
            }
            asm.li(A, 2 * holders.len() as u32).poll(NOC1 + ACKS, NE, A);
            software(&mut asm).send(NOC1, Request::increment(own, FLAGS + 32, tiles[119], FLAGS));
        }
        let pull = Request::read(holders[index as usize % holders.len()], DATA, own, DATA + 0x4000, 8192);
        software(asm.poll(FLAGS + 16, EQ, ZERO)).complete(NOC0, pull, READ_REPLIES, 1);
        (own, Brisc, asm)
    });
    microseconds(clocks(workers.chain([(tiles[119], Ncrisc, leader)])))
}

fn gathers() -> Vec<Figure> {
    let multicast = [(tile(4, 9), 32, 130.0), (tile(10, 9), 64, 200.0), (tile(14, 10), 108, 240.0)].map(
        |(corner, readers, card)| {
            figure(format!("All-gather by multicast to {readers}, us"), card, gather_by_multicast(corner, readers))
        },
    );
    let pulled = [
        between("Through two holders", [7.5, 11.0], gather_through(&[tile(3, 4), tile(11, 8)])),
        between("Through DRAM", [9.0, 17.0], gather_through(&[tile(17, 14)])),
    ];
    multicast.into_iter().chain(pulled).collect()
}

fn atomics() -> Vec<Figure> {
    let interval = |senders: usize| {
        let (tiles, total) = (by_rows(), 256 * senders as u32);
        let programs = tiles[1..=senders].iter().map(|&own| {
            let mut asm = Asm::default();
            // Padded to the 36 clocks of the source's loop.
            asm.prepare(NOC0, Request::increment(own, FLAGS, tiles[0], FLAGS)).repeat(A, 256, |asm| {
                (0..20).fold(asm.resend(NOC0, &[]), |asm, _| asm.addi(C, C, 1));
            });
            (own, Brisc, asm)
        });
        let mut target = Asm::default();
        target.li(A, total).poll(FLAGS, NE, A);
        clocks(programs.chain([(tiles[0], Brisc, target)])) / f64::from(total)
    };
    [(1, [36.0; 2]), (2, [18.0; 2]), (4, [12.7; 2]), (8, [12.1, 12.6])]
        .map(|(senders, card)| between(format!("Increments from {senders}, clocks each"), card, interval(senders)))
        .into()
}

/// 64 producers write two pieces to each of two holders, while the other cores may stream weights. As in the source,
/// a producer first fetches the lists of its two data movers from DRAM.
fn unicasts(streams: bool) -> f64 {
    let tiles = by_rows();
    let producers = tiles[..64].iter().enumerate().map(|(core, &own)| {
        let mut asm = Asm::default();
        // The streams are under way by then.
        start(asm.repeat(C, 5000, |_| {}));
        for &port in &bank_by_bank(core, 0..8)[..2] {
            software(&mut asm).complete(NOC0, Request::read(port, 0, own, DATA + 0x1000, 2048), READ_REPLIES, 1);
        }
        for holder in [0, 0, 32, 32] {
            software(&mut asm).complete(NOC1, Request::write(own, DATA, tiles[holder], DATA + 64, 64), ACKS, 1);
        }
        (own, Brisc, asm)
    });
    let stream = Stream { bytes: 4160, in_flight: 8, total_bytes: 4160 * 96 };
    let idle =
        (64..if streams { 120 } else { 64 }).map(|core| stream.program(tiles[core], &bank_by_bank(core, 0..8), false));
    microseconds(run(producers.chain(idle))[..64].iter().map(|[start, end]| end - start).fold(0.0, f64::max))
}

pub(super) fn rows() -> Vec<(u32, Vec<Figure>)> {
    let under_load = vec![
        figure("The unicasts of a gather, us", 4.0, unicasts(false)),
        between("Under a stream of weights", [11.0, 16.0], unicasts(true)),
    ];
    (7..).zip([latencies(), streams(), multicasts(), gathers(), atomics()]).chain([(29, under_load)]).collect()
}
