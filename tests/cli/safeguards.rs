//! Takes each kind of wait out of a plan's machine code, as a generator that forgot it would. The emulator must object.

use vttc_testkit::Config;

use crate::files::change_plan;
use crate::support::{Sandbox, ids};

pub const NOTHING: u32 = 0x13;

/// Runs of instructions, by how each starts. Those marked with `-` are taken out.
const WAITS: [(&str, &[&str]); 25] = [
    ("the barrier's release", &["-lw x2, 0(x0)", "-bne"]),
    ("the arrivals at the barrier", &["-lw x2, 32(x0)", "-bne"]),
    ("weights in the ring", &["-lw x2, 128(x0)", "-bltu"]),
    ("room in the ring", &["-lw x2, 144(x0)", "-bltu"]),
    ("the streamer's reads", &["-lw x2, -1472(x5)", "-bne"]),
    ("reads from DRAM", &["-lw x2, -1464(x5)", "-bne"]),
    ("reads from cores", &["-lw x2, -1464(x6)", "-bne"]),
    ("acknowledgements", &["-lw x2, -1532(x6)", "-bne"]),
    ("errands", &["-lw x2, 496(x0)", "-bne"]),
    ("a free initiator", &["-lw x2, 64(x6)", "-bne"]),
    ("Tensix", &["lui x2, 0xffe80", "-sw", "-lw"]),
    ("stores to L1", &["sw x0, 192(x0)", "-lw"]),
    ("the fence in a polling loop", &["-fence", "lw x2, 0(x0)"]),
    ("the fence after a barrier", &["lw x2, 0(x0)", "bne", "-fence"]),
    ("the fence after transfers", &["lw x2, -1532(x6)", "bne", "-fence"]),
    ("the fence after the packer", &["lw x2, 4(x2)", "andi", "-fence"]),
    ("a broadcast that follows the release", &["-lw x2, 4(x0)", "-bgeu", "lw", "beq", "jalr", "-jal"]),
    ("sums to scale", &["-semwait block=511 semaphores=2 condition=1"]),
    ("a free half of Dst", &["-semwait block=511 semaphores=2 condition=2"]),
    ("the other half's clearing", &["-semwait block=511 semaphores=4", "-semget"]),
    ("old code to leave the cache", &["-sw x2, 740(x3)"]),
    ("the fence after clearing that cache", &["sw x2, 740(x3)", "-fence"]),
    ("the answer that it is cleared", &["sw x2, 740(x3)", "fence", "-lw"]),
    ("new configuration", &["wrcfg", "-nop"]),
    ("a slow SFPU result", &["sfpmad", "-sfpnop"]),
];

/// The bits of a STALLWAIT, as it lies in the code.
const UNITS: [(&str, u32); 5] = [
    ("the scalar unit", 0x1 << 2),
    ("the unpackers", 0x6 << 2),
    ("the packer", 0x8 << 2),
    ("the matrix unit", 0x10 << 2),
    ("the SFPU", 0x800 << 2),
];

/// The lines of `dump --after code` that have an address.
pub fn instructions(listing: &str) -> Vec<(u32, &str)> {
    let lines = listing.lines().filter_map(|line| line.split_once("  "));
    lines.map(|(address, text)| (u32::from_str_radix(address, 16).unwrap(), text)).collect()
}

/// As [`change_plan`], for some words of the machine code.
pub fn change_code(sandbox: &Sandbox, addresses: &[u32], change: &dyn Fn(u32) -> u32) {
    change_plan(sandbox, |sections| {
        for address in addresses {
            let word = &mut sections.code.as_chunks_mut().0[(address - sections.manifest.image.base) as usize / 4];
            *word = change(u32::from_le_bytes(*word)).to_le_bytes();
        }
    });
}

#[test]
fn every_kind_of_wait_is_missed_when_it_is_gone() {
    // Each core's weights must be more than its ring holds.
    let sandbox = Sandbox::with_model(&Config { blocks: 1, feed_forward: 4096, ..Config::preset("llama-q4_k_m") });
    sandbox.ok("compile model.gguf -o plan.bin --ctx 64 --cores 2");
    let run = |plan: &str| sandbox.output(&format!("run {plan} --ids {} -n 2 --temperature 1 --device emu:1", ids(2)));
    assert!(run("plan.bin").status.success());

    let listing = sandbox.ok("dump plan.bin --after code");
    let code = instructions(&listing);
    let marked = |pattern: &[&str]| -> Vec<u32> {
        let runs = code.windows(pattern.len()).map(|run| run.iter().zip(pattern));
        let found =
            runs.filter(|run| run.clone().all(|(line, start)| line.1.starts_with(start.trim_start_matches('-'))));
        found.flatten().filter(|(_, start)| start.starts_with('-')).map(|(line, _)| line.0).collect()
    };
    let mut unnoticed = Vec::new();
    let mut try_without = |what: &'static str, addresses: Vec<u32>, change: &dyn Fn(u32) -> u32| {
        assert!(!addresses.is_empty(), "the code has no wait for {what}");
        change_code(&sandbox, &addresses, change);
        let report = String::from_utf8(run("changed.bin").stderr).unwrap();
        println!("{what}: {report}");
        if !(["race", "stale", "fence", "deadlock", "send register", "semaphore", "ZEROACC", "invalidated"]
            .iter()
            .any(|word| report.contains(word))
            && report.contains("command"))
        {
            unnoticed.push(what);
        }
    };
    for (what, pattern) in WAITS {
        try_without(what, marked(pattern), &|_| NOTHING);
    }
    for (what, bits) in UNITS {
        let rest = |word: u32| if word & !bits & 0xFFF << 2 == 0 { NOTHING } else { word & !bits };
        try_without(what, marked(&["-stallwait"]), &rest);
    }
    assert_eq!(unnoticed, [""; 0]);
}
