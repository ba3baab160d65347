//! Rows 30 to 35. A link leads back to its own chip, so that both of its ends have one clock.

use vttc_emulator::Emulator;
use vttc_emulator::RiscV::Brisc;
use vttc_isa::ethernet::{BUSY, COMMAND, COPY, DESTINATION, FREE, ROW, SIZE, SOURCE, STATUS};
use vttc_runtime::chip::{Chip, Tile};

use super::{Figure, between, figure, microseconds, run_on, start, timing_only};
use crate::asm::*;
use crate::rig::{DATA, FLAGS, Rig};

const SENDER: Tile = Tile { x: 13, y: 11 };
const RECEIVER: Tile = Tile { x: 14, y: 11 };
/// The link's two ends.
const NEAR: Tile = Tile { x: 24, y: ROW };
const FAR: Tile = Tile { x: 26, y: ROW };
const BOX: u32 = FREE.start;
const PACKET: u32 = 16384;

fn rig() -> Rig {
    Rig::new(Box::new(Emulator::standing_for_all(timing_only())))
}

fn set(asm: &mut Asm, register: u32, value: u32) -> &mut Asm {
    asm.complete(NOC0, Request::set(SENDER, NEAR, register, value), ACKS, 1)
}

fn describe_copy(asm: &mut Asm, bytes: u32) -> &mut Asm {
    [(SOURCE, BOX), (SIZE, bytes), (DESTINATION, BOX)].into_iter().fold(asm, |asm, (at, value)| set(asm, at, value))
}

/// Reads a word of a tile for as long as it has this value.
fn poll(asm: &mut Asm, [own, tile]: [Tile; 2], address: u32, value: u32) {
    let (answer, top) = (FLAGS + address % 64, asm.here());
    asm.complete(NOC0, Request::read(tile, address, own, answer, 4), READ_REPLIES, 1);
    asm.fence().load(B, answer).li(C, value).branch(EQ, B, C, top);
}

/// Moves bytes in packets, and waits for the last.
fn transfer(asm: &mut Asm, bytes: u32, counter: u32, packet: impl Fn(u32, u32) -> Request) {
    asm.load(D, NOC0 + counter).addi(D, D, bytes.div_ceil(PACKET) as i32);
    for done in (0..bytes).step_by(PACKET as usize) {
        asm.send(NOC0, packet(done, (bytes - done).min(PACKET)));
    }
    asm.poll(NOC0 + counter, NE, D);
}

fn write_to(asm: &mut Asm, tile: Tile, bytes: u32) {
    transfer(asm, bytes, ACKS, |done, length| Request::write(SENDER, DATA + done, tile, BOX + done, length));
}

/// The clocks from where `send` starts the stopwatch, until the receiver has seen a message's last word in the far tile and has
/// then read so many bytes. It is a mean over the phases of that polling.
fn until_seen(bytes: u32, fetched: u32, send: impl Fn(&mut Asm, u32)) -> f64 {
    let clocks = |pause: u32| {
        let (mut sender, mut receiver) = (Asm::default(), Asm::default());
        send(sender.set(DATA + bytes - 4, 1), pause);
        poll(&mut receiver, [RECEIVER, FAR], BOX + bytes - 4, 0);
        let packet = |done: u32, length: u32| Request::read(FAR, BOX + done, RECEIVER, DATA + done, length);
        transfer(&mut receiver, fetched, READ_REPLIES, packet);
        let stamps = run_on(rig(), [(SENDER, Brisc, sender), (RECEIVER, Brisc, receiver)]);
        stamps[1][1] - stamps[0][0]
    };
    (0..16).map(|phase| clocks(100 + 23 * phase)).sum::<f64>() / 16.0
}

/// What the link adds to a core's write to the far tile.
fn tile_to_tile(bytes: u32) -> f64 {
    let over_link = until_seen(bytes, 0, |asm, pause| {
        write_to(asm, NEAR, bytes);
        set(start(describe_copy(asm, bytes).repeat(A, pause, |_| {})), COMMAND, COPY);
    });
    over_link - until_seen(16, 0, |asm, pause| write_to(start(asm.repeat(A, pause, |_| {})), FAR, 16))
}

