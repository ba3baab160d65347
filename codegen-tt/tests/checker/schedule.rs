//! The schedule's text after each pass, its verifier, and the kernels' limits.

use std::sync::LazyLock;

use vttc_codegen_tt::{Context, Options};
use vttc_ir::Encoding;
use vttc_kernels::ops::product::WEIGHTS;
use vttc_kernels::{Name, RESULT, STEP, X};
use vttc_passes::schedule::{Access, Buffer, Command, Contents, L1Addr, Memory, Schedule, Text, verify};
use vttc_passes::{place, shard};
use vttc_plan::Work;
use vttc_plan::lane::{Inst, Transfer};
use vttc_testkit::Config;

fn schedule_of(config: &Config, cores: u32) -> Schedule {
    let options = Options { cores, slots: 2, context: Context::Positions(64), ..Options::default() };
    crate::compile(&config.gguf(), &options).1.unwrap().placed.schedule
}

/// One block, whose `ffn_down` is so long that the bands of its last round are shared out.
static LLAMA: LazyLock<Schedule> = LazyLock::new(|| {
    let config = Config { blocks: 1, hidden: 768, feed_forward: 6144, ..Config::preset("llama3-q4_k_m") };
    schedule_of(&config.with_encoding(Encoding::Q4_K), 16)
});

#[test]
fn a_hybrid_model_as_lowered() {
    let config = Config { blocks: 2, feed_forward: 256, vocabulary: 300, ..Config::preset("qwen35-q4_k_m") };
    insta::assert_snapshot!(schedule_of(&config, 4));
}

#[test]
fn a_llama_as_sharded_and_placed() {
    let sharding = shard(&LLAMA);
    let placement = place(&LLAMA, &sharding, &LLAMA.commands.iter().map(|_| L1Addr(0x1_0000)).collect());
    insta::assert_snapshot!(Text { schedule: &LLAMA, sharding: Some(&sharding), placement: Some(&placement) });
}

#[track_caller]
fn refused<T>(words: &str, corrupt: impl FnOnce(&mut Schedule) -> T) {
    let mut schedule = LLAMA.clone();
    corrupt(&mut schedule);
    let found = verify(&schedule).expect_err("it passes").to_string();
    assert!(found.contains(words), "no {words:?} in {found}");
}

/// The one of the decode trace.
fn command<'s>(schedule: &'s mut Schedule, name: &str) -> &'s mut Command {
    schedule.commands.iter_mut().find(|command| command.name == name).unwrap()
}

fn access<'s>(schedule: &'s mut Schedule, name: &str, operand: Name) -> &'s mut Access {
    command(schedule, name).accesses.iter_mut().find(|access| access.operand.name == operand).unwrap()
}

fn buffer<'s>(schedule: &'s mut Schedule, name: &str, operand: Name) -> &'s mut Buffer {
    let id = access(schedule, name, operand).buffer;
    &mut schedule.buffers[id]
}

/// Removes the barrier after a command of the decode trace's body.
fn join_stages(schedule: &mut Schedule, after: &str) {
    let id = schedule.commands.position(|command| command.name == after).unwrap();
    let body = schedule.traces[schedule.decode()].phases[0];
    let stages = &mut schedule.phases[body].stages;
    let index = stages.iter().position(|stage| stage.contains(&id)).unwrap();
    let next = stages.remove(index + 1);
    stages[index].extend(next);
}

const UP: &str = "blk.0.ffn_up";
const GATE: &str = "blk.0.ffn_gate";

#[test]
fn the_verifier_refuses_a_wrong_order() {
    refused("no trace besides", |s| s.traces.truncate(1));
    refused("each phase once", |s| s.traces.last_mut().unwrap().phases.reverse());
    refused("each command once", |s| s.phases.last_mut().unwrap().stages.pop());
}

#[test]
fn the_verifier_holds_commands_to_their_declarations() {
    refused("not those that its kernel declares", |s| command(s, UP).accesses.swap(1, 2));
    refused("does not exist", |s| access(s, UP, X).buffer = s.buffers.next_key());
    refused("the declared extent", |s| access(s, UP, RESULT).extent.touched.end -= 1);
    refused("records of another size", |s| buffer(s, UP, RESULT).record_bytes *= 2);
    refused("is too short", |s| buffer(s, UP, RESULT).records -= 1);
    refused("not where the kernel looks", |s| buffer(s, UP, X).memory = Memory::Cores);
    refused("not where the kernel looks", |s| buffer(s, UP, WEIGHTS).contents = Contents::State);
    refused("is a constant", |s| buffer(s, UP, RESULT).contents = buffer(s, UP, WEIGHTS).contents.clone());
}

#[test]
fn the_verifier_follows_the_values() {
    refused("races with", |s| access(s, UP, RESULT).buffer = access(s, GATE, RESULT).buffer);
    refused("that are unwritten", |s| join_stages(s, UP));
    refused("no barrier follows it", |s| join_stages(s, "blk.0.ffn_norm"));
    refused("of another trace", |s| {
        let wide = s.commands.iter().rfind(|command| command.name == UP).unwrap().buffer(RESULT).unwrap();
        let narrow = access(s, UP, RESULT).buffer;
        let accesses = s.commands.iter_mut().flat_map(|command| &mut command.accesses);
        accesses.filter(|access| access.buffer == narrow).for_each(|access| access.buffer = wide);
    });
}

#[test]
fn the_verifier_compares_what_the_traces_stream() {
    let gate_for_up = |s: &mut Schedule| access(s, UP, WEIGHTS).buffer = access(s, GATE, WEIGHTS).buffer;
    refused("from the rings twice", gate_for_up);
    refused("does not take the same weights", gate_for_up);
}

/// The plan's checker sees that a program does nothing undeclared. This is the converse.
#[test]
fn a_kernel_declares_nothing_that_its_program_does_not_do() {
    let (_, compiled) = crate::hybrid();
    let (manifest, mut checked) = (&compiled.sections.manifest, 0);
    for (command, planned) in compiled.placed.schedule.commands.iter().zip(manifest.commands()) {
        let Work::Lanes(program) = planned.work else { continue };
        if manifest.programs[program as usize].shortcut.as_ref().is_some_and(|shortcut| shortcut.is_twin()) {
            continue;
        }
        let uses = manifest.programs[program as usize].code.iter().filter_map(|inst| match *inst {
            Inst::Peek { operand, .. } | Inst::Read(Transfer { operand, .. }) => Some((operand, false)),
            Inst::Write(Transfer { operand, .. }) => Some((operand, true)),
            _ => None,
        });
        let uses: Vec<(u8, bool)> = uses.collect();
        for (index, operand) in (0..).zip(command.kernel.operands()).filter(|(_, operand)| operand.name != STEP) {
            let found = [false, true].map(|writes| uses.contains(&(index, writes)));
            assert_eq!(found, [operand.reads(), operand.writes()], "`{}` of {}", operand.name, command.name);
            checked += 1;
        }
    }
    assert!(checked > 100, "only {checked} operands");
}

#[test]
fn a_head_size_that_no_kernel_takes_is_reported_once() {
    let config = Config { blocks: 26, hidden: 320, heads: 4, head_dim: 80, ..Config::preset("llama-f32") };
    let error = crate::compile(&config.gguf(), &Options::default()).1.err().unwrap().to_string();
    let [_, line] = error.lines().collect::<Vec<_>>()[..] else { panic!("{error}") };
    assert!(line.ends_with("its head size 80 is not a multiple of 32 up to 512 (likewise 103 more ops)"), "{line}");
}
