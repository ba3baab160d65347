//! Takes each wait out of the exchanges' machine code in turn. The emulator must object, on one route or the other.

use vttc_ir::Encoding;
use vttc_testkit::Config;

use crate::safeguards::{NOTHING, change_code, instructions};
use crate::support::{Sandbox, ids};

/// Runs of instructions, by how each starts. Their branches are taken out.
const WAITS: [(&str, &[&str]); 6] = [
    ("the barrier", &["lw x2, 0(x0)", "bne"]),
    ("transfers within the chip", &["lw x2, -1464(x6)", "bne", "lw x2, -1532(x6)", "bne"]),
    ("a request to a link or the host", &["lw x2, -1444(x5)", "bne"]),
    ("a turn on the link", &["fence", "lw", "beq"]),
    ("the link's queue", &["lui x3, 0x10", "and ", "bne"]),
    ("a flag, or unfinished writes", &["lw", "andi", "bne"]),
];

#[test]
#[ignore = "takes minutes"]
fn every_wait_of_an_exchange_is_missed_when_it_is_gone() {
    let config =
        Config { blocks: 1, hidden: 64, feed_forward: 2048, heads: 2, head_dim: 32, ..Config::preset("llama-f32") };
    let sandbox = Sandbox::with_model(&Config { kv_heads: 2, ..config }.with_encoding(Encoding::Q4_0));
    sandbox.ok("compile model.gguf -o plan.bin --ctx 64 --cores 4 --chips 2");
    let is_reported = |plan: &str| {
        ["ethernet", "host"].iter().any(|route| {
            let output = sandbox.output(&format!("run {plan} --ids {} -n 2 --device emu:1 --route {route}", ids(16)));
            String::from_utf8_lossy(&output.stderr).contains("the device failed")
        })
    };
    assert!(!is_reported("plan.bin"));

    let listing = sandbox.ok("dump plan.bin --after code");
    let (mut found, mut unnoticed) = ([0; WAITS.len()], Vec::new());
    for routine in listing.split("\nexchange:\n").skip(1) {
        let code = instructions(routine.split(":\n").next().unwrap());
        for ((what, pattern), found) in WAITS.into_iter().zip(&mut found) {
            let runs = code.windows(pattern.len());
            for run in runs.filter(|run| run.iter().zip(pattern).all(|(line, start)| line.1.starts_with(start))) {
                let branches: Vec<u32> = run.iter().filter(|line| line.1.starts_with('b')).map(|line| line.0).collect();
                change_code(&sandbox, &branches, &|_| NOTHING);
                *found += 1;
                unnoticed.extend((!is_reported("changed.bin")).then(|| format!("{what} at {:#x}", run[0].0)));
            }
        }
    }
    assert!(unnoticed.is_empty() && !found.contains(&0), "of {found:?}, these went unnoticed: {unnoticed:#?}");
}