/// Each leg awaits the last. A poll has already brought the smallest message.
fn core_to_core(bytes: u32) -> f64 {
    until_seen(bytes, if bytes > 16 { bytes } else { 0 }, |asm, pause| {
        write_to(start(describe_copy(asm, bytes).repeat(A, pause, |_| {})), NEAR, bytes);
        set(asm, COMMAND, COPY);
    })
}

fn gigabytes_per_second(bytes: u32, clocks: f64) -> f64 {
    f64::from(bytes) / microseconds(clocks) / 1e3
}

/// The fixed time in microseconds and the rate, from a short and a long message.
fn line(clocks: impl Fn(u32) -> f64) -> [f64; 2] {
    let [short, long] = [1024, 1024 + 4 * PACKET].map(clocks);
    [microseconds(short - (long - short) / 64.0), gigabytes_per_second(4 * PACKET, long - short)]
}

fn rate_of_sender(bytes: u32, asm: Asm) -> f64 {
    let [start, end] = run_on(rig(), [(SENDER, Brisc, asm)])[0];
    gigabytes_per_second(bytes, end - start)
}

fn stream() -> f64 {
    let mut asm = Asm::default();
    start(describe_copy(&mut asm, 4096)).repeat(A, 64, |asm| {
        poll(asm.send(NOC0, Request::set(SENDER, NEAR, COMMAND, COPY)), [SENDER, NEAR], STATUS, BUSY);
    });
    rate_of_sender(64 * 4096, asm)
}

fn host_memory() -> Vec<Figure> {
    let address = Emulator::standing_for_all(timing_only()).shared_memory().unwrap();
    let (low, high) = (address as u32, (address >> 32) as u32);
    let rate = |counter: u32, request: Request| {
        let mut asm = Asm::default();
        transfer(start(&mut asm), 32 * PACKET, counter, |_, _| request);
        rate_of_sender(32 * PACKET, asm)
    };
    let read = Request::read(Tile::PCIE, low, SENDER, DATA, PACKET).with(4, high);
    let write = Request::write(SENDER, DATA, Tile::PCIE, low, PACKET).with(16, high);
    vec![
        figure("Reads of host memory, GB/s", 20.0, rate(READ_REPLIES, read)),
        figure("Writes", 27.0, rate(ACKS, write)),
    ]
}

pub fn rows() -> Vec<(u32, Vec<Figure>)> {
    let nanoseconds = |clocks: f64| 1e3 * microseconds(clocks);
    let pings = [(16, 661.0), (1024, 689.0), (4096, 858.0), (8192, 1026.0)].map(|(bytes, card)| {
        figure(format!("{bytes} B over a link and back, ns"), card, nanoseconds(2.0 * tile_to_tile(bytes)))
    });
    let routed = [(16, [647.0, 700.0]), (4096, [788.0, 822.0])].map(|(bytes, card)| {
        between(format!("{bytes} B from core to core over a link, ns"), card, nanoseconds(core_to_core(bytes)))
    });
    let answer = tile_to_tile(16);
    let [tiles, cores] = [line(|bytes| tile_to_tile(bytes) + answer), line(|bytes| core_to_core(bytes) + answer)];
    let long = gigabytes_per_second(8 * PACKET, core_to_core(8 * PACKET) + answer);
    vec![
        (30, pings.into()),
        (31, routed.into()),
        (32, vec![between("A stream of 4 KiB packets on a link, GB/s", [15.6, 32.9], stream())]),
        (
            33,
            vec![
                figure("Tile to tile with an answer, us", 0.75, tiles[0]),
                between("Its rate, GB/s", [48.0, 51.0], tiles[1]),
            ],
        ),
        (
            34,
            vec![
                figure("The same from core to core, us", 1.37, cores[0]),
                figure("Its rate, GB/s", 23.0, cores[1]),
                figure("Over 128 KiB", 18.6, long),
            ],
        ),
        (35, host_memory()),
    ]
}
