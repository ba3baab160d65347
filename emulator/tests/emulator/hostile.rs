//! One correct program, which must run clean, and must be reported under every seed once any safeguard is left out.

use vttc_emulator::{Options, RiscV};
use vttc_runtime::chip::{ChipError, Tile, open_simulator, simulator_path};

use crate::asm::*;
use crate::rig::{DATA, FLAGS, Rig, tile};

const LEADER: Tile = Tile { x: 1, y: 2 };
const CORES: u32 = 3;
const ROUNDS: u32 = 3;
const BANK: Tile = Tile { x: 17, y: 14 };
const BANK_BY_NOC1: Tile = Tile { x: 17, y: 13 };
const FILLED: u32 = FLAGS;
const DRAINED: u32 = FLAGS + 16;
const ARRIVED: u32 = FLAGS + 32;
const GO: u32 = FLAGS + 48;
const GO_SOURCE: u32 = FLAGS + 64;
const REPLY: u32 = FLAGS + 80;
const RING: u32 = DATA;
const RESULT: u32 = DATA + 0x1000;
const GATHERED: u32 = DATA + 0x2000;
const SHARED: u32 = DATA + 0x3000;

/// Each safeguard, and what is said when it is missing.
const SAFEGUARDS: [(&str, &str); 21] = [
    ("room in the ring", "race at 0x90000"),
    ("the read's counter", "race at 0x90000"),
    ("the send register", "before the send register"),
    ("clearing the counts", "never cleared"),
    ("data in the ring", "race at 0x90000"),
    ("the fence in a loop", "for want of a fence"),
    ("the unpacker", "from the UnpackerA to the Vector"),
    ("the SFPNOP", "add an SFPNOP"),
    ("the SFPU", "from the Vector to the Packer"),
    ("the sync", "no STALLWAIT or sync"),
    ("the fence after the packer", "no fence lies between"),
    ("the write's ack", "race at 0x9"),
    ("the arrivals", "race at 0x92"),
    ("the multicast's acks", "race at 0x9"),
    ("loading back", "not loaded back"),
    ("the release", "race at 0x9"),
    ("setting up", "never set"),
    ("the scalar unit", "no STALLWAIT for the scalar unit"),
    ("the NOP", "put a NOP after it"),
    ("the packer before its configuration", "register 69 changes"),
    ("a port for each NoC", "both NoCs use port"),
];

fn reader(own: Tile, has: &impl Fn(&str) -> bool) -> Asm {
    let mut asm = Asm::default();
    if has("clearing the counts") {
        asm.set(NOC0 + 0x60, 0xFFFF);
    }
    for round in 0..ROUNDS {
        if has("room in the ring") {
            asm.li(A, round).poll(DRAINED, LT, A);
        }
        asm.send(NOC0, Request::read(BANK, 256 * round, own, RING, 256).id(1));
        if !has("the send register") {
            asm.0.truncate(asm.here() - 2);
        }
        if has("the read's counter") {
            asm.poll(NOC0 + OUTSTANDING + 4, NE, ZERO);
        }
        asm.set(FILLED, round + 1);
    }
    asm
}

/// Squares 32 words and doubles them, on the SFPU.
fn compute(asm: &mut Asm, has: &impl Fn(&str) -> bool) {
    let stall = |asm: &mut Asm, name, units| {
        if has(name) {
            asm.stall(units);
        }
    };
    stall(asm.aim_at_dst(RING, 0, 64).unpack(0, false), "the unpacker", UNPACKERS);
    asm.vector_load(0, 0).mad(0, 0, 0, 9);
    if has("the SFPNOP") {
        asm.tensix(0x8F, 0);
    }
    stall(asm.tensix(0x94, 0x13).tensix(0x76, 0x1001).vector_store(0, 0), "the SFPU", VECTOR);
    asm.aim_packer(8, 0, 16).tensix(0x45, (RESULT / 16 - 1) << 8);
    stall(asm, "the scalar unit", SCALAR);
    asm.tensix(0xB0, 69);
    if has("the NOP") {
        asm.tensix(0x02, 0);
    }
    stall(asm.pack(4), "the packer before its configuration", PACKER);
    asm.configure(69, 0);
    if has("the sync") {
        asm.sync();
    }
    if has("the fence after the packer") {
        asm.fence();
    }
    asm.load(A, RESULT);
}

