//! Faults, waiting, the host, and measurement.

use vttc_emulator::{Emulator, Mode, Options, Parameters, RiscV, Source};
use vttc_runtime::chip::{ChipError, Tile};

use crate::asm::*;
use crate::rig::{DATA, FLAGS, Rig, tile};

const HOME: Tile = Tile { x: 3, y: 4 };
const BANK: Tile = Tile { x: 17, y: 14 };

#[test]
fn what_is_unknown_is_a_fault_that_names_the_place() {
    type Case = (fn(&mut Asm) -> &mut Asm, &'static str);
    let cases: [Case; 11] = [
        (|asm| asm.word(0x0000_100F), "TRISC0 of tile (3,4) at pc 0x18000: unknown RISC-V instruction"),
        (|asm| asm.fence().word(0), "at pc 0x18004: the instruction is a zero word"),
        (|asm| asm.tensix(0x93, 0), "unknown Tensix instruction"),
        (|asm| asm.tensix(0x8F, 1), "stray bits"),
        (|asm| asm.configure(5, 0), "unknown configuration register 5"),
        (|asm| asm.load(A, DATA + 2), "unaligned load"),
        (|asm| asm.set(0xFFB1_2000, 0), "no known register"),
        (|asm| asm.send(NOC0, Request::read(BANK, 16, HOME, DATA, 64)), "equal modulo 64"),
        (|asm| asm.send(NOC0, Request::read(BANK, 4080 << 20, HOME, DATA, 64)), "outside a DRAM bank"),
        (|asm| asm.send(NOC1, Request::write(HOME, DATA, tile(15, 2), DATA, 64)), "no working tile at (15,2)"),
        (|asm| asm.send(NOC1, Request::multicast(HOME, DATA, [tile(1, 2), tile(2, 2)], DATA, 64)), "larger"),
    ];
    for (program, text) in cases {
        let mut rig = Rig::emulated(Options::default());
        rig.load(HOME, RiscV::Trisc0, program(&mut Asm::default()));
        let error = rig.run().unwrap_err();
        let named = matches!(&error, ChipError::Fault { tile: Some(HOME), what } if what.contains(text));
        assert!(named, "{error}");
    }
}

#[test]
fn a_core_may_wait_for_the_host_but_not_for_ever() {
    let mut rig = Rig::emulated(Options::default());
    let to_host = Request::write(HOME, FLAGS, Tile::PCIE, 64, 4).with(16, (rig.chip.host_address() >> 32) as u32);
    let mut asm = Asm::default();
    asm.poll(FLAGS, EQ, ZERO).complete(NOC1, to_host, ACKS, 1).poll(FLAGS + 16, EQ, ZERO);
    rig.load(HOME, RiscV::Trisc0, &asm);
    rig.start();
    rig.chip.advance().unwrap();
    rig.chip.advance().unwrap();
    rig.write(HOME, FLAGS, &[77]);
    rig.chip.advance().unwrap();
    let mut answer = [0];
    rig.chip.read_host(64, &mut answer).unwrap();
    assert_eq!(answer, [77]);
    let same_again = |_| {
        rig.write(HOME, FLAGS + 16, &[0]);
        rig.chip.advance().err()
    };
    let error = (0..5).find_map(same_again).unwrap().to_string();
    assert!(error.starts_with("deadlock: TRISC0 of tile (3,4)") && error.ends_with("polls 0x80010"), "{error}");
}

#[test]
fn the_timeline_tells_the_causes_of_waiting_apart() {
    let mut emulator = Emulator::new(Options::default());
    let probe = emulator.watch(FLAGS);
    let mut rig = Rig::new(Box::new(emulator));
    let (mut compute, mut reader, mut peer) = (Asm::default(), Asm::default(), Asm::default());
    compute.set(FLAGS, 1).poll(FLAGS + 16, EQ, ZERO).set(FLAGS, 2).poll(FLAGS + 32, EQ, ZERO).set(FLAGS, 3);
    compute.repeat(A, 500, |_| {}).set(FLAGS, 4);
    reader.repeat(A, 1000, |_| {}).set(FLAGS + 16, 1);
    peer.repeat(A, 3000, |_| {}).send(NOC1, Request::increment(tile(4, 4), FLAGS, HOME, FLAGS + 32));
    rig.load(HOME, RiscV::Trisc0, &compute);
    rig.load(HOME, RiscV::Ncrisc, &reader);
    rig.load(tile(4, 4), RiscV::Trisc0, &peer);
    rig.run().unwrap();

    // A turn of those loops is two instructions, so they take 2000, 6000 and 1000 clocks.
    let records = probe.take_records();
    let hundreds = |clocks: u64| (clocks + 50) / 500 * 5;
    let totals = records.iter().map(|r| (r.value, [r.computing, r.waiting_on_dram, r.waiting_on_others].map(hundreds)));
    assert_eq!(Vec::from_iter(totals), [(1, [0, 0, 0]), (2, [0, 20, 0]), (3, [0, 20, 40]), (4, [10, 20, 40])]);
    assert!(records.iter().all(|r| r.clock == r.computing + r.waiting_on_dram + r.waiting_on_others));
    let executed = probe.executed().into_iter().find(|count| count.tile == HOME && count.riscv == RiscV::Trisc0);
    assert!((1000..1050).contains(&executed.unwrap().instructions), "{executed:?}");
}

#[test]
fn timing_only_takes_the_same_time_and_packs_zeros() {
    let run = |mode| {
        let mut rig = Rig::emulated(Options { mode, ..Options::default() });
        let mut asm = Asm::default();
        asm.complete(NOC0, Request::read(BANK, 4032, HOME, DATA, 256), READ_REPLIES, 1).prepare_tensix();
        asm.aim_at_dst(DATA, 0, 64).unpack(0, false).stall(UNPACKERS).aim_packer(8, 0, DATA + 256).pack(4).sync();
        rig.load(HOME, RiscV::Trisc0, asm.load(A, CLOCK).store(FLAGS, A));
        rig.write(BANK, 4032, &[5; 32]);
        rig.write(HOME, DATA, &[9; 128]);
        rig.run().unwrap();
        (rig.read(HOME, FLAGS, 1), rig.read(HOME, DATA, 128))
    };
    let ((full_clock, full), (clock, skipped)) = (run(Mode::Full), run(Mode::TimingOnly));
    assert_eq!(clock, full_clock);
    assert_eq!(full, [[5; 32], [0; 32], [5; 32], [0; 32]].concat());
    assert_eq!(skipped, [[5; 32], [0; 32], [0; 32], [0; 32]].concat());
}

#[test]
fn only_guesses_and_dram_are_worse_when_pessimistic() {
    for (usual, worse) in Parameters::default().list().into_iter().zip(Parameters::pessimistic().list()) {
        if usual.name == "bank_bytes_per_100_clocks" {
            assert_eq!((8.0 * worse.value as f64 / 100.0 * vttc_emulator::CLOCKS_PER_SECOND / 1e9).round(), 460.0);
            continue;
        }
        let (low, high) = (usual.value.min(worse.value), usual.value.max(worse.value));
        assert_eq!(high, low * if usual.source == Source::Guess { 2 } else { 1 }, "{}", usual.name);
        let is_capacity = ["rate", "bytes", "depth"].iter().any(|end| usual.name.ends_with(end));
        assert!(low == high || is_capacity == (worse.value < usual.value), "{}", usual.name);
    }
}
