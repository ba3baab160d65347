//! Listing devices, and loading and running on chips that differ from the usual one or go wrong.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;

use vttc_ir::Encoding;
use vttc_plan::{CheckedPlan, Plan, PlanWriter, abi};
use vttc_runtime::chip::{Chip, Tile, Topology};
use vttc_runtime::{Device, Engine, Error, HostOptions, Job, Token};
use vttc_testkit::Config;

use crate::odd_card::{ALL_HELD, OddCard, SOFT_RESET, load};
use crate::support::{Sandbox, chip_name};

const PLAN_RUNNING: [u8; 4] = 0x0800u32.to_le_bytes();

/// Only the output matrix is Q8_0.
fn model() -> Sandbox {
    let encoding = Arc::new(|name: &str, _| if name == "output.weight" { Encoding::Q8_0 } else { Encoding::Q4_0 });
    let small =
        Config { blocks: 1, hidden: 64, feed_forward: 64, heads: 2, kv_heads: 1, ..Config::preset("llama-f32") };
    Sandbox::with_model(&Config { encoding, ..small })
}

fn plan(options: &str) -> Arc<CheckedPlan> {
    let sandbox = model();
    sandbox.ok(&format!("compile model.gguf -o plan.bin --ctx 64 {options}"));
    Arc::new(vttc_plan::check(Plan::open(&sandbox.path("plan.bin")).unwrap()).unwrap())
}

fn job() -> Job {
    Job::new((1..=9).collect(), 2)
}

fn tokens(plan: &Arc<CheckedPlan>, chip: OddCard) -> Result<Vec<Token>, Error> {
    Ok(load(plan, chip)?.generate(&job())?.0)
}

fn host_tokens(plan: &Arc<CheckedPlan>) -> Vec<Token> {
    let mut engine = Engine::load(plan.clone(), Device::Host(HostOptions::default()), &mut |_| Ok(())).unwrap();
    engine.generate(&job()).unwrap().0
}

fn assert_says(message: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(message.contains(part), "{part} is not in: {message}"));
}