fn worker(index: u32, own: Tile, has: &impl Fn(&str) -> bool) -> Asm {
    let mut asm = Asm::default();
    let send = |asm: &mut Asm, name, request, replies| {
        if has(name) {
            asm.complete(NOC1, request, ACKS, replies)
        } else {
            asm.send(NOC1, request)
        };
    };
    if has("setting up") {
        asm.prepare_tensix();
    }
    for round in 1..=ROUNDS {
        let shared = SHARED + 0x1000 * (round % 2);
        if has("data in the ring") {
            asm.li(A, round).poll(FILLED, LT, A);
        }
        compute(&mut asm, has);
        asm.set(DRAINED, round);
        send(&mut asm, "the write's ack", Request::write(own, RESULT, LEADER, GATHERED + 256 * index, 256), 1);
        asm.send(NOC1, Request::increment(own, REPLY, LEADER, ARRIVED));
        if own == LEADER {
            if has("the arrivals") {
                asm.li(A, CORES * round).poll(ARRIVED, LT, A);
            }
            let everyone =
                |from, to, length| Request::multicast(own, from, [tile(3, 2), LEADER], to, length).with(28, 0x2_81B2);
            send(&mut asm, "the multicast's acks", everyone(GATHERED, shared, 256 * CORES), CORES as i32);
            asm.set(GO_SOURCE, round);
            if has("loading back") {
                asm.load_back(GO_SOURCE);
            }
            send(&mut asm, "the multicast's acks", everyone(GO_SOURCE, GO, 4), CORES as i32);
        }
        if has("the release") {
            let top = asm.li(A, round).li(T0, GO).here();
            if has("the fence in a loop") {
                asm.fence();
            }
            asm.lw(T1, T0, 0).branch(LT, T1, A, top);
        }
        let bank = if has("a port for each NoC") { BANK_BY_NOC1 } else { BANK };
        asm.complete(NOC1, Request::write(own, shared, bank, 0x1000 * (CORES * round + index), 256 * CORES), ACKS, 1);
    }
    asm
}

fn hostile(seed: u64) -> Rig {
    Rig::emulated(Options { hostile_seed: Some(seed), ..Options::default() })
}

fn run(mut rig: Rig, without: &str) -> Result<Rig, ChipError> {
    let has = |name: &str| {
        assert!(SAFEGUARDS.iter().any(|safeguard| safeguard.0 == name));
        name != without
    };
    rig.write(BANK, 0, &Vec::from_iter((0..64 * ROUNDS).map(|value| (value as f32).to_bits())));
    for index in 0..CORES {
        let own = tile(1 + index as u8, 2);
        rig.load(own, RiscV::Ncrisc, &reader(own, &has));
        rig.load(own, RiscV::Trisc0, &worker(index, own, &has));
    }
    rig.run().map(|()| rig)
}

#[test]
fn the_correct_program_runs_clean() {
    let value = |index: u32| if index.is_multiple_of(2) { 2 * index * index } else { index } as f32;
    let expected = Vec::from_iter((64 * (ROUNDS - 1)..64 * ROUNDS).map(|index| value(index).to_bits()));
    let simulator = simulator_path().map(|_| Rig::new(open_simulator(8).unwrap()));
    if simulator.is_none() {
        vttc_testkit::not_run_on("ttsim");
    }
    for (index, rig) in (0..20).map(hostile).chain([Rig::emulated(Options::default())]).chain(simulator).enumerate() {
        let mut rig = run(rig, "").unwrap_or_else(|error| panic!("run {index}: {error}"));
        assert_eq!(rig.read(BANK, 0x1000 * (CORES * ROUNDS + 2), 64 * CORES as usize), expected.repeat(CORES as usize));
    }
}

