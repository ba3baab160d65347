//! Plans stand alone, are written whole or not at all, and are checked before they run.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use vttc_plan::lane::{Inst, REGISTERS, S, Transfer};
use vttc_plan::{Kind, Plan, Sections, Work};
use vttc_testkit::{Config, Tensor};

use crate::files::{answer, assert_refused, change_plan, compiled, limited, listing, small};
use crate::support::{Sandbox, ids};

#[test]
fn a_plan_runs_without_its_model() {
    let sandbox = compiled(&small("qwen35-f32"));
    let direct = answer(&sandbox, "model.gguf");
    assert!(sandbox.ok("dump model.gguf --after place").contains(r#""blk.3.ffn_down": product(weights <- b"#));
    assert_refused(&sandbox.output("dump plan.bin --after place"), &["give the model"]);
    fs::remove_file(sandbox.path("model.gguf")).unwrap();
    assert_eq!(answer(&sandbox, "plan.bin"), direct);
    for pass in ["trace", "fuse", "plane-types", "schedule", "memory"] {
        assert!(sandbox.ok(&format!("dump plan.bin --after {pass}")).contains("blk.3.ffn_down.weight"), "{pass}");
    }
}

#[test]
fn two_compiles_give_the_same_bytes() {
    let sandbox = Sandbox::with_preset("qwen35-q4_k_m");
    let plans = ["1", "3"].map(|threads| {
        let output = sandbox.command("compile model.gguf -o plan.bin").env("RAYON_NUM_THREADS", threads).output();
        assert!(output.unwrap().status.success());
        fs::read(sandbox.path("plan.bin")).unwrap()
    });
    assert!(plans[0] == plans[1]);
}

#[test]
fn a_full_context_ends_generation_and_says_so() {
    let sandbox = compiled(&small("llama-f32"));
    let output = sandbox.output(&format!("run plan.bin --ids {} -n 99 --ignore-eos --json", ["7"; 60].join(",")));
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("the context of 64 tokens is full"));
    let run = &serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["runs"][0];
    // The last token needs no position of its own.
    assert_eq!((run["ids"].as_array().unwrap().len(), run["finish"].as_str()), (5, Some("context")));
    assert_refused(&sandbox.output(&format!("run plan.bin --ids {}", ["7"; 65].join(","))), &["65", "64"]);
    assert_refused(&sandbox.output(&format!("run plan.bin --ids {}", ids(9))), &["333", "300"]);
}

#[test]
fn newer_damaged_and_cut_off_plans_are_told_apart() {
    let sandbox = compiled(&small("llama-f32"));
    let good = fs::read(sandbox.path("plan.bin")).unwrap();
    let refused = |bytes: &[u8], words: &[&str]| {
        fs::write(sandbox.path("bad.bin"), bytes).unwrap();
        let message = assert_refused(&sandbox.output("run bad.bin -p a"), words);
        let diagnoses = ["newer", "damaged", "cut off"].iter().filter(|word| message.contains(**word));
        assert_eq!(diagnoses.count(), 1, "{message}");
    };
    let flipped = |places: &[usize]| {
        let mut bytes = good.clone();
        places.iter().for_each(|&place| bytes[place] ^= 0x40);
        bytes
    };
    // The header is the magic, the version, a count, then each section's offset, size and checksum.
    let start = |section: usize| u64::from_le_bytes(good[16 + 24 * section..][..8].try_into().unwrap()) as usize;

    refused(
        &flipped(&[8]),
        &[&format!("format version {}", vttc_plan::VERSION + 64), "newer vttc", env!("CARGO_PKG_VERSION")],
    );
    refused(&flipped(&[20]), &["damaged in its header"]);
    for (section, name) in ["manifest", "code", "vocabulary", "notes", "data"].into_iter().enumerate() {
        refused(&flipped(&[start(section) + 9]), &[&format!("damaged in its {name} section")]);
    }
    refused(&flipped(&[start(1), start(3)]), &["code section", "notes section"]);
    for length in [3, 40, start(2), good.len() - 1] {
        refused(&good[..length], &[&format!("the plan is cut off: it has {length} bytes")]);
    }
}

#[test]
fn commands_that_reach_outside_are_refused_before_a_device_is_opened() {
    let sandbox = compiled(&small("llama-f32"));
    let mut names = Vec::new();
    change_plan(&sandbox, |sections| {
        for command in &mut sections.manifest.traces[1].phases[0].commands[3..5] {
            command.operands[1].extent.rows += 1;
            names.push(format!("command {} reaches", command.name));
        }
    });
    for command in ["run changed.bin -p a", "run changed.bin -p a --device sim", "report changed.bin"] {
        // Opening this simulator would fail with another message.
        let output = sandbox.command(command).env("VTTC_SIM", sandbox.path("absent.so")).output().unwrap();
        assert_refused(&output, &["not safe to run", &names[0], &names[1]]);
    }
}

/// Has the first lane program of the model's traces start with an instruction made from a constant.
fn plant(sections: &mut Sections, constant: u32, make: fn(S, S) -> Inst) {
    let manifest = &mut sections.manifest;
    let Work::Lanes(index) = manifest.traces[1].phases[0].commands[0].work else {
        panic!("the embedding is gathered first")
    };
    let program = &mut manifest.programs[index as usize];
    let [wild, four] = [0, 1].map(|place| S(REGISTERS + program.scalars.len() as u16 + place));
    program.scalars.extend([constant, 4]);
    program.code = vec![Inst::AwaitInputs, make(wild, four)];
}

#[test]
fn a_wild_address_is_a_fault_that_names_the_command() {
    let sandbox = compiled(&small("llama-f32"));
    let name = Plan::open(&sandbox.path("plan.bin")).unwrap().manifest().traces[1].phases[0].commands[0].name.clone();
    fn read(record: S, offset: S, bytes: S, scratch: S) -> Inst {
        Inst::Read(Transfer { operand: 2, record, offset, bytes, scratch })
    }
    let wild_instructions: [fn(S, S) -> Inst; 5] = [
        |wild, four| Inst::Store { value: four, address: wild },
        |wild, _| Inst::Load { to: S(1), address: wild },
        |wild, four| read(wild, four, four, four),
        |wild, four| read(S(0), wild, four, four),
        |wild, four| read(S(0), four, wild, four),
    ];
    for make in wild_instructions {
        change_plan(&sandbox, |sections| plant(sections, 0xFFFF_FFFC, make));
        assert_refused(&sandbox.output("run changed.bin --ids 1 --json"), &["reaches outside", &name]);
    }
}

#[test]
fn hostile_notes_and_vocabularies_are_errors() {
    let sandbox = compiled(&small("llama-f32"));
    let change_notes = |pointer: &str, value: serde_json::Value| {
        change_plan(&sandbox, |sections| {
            let mut notes: serde_json::Value = serde_json::from_slice(&sections.notes).unwrap();
            *notes.pointer_mut(pointer).unwrap() = value;
            sections.notes = notes.to_string().into();
        });
    };
    for (pointer, value) in [
        ("/tensors/0/buffer", u32::MAX.into()),
        ("/memory/bank_heights", serde_json::json!([])),
        ("/memory/bank_heights/0", 0.into()),
        ("/memory/dram_workspace", u64::MAX.into()),
        ("/memory", "none".into()),
    ] {
        change_notes(pointer, value);
        assert_refused(&sandbox.output("report changed.bin"), &["the plan's notes"]);
    }
    for pointer in ["/tensors/0/rows", "/tensors/0/file_bytes", "/memory/bank_heights/0", "/memory/l1_workspace"] {
        change_notes(pointer, u64::MAX.into());
        assert!(sandbox.ok("report changed.bin").contains("DRAM"));
    }
    change_notes("/routines/0/first_word", u64::MAX.into());
    assert_refused(&sandbox.output("dump changed.bin --after code"), &["the plan's notes"]);

    change_plan(&sandbox, |sections| {
        let activation = sections.manifest.buffers.iter_mut().find(|buffer| buffer.kind == Kind::Activation);
        activation.unwrap().lifetime.as_mut().unwrap().trace = 9;
    });
    assert_refused(&sandbox.output("report changed.bin"), &["the plan's notes"]);
    change_plan(&sandbox, |sections| sections.vocabulary.truncate(99));
    assert_refused(&sandbox.output("run changed.bin -p a"), &["vocabulary is malformed"]);
}

#[test]
fn the_output_never_replaces_the_input() {
    let config = small("llama-f32");
    let sandbox = compiled(&config);
    config.gguf().write_split(&sandbox.path(""), "m", 2).unwrap();
    symlink("model.gguf", sandbox.path("soft")).unwrap();
    fs::hard_link(sandbox.path("model.gguf"), sandbox.path("hard")).unwrap();
    let contents = || listing(&sandbox).iter().map(|name| fs::read(sandbox.path(name)).unwrap()).collect::<Vec<_>>();
    let before = contents();
    for command in [
        "compile model.gguf -o ./model.gguf",
        "compile soft -o model.gguf",
        "compile model.gguf -o hard",
        "compile m-00001-of-00002.gguf -o m-00002-of-00002.gguf",
        "report model.gguf --html soft",
        "report plan.bin --html plan.bin",
        "bench model.gguf --device emu --only decode --cores 2 --profile hard",
    ] {
        assert_refused(&sandbox.output(command), &["is the input itself"]);
    }
    assert_refused(&sandbox.output("compile plan.bin -o plan.bin"), &["is a plan already"]);
    assert_refused(&sandbox.output("compile model.gguf -o ."), &["not a regular file"]);
    assert_refused(&sandbox.output("compile model.gguf -o absent/plan.bin"), &["absent/plan.bin was not written"]);
    assert!(contents() == before);
}

/// Runs something that fails to write `plan.bin`, which must leave the folder as it was.
fn assert_harmless(sandbox: &Sandbox, attempt: impl FnOnce()) {
    let state = || (listing(sandbox), fs::read(sandbox.path("plan.bin")).unwrap());
    let before = state();
    attempt();
    assert!(state() == before, "{:?}", listing(sandbox));
}

#[test]
fn a_full_disk_leaves_the_old_plan() {
    let sandbox = compiled(&small("llama-f32"));
    let bytes = fs::metadata(sandbox.path("plan.bin")).unwrap().len();
    // In blocks of 512 bytes: within the first section, and among the weights.
    for blocks in [1, bytes / 512 - 8] {
        assert_harmless(&sandbox, || {
            let output = limited(&sandbox, &format!("-f {blocks}"), "compile model.gguf -o plan.bin");
            assert_refused(&output, &["plan.bin was not written", "File too large"]);
        });
    }
}

/// A model of a gigabyte of zeros, which takes no room on disk.
fn write_large_model(sandbox: &Sandbox) {
    const WIDE: usize = 1 << 14;
    let mut gguf = Config { blocks: 80, hidden: 256, heads: 1, kv_heads: 1, ..small("llama-f32") }.gguf();
    gguf.set("llama.feed_forward_length", WIDE);
    for tensor in gguf.tensors.iter_mut().filter(|tensor| tensor.name.contains("ffn") && tensor.shape.len() == 2) {
        tensor.shape[usize::from(!tensor.name.contains("down"))] = WIDE;
    }
    let size = |tensor: &Tensor| tensor.encoding().row_bytes(tensor.shape.iter().product());
    let (header, mut file) = (gguf.header(size), File::create(sandbox.path("large.gguf")).unwrap());
    file.write_all(&header).unwrap();
    let data: usize = gguf.tensors.iter().map(|tensor| size(tensor).next_multiple_of(gguf.alignment())).sum();
    file.set_len((header.len() + data) as u64).unwrap();
}

/// Starts a compile, and signals it once it has written some weights.
fn signal_while_writing(sandbox: &Sandbox, signal: &str) -> Child {
    let mut child = sandbox.command("compile large.gguf -o plan.bin").stderr(Stdio::piped()).spawn().unwrap();
    let open_files = format!("/proc/{}/fd", child.id());
    let model_bytes = fs::metadata(sandbox.path("large.gguf")).unwrap().len();
    let is_output =
        |entry: fs::DirEntry| fs::metadata(entry.path()).is_ok_and(|file| (4 << 20..model_bytes).contains(&file.len()));
    while !fs::read_dir(&open_files).is_ok_and(|entries| entries.flatten().any(is_output)) {
        assert!(child.try_wait().unwrap().is_none(), "{:?}", child.wait_with_output());
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    assert!(Command::new("sh").args(["-c", &format!("kill -s {signal} {}", child.id())]).status().unwrap().success());
    child
}

#[test]
fn ctrl_c_and_kill_leave_the_old_plan() {
    let sandbox = compiled(&small("llama-f32"));
    write_large_model(&sandbox);
    for signal in ["INT", "TERM"] {
        assert_harmless(&sandbox, || {
            let output = signal_while_writing(&sandbox, signal).wait_with_output().unwrap();
            assert_refused(&output, &["plan.bin was not written", "interrupted"]);
        });
    }
    assert_harmless(&sandbox, || {
        assert_eq!(signal_while_writing(&sandbox, "KILL").wait().unwrap().signal(), Some(9));
        // Only a file system without unnamed files keeps the unfinished one.
        for name in listing(&sandbox).iter().filter(|name| name.ends_with(".part")) {
            assert!(!vttc_plan::is_plan(&sandbox.path(name)));
            fs::remove_file(sandbox.path(name)).unwrap();
        }
    });
}