fn refusal(output: std::process::Output) -> String {
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn the_list_has_the_host_and_both_models_and_says_how_to_get_the_simulator() {
    let sandbox = Sandbox::new();
    let devices = &sandbox.json("devices")["devices"];
    assert_eq!([0, 1, 2].map(|index| devices[index]["name"].as_str().unwrap()), ["host", "sim", "emu"]);
    assert_eq!((devices[2]["cores"].as_u64(), devices[2]["banks"].as_u64()), (Some(120), Some(8)));
    assert_eq!(devices[1]["available"], chip_name() == "sim");

    let output = sandbox.command("devices").env("VTTC_SIM", sandbox.path("none.so")).output().unwrap();
    assert!(output.status.success());
    assert_says(&String::from_utf8(output.stdout).unwrap(), &["sim   not available", "ttsim/releases", "120 cores"]);
    assert_says(&refusal(sandbox.output("devices --selftest --device host")), &["--device sim, emu or tt:N"]);
}

#[test]
fn a_plan_too_large_for_the_card_is_refused_with_both_shapes_and_the_command() {
    let plan = plan("");
    let message = |columns, banks| tokens(&plan, OddCard::new(columns, banks)).unwrap_err().to_string();
    assert_says(&message(12, 7), &["120 cores and 8 DRAM banks", "has 120 and 7", "vttc compile", "p100 --cores 120"]);
    assert_says(&message(11, 8), &["120 cores and 8 DRAM banks", "has 110 and 8", "--target p150 --cores 110"]);
}

#[test]
fn every_card_that_is_large_enough_gives_the_same_bits() {
    let (full, fewer) = (plan("--target p100"), plan("--target p100 --cores 25"));
    let expected = host_tokens(&full);
    for (plan, columns, banks) in [(&full, 14, 7), (&full, 13, 8), (&fewer, 11, 7), (&fewer, 3, 8)] {
        assert_eq!(tokens(plan, OddCard::new(columns, banks)).unwrap(), expected, "{columns} columns, {banks} banks");
    }
    let mut swapped = OddCard::new(12, 8);
    swapped.topology.banks.rotate_left(4);
    assert_eq!(tokens(&full, swapped).unwrap(), expected, "with the columns of DRAM swapped");
}

/// Turns minus zero into zero in whatever is written to L1 as a run of all codes, as a plain unpacker would.
fn plain_unpacker(run: &'static [u8], instead: &'static [u8]) -> OddCard {
    OddCard::spoiling(move |_, _, bytes| {
        bytes.chunks_exact_mut(8).filter(|codes| *codes == run).for_each(|codes| codes.copy_from_slice(instead))
    })
}

#[test]
fn a_card_whose_minus_zero_differs_is_told_the_option_that_does_without() {
    const BFP4: &[u8] = &[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE];
    let bfp4 = || plain_unpacker(BFP4, &[0x10, 0x32, 0x54, 0x76, 0x90, 0xBA, 0xDC, 0xFE]);
    let (usual, safe) = (plan("--cores 2"), plan("--cores 2 --no-minus-zero"));
    let message = |chip| load(&usual, chip).err().expect("it is refused").to_string();
    assert_says(&message(bfp4()), &["BFP4 code 8 as 0, not -8", "--no-minus-zero"]);
    assert_says(&message(plain_unpacker(&[0xE4; 8], &[0xC4; 8])), &["BFP2 code 2 as 0, not -2", "--no-minus-zero"]);
    assert_eq!(tokens(&safe, bfp4()).unwrap(), host_tokens(&usual));

    let broken = message(plain_unpacker(BFP4, &[0x20, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]));
    assert!(broken.contains("BFP4 code 1 as 2, not 1") && !broken.contains("--no-minus-zero"), "{broken}");
}

#[test]
fn a_core_that_never_starts_is_named() {
    let chip = OddCard::spoiling(|tile, address, bytes| {
        if (tile, address) == (Tile { x: 3, y: 2 }, SOFT_RESET) && bytes == PLAN_RUNNING {
            bytes.copy_from_slice(&ALL_HELD);
        }
    });
    // With this cache, no kernel needs TRISC1.
    let message = tokens(&plan("--cores 5 --kv f16"), chip).unwrap_err().to_string();
    assert!(message.starts_with("core 2 at (3, 2) is stuck in command 0, `"), "{message}");
}

#[test]
fn a_core_that_stops_is_named_with_its_command() {
    let plan = plan("--cores 5");
    let mut is_running = true;
    let chip = OddCard::new(12, 8).meddling(move |chip| {
        let (tile, mut released) = (Tile { x: 2, y: 2 }, [0; 4]);
        chip.read(tile, abi::RELEASED.into(), &mut released).unwrap();
        if u32::from_le_bytes(released) >= 3 && std::mem::take(&mut is_running) {
            chip.write(tile, SOFT_RESET, &ALL_HELD).unwrap();
        }
    });
    let mut engine = load(&plan, chip).unwrap();
    engine.submit(&job()).unwrap();
    engine.set_eager(true);
    let mut finished = 0;
    let error = loop {
        assert!(!engine.is_idle());
        let mut note = |pause: &mut vttc_runtime::Pause| {
            finished = pause.command;
            Ok(())
        };
        if let Err(error) = engine.poll_inspecting(&mut note) {
            break error.to_string();
        }
    };
    let next = plan.manifest().commands().nth(finished + 1).unwrap();
    assert_says(&error, &["core 1 at (2, 2) is stuck in command", &format!("`{}`", next.name), "--selftest"]);
}

#[test]
fn weights_that_arrive_damaged_are_named() {
    let plan = plan("--cores 2");
    let manifest = plan.manifest();
    let output = manifest.buffers.iter().find(|buffer| buffer.name == "output.weight").unwrap();
    let (vttc_plan::Place::Bank(bank), start) = manifest.locate(output, 0) else { panic!("weights lie in DRAM") };
    let port = Topology::new(12, 8).banks[bank as usize].noc0;
    let chip = OddCard::spoiling(move |tile, address, bytes| bytes[0] ^= u8::from((tile, address) == (port, start)));
    assert_says(&tokens(&plan, chip).unwrap_err().to_string(), &["output.weight did not arrive intact"]);
}

#[test]
fn a_start_over_junk_and_a_second_start_give_the_same_bits() {
    let plan = plan("--cores 5");
    let expected = host_tokens(&plan);
    let mut engine = load(&plan, OddCard::hostile(3)).unwrap();
    assert_eq!(engine.generate(&job()).unwrap().0, expected);
    engine.park().unwrap();
    assert_eq!(engine.generate(&job()).unwrap().0, expected);
    engine.scramble(f32::NAN.to_bits()).unwrap();
    assert_eq!(engine.generate(&job()).unwrap().0, expected);
}

/// A card on whose second core a killed program had given a TRISC these Tensix instructions.
fn used_card(trisc: u64, instructions: &[u32]) -> OddCard {
    const END: u32 = 0x6F;
    let (mut chip, tile) = (OddCard::new(12, 8), Tile { x: 2, y: 2 });
    let words = instructions.iter().map(|word| word.rotate_left(2)).chain([END]);
    chip.write(tile, 0x6000 + 0x4000 * trisc, &words.flat_map(u32::to_le_bytes).collect::<Vec<u8>>()).unwrap();
    chip.write(tile, SOFT_RESET, &(0x4_7800u32 & !(0x1000 << trisc)).to_le_bytes()).unwrap();
    chip.advance().unwrap();
    chip
}

#[test]
fn what_a_killed_program_left_in_a_core_is_cleared_or_else_named() {
    const SEMINIT: u32 = 0xA310_0080;
    const SEMWAIT: u32 = 0xA6FF_8080;
    const MVMUL: u32 = 0x2600_0000;
    let set_thread = |register: u32, value: u32| 0xB2 << 24 | register << 16 | value;
    let configure = |(register, value): (u32, u32)| {
        [0x4500_0001 | value >> 16 << 8, 0x4500_0000 | (value & 0xFFFF) << 8, 0xB000_0000 | register]
    };
    let unpacker_b = [(112, 0x400_0015), (113, 0x1_0001), (120, 0x25), (121, 1), (124, 0x100)];
    let mut fill_src_b: Vec<u32> = unpacker_b.into_iter().flat_map(configure).collect();
    fill_src_b.extend([set_thread(5, 4), 0x5E4F_FC00, 0x4280_00C1]);
    let packer = [(18, 1), (24, 0xFFFF), (28, 0x100), (69, 0x1000)];
    let start_packing = packer.into_iter().flat_map(configure).chain([0x5E80_3C00, 0x4100_0000]).collect();

    let plan = plan("--cores 2");
    let expected = host_tokens(&plan);
    for (left, instructions) in [
        ("thread registers", [4, 6, 11, 55].map(|register| set_thread(register, 1)).to_vec()),
        ("a wait for a post", vec![SEMINIT, SEMWAIT | 1]),
        ("a wait for room", vec![SEMINIT | 1 << 16, SEMWAIT | 2]),
        ("a full bank of SrcB", fill_src_b),
        ("products behind a wait", vec![SEMINIT, SEMWAIT | 1, MVMUL | 3 << 22, MVMUL | 3 << 22, MVMUL | 3 << 22]),
        ("a recording", vec![0x0400_0201]),
        ("a run of the packer", start_packing),
    ] {
        for trisc in 0..2 {
            let found = tokens(&plan, used_card(trisc, &instructions)).map_err(|error| error.to_string());
            assert_eq!(found, Ok(expected.clone()), "{left}, on thread {trisc}");
        }
    }
    // This blocks the very thread that would feed it.
    let message = tokens(&plan, used_card(2, &[MVMUL])).unwrap_err().to_string();
    assert_says(&message, &["core 1 at (2, 2) is stuck in what an earlier program left", "reset the card"]);
}

#[test]
fn a_fault_in_the_simulator_names_the_command() {
    const EBREAK: u32 = 0x10_0073;
    let (plan, sandbox) = (plan("--cores 2"), Sandbox::new());
    let mut sections = plan.sections.clone();
    let notes: vttc_codegen_tt::Notes = serde_json::from_slice(&sections.notes).unwrap();
    for routine in notes.routines.iter().filter(|routine| routine.name.contains("Q8_0")) {
        sections.code.as_chunks_mut().0[routine.first_word] = EBREAK.to_le_bytes();
    }
    let mut writer = PlanWriter::new(std::fs::File::create(sandbox.path("plan.bin")).unwrap(), &sections).unwrap();
    writer.write_all(plan.data().unwrap()).unwrap();
    writer.finish().unwrap();
    let message = refusal(sandbox.output(&format!("run plan.bin --ids 1 -n 1 --device {}", chip_name())));
    let cause = if chip_name() == "sim" { "ebreak" } else { "unknown RISC-V instruction 0x00100073" };
    assert_says(&message, &["the device failed in command", "`output`", cause]);
}

#[test]
fn ctrl_c_ends_a_run_on_the_simulator_with_status_1() {
    let sandbox = model();
    let mut command =
        sandbox.command(&format!("run model.gguf --ids 1 -n 4000 --ignore-eos --cores 2 --device {}", chip_name()));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
    assert_eq!(refusal(child.wait_with_output().unwrap()), "error: interrupted\n");
}

#[test]
fn the_example_replays_a_plan_with_the_hosts_bits() {
    // `cargo test --workspace` has built just this already.
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args("build --workspace --example replay --message-format json --frozen".split(' '));
    let output = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let example = messages.filter_map(|message| Some(message.ok()?["executable"].as_str()?.to_owned())).last().unwrap();

    let sandbox = model();
    sandbox.ok("compile model.gguf -o plan.bin --ctx 64 --cores 2");
    let plan = Arc::new(vttc_plan::check(Plan::open(&sandbox.path("plan.bin")).unwrap()).unwrap());
    let mut engine = Engine::load(plan, Device::Host(HostOptions::default()), &mut |_| Ok(())).unwrap();
    let (tokens, _) = engine.generate(&Job::new(vec![1, 2], 16)).unwrap();
    let expected: String = tokens.iter().map(|token| format!("{} {}\n", token.id, token.logprob)).collect();
    for device in ["host", "sim"].into_iter().filter(|&device| device == "host" || chip_name() == "sim") {
        let output = Command::new(&example).arg(sandbox.path("plan.bin")).args([device, "1", "2"]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{device}: {output:?}");
    }
}

#[test]
fn the_runtime_needs_no_compiler_crate_and_no_http_stack() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args("tree --package vttc-runtime --edges normal --prefix none --frozen".split(' '));
    let output = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    let crates: std::collections::BTreeSet<&str> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
    let ours: Vec<&str> = crates.iter().copied().filter(|name| name.starts_with("vttc")).collect();
    assert_eq!(ours, ["vttc-isa", "vttc-plan", "vttc-runtime"]);
    for name in ["egg", "petgraph", "http", "hyper", "rustls", "tokio", "ureq"] {
        assert!(!crates.contains(name), "the runtime depends on {name}");
    }
}

#[test]
fn the_runtime_alone_keeps_a_plan_of_format_1_off_a_card() {
    let plan = Plan::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/plans/v1.plan").as_ref()).unwrap();
    let untouched = OddCard::spoiling(|tile, _, _| panic!("{tile:?} was written"));
    let error = load(&Arc::new(vttc_plan::check(plan).unwrap()), untouched).err().expect("it is refused");
    assert_says(&error.to_string(), &["format 1", "`vttc upgrade PLAN -o PLAN`"]);
}