#[test]
fn every_missing_safeguard_is_reported_under_every_seed() {
    let mut wrong = Vec::new();
    for (safeguard, text) in SAFEGUARDS {
        for seed in 0..5 {
            let report = run(hostile(seed), safeguard).err().map_or("nothing".to_owned(), |error| error.to_string());
            if !report.contains(text) {
                wrong.push(format!("without {safeguard}, seed {seed}: {report}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn the_rules_of_a_card_are_reported() {
    fn sources(asm: &mut Asm) -> &mut Asm {
        asm.aim_at_sources(7, DATA, DATA).unpack(0, true).unpack(1, true).tensix(0x26, 0)
    }
    type Case = (fn(&mut Asm) -> &mut Asm, &'static str);
    fn multicast(control: u32) -> Request {
        Request::multicast(LEADER, SHARED, [LEADER, tile(2, 2)], SHARED, 64).with(28, control)
    }
    let cases: [Case; 17] = [
        (|asm| asm.load(A, 0x1C), "the firmware overwrites"),
        (|asm| asm.send(NOC0, multicast(0x81B2)).send(NOC0, multicast(0x81B2).with(12, DATA)), "without linking them"),
        (
            |asm| asm.send(NOC0, multicast(0x81F2)).send(NOC0, Request::write(LEADER, DATA, BANK, 0, 64)),
            "is still open",
        ),
        (|asm| asm.vector_store(0, 256).tensix(0x10, 0xC_0000), "ZEROACC in the same clock"),
        (|asm| asm.tensix(0x10, 0xC_0000).vector_store(0, 256), "ZEROACC in the same clock"),
        (|asm| asm.tensix(0x10, 0xC_0000).stall(0x10).vector_load(0, 8), "undefined from a ZEROACC"),
        (|asm| sources(asm).vector_load(0, 0), "from the Matrix to the Vector"),
        (|asm| sources(asm).aim_at_dst(DATA, 64, 16).unpack(0, false), "unpack to Dst needs a STALLWAIT"),
        (|asm| sources(asm.set(0xFFB1_2240, 1)), "clock may be gated"),
        (|asm| asm.tensix(0x10, 0), "single rows"),
        (|asm| asm.aim_packer(0, 0, DATA).tensix(0x41, 0).stall(PACKER), "this wait never ends"),
        (|asm| asm.aim_packer(0, 0, DATA).tensix(0x41, 0).vector_load(0, 64), "in the middle of the packer's run"),
        (|asm| asm.immediate(0x73, 1, ZERO, ZERO, 0x7C0).tensix(0x04, 0x11), "gathering"),
        (|asm| asm.set(0xFFE0_0000, 1), "may pass queued Tensix instructions"),
        (|asm| asm.set(0xFFE0_0004, 1).tensix(0xB0, 1 << 16 | 76), "may pass the RISC-V's store to GPR 1"),
        (|asm| asm.send(NOC0, Request::write(LEADER, DATA, tile(2, 2), DATA, 4).with(28, 0x209A)), "inline write"),
        (
            |asm| {
                asm.send(NOC0, Request::read(BANK, 0, LEADER, DATA, 64));
                asm.send(NOC0, Request::multicast(LEADER, SHARED, [LEADER, tile(2, 2)], SHARED, 64))
            },
            "both multicasts and reads DRAM",
        ),
    ];
    for (program, text) in cases {
        let mut rig = hostile(1);
        rig.load(LEADER, RiscV::Trisc0, program(Asm::default().prepare_tensix()));
        let report = rig.run().expect_err(text).to_string();
        assert!(report.contains(text), "{report}");
    }
}

#[test]
fn linked_multicasts_need_no_wait_between_them() {
    let multicast = |to, control| Request::multicast(LEADER, SHARED, [LEADER, tile(2, 2)], to, 64).with(28, control);
    let (mut rig, mut asm) = (hostile(1), Asm::default());
    asm.load(D, NOC0 + ACKS).addi(D, D, 2).send(NOC0, multicast(DATA, 0x81F2)).send(NOC0, multicast(SHARED, 0x81B2));
    rig.load(LEADER, RiscV::Trisc0, asm.poll(NOC0 + ACKS, NE, D));
    rig.write(LEADER, SHARED, &[7]);
    rig.run().unwrap();
    assert_eq!([DATA, SHARED].map(|address| rig.read(tile(2, 2), address, 1)), [[7], [7]]);
}

#[test]
fn memory_and_registers_start_as_junk() {
    let mut rig = hostile(1);
    let mut asm = Asm::default();
    asm.store(RESULT, A).prepare_tensix().vector_store(3, 0).stall(VECTOR).aim_packer(8, 0, SHARED).pack(4).sync();
    rig.load(LEADER, RiscV::Trisc0, &asm);
    rig.run().unwrap();
    for (place, address) in [(BANK, 0), (LEADER, DATA), (LEADER, RESULT), (LEADER, SHARED), (LEADER, SHARED + 4)] {
        assert_ne!(rig.read(place, address, 1), [0], "{address:#x}");
    }
}
