//! Takes each wait out of the exchanges' machine code in turn. The emulator must object, on one route or the other.

use std::collections::BTreeMap;

use vttc_ir::Encoding;
use vttc_testkit::Config;

use crate::safeguards::{NOTHING, change_code, instructions};
use crate::support::{Sandbox, ids};

/// These end early, so even one look at their counts would prove that they are done. Their loads are taken out too.
const OWN_TRANSFERS: &str = "transfers without errands";

/// Runs of instructions, by how each starts. Their branches are taken out.
const WAITS: [(&str, &[&str]); 8] = [
    (OWN_TRANSFERS, &["lw x2, -1464(x6)", "bne", "lw x2, -1532(x6)", "bne"]),
    ("the barrier", &["lw x2, 0(x0)", "bne"]),
    (
        "transfers within the chip",
        &["lw x2, 496(x0)", "bne", "lw", "bne", "lw x2, -1464(x6)", "bne", "lw x2, -1532(x6)", "bne"],
    ),
    ("a request to a link or the host", &["lw x2, -1444(x5)", "bne"]),
    ("a request to the link's queue", &["lw x2, -1444(x6)", "bne"]),
    ("a turn on the link", &["fence", "lw", "beq"]),
    ("the link's queue", &["lui x3, 0x10", "and ", "bne"]),
    ("a flag, or unfinished writes", &["lw", "andi", "bne"]),
];

#[test]
fn every_wait_of_an_exchange_is_missed_when_it_is_gone() {
    // The couriers must pass messages on, and have so many that they take turns. With fewer cores they would come late.
    let config = Config { blocks: 1, hidden: 64, feed_forward: 4096, head_dim: 32, ..Config::preset("llama-f32") };
    let sandbox = Sandbox::with_model(&Config { kv_heads: 4, ..config }.with_encoding(Encoding::Q4_0));
    sandbox.ok("compile model.gguf -o plan.bin --ctx 64 --cores 8 --chips 4");
    // Whether a missing wait does harm depends on the delays that a seed draws.
    let is_reported = |plan: &str| {
        [(1, "ethernet"), (1, "host"), (2, "ethernet"), (3, "ethernet")].iter().any(|(seed, route)| {
            let output =
                sandbox.output(&format!("run {plan} --ids {} -n 1 --device emu:{seed} --route {route}", ids(20)));
            String::from_utf8_lossy(&output.stderr).contains("the device failed")
        })
    };
    assert!(!is_reported("plan.bin"));

    // The routines of one name are made by the same code, so the nth wait of a kind is the same one in each.
    let (listing, mut waits) = (sandbox.ok("dump plan.bin --after code"), BTreeMap::<_, Vec<u32>>::new());
    for name in ["exchange", "hand over"] {
        for routine in listing.split(&format!("\n{name}:\n")).skip(1) {
            let code = instructions(routine.split(":\n").next().unwrap());
            for (what, pattern) in WAITS {
                let is_wait =
                    |run: &&[(u32, &str)]| run.iter().zip(pattern).all(|(line, start)| line.1.starts_with(start));
                for (number, run) in code.windows(pattern.len()).filter(is_wait).enumerate() {
                    let gone = run.iter().filter(|line| line.1.starts_with('b') || what == OWN_TRANSFERS);
                    waits.entry((name, what, number)).or_default().extend(gone.map(|line| line.0));
                }
            }
        }
    }
    assert!(WAITS.iter().all(|&(what, _)| waits.contains_key(&("exchange", what, 0))), "{waits:?}");
    // The leader hands over alone, and what it has itself written. So no other core could be late for these.
    let is_for_others = |what| ["the barrier", "a turn on the link", "a request to the link's queue"].contains(&what);
    waits.retain(|&(name, what, _), _| name == "exchange" || !is_for_others(what));
    // An exchange has those within its longer waits. The hand-over's third is its last, which the walker repeats.
    waits.retain(|&(name, what, number), _| what != OWN_TRANSFERS || name == "hand over" && number < 2);
    assert!(waits.keys().any(|&(name, ..)| name == "hand over"), "{waits:?}");
    waits.retain(|_, branches| {
        change_code(&sandbox, branches, &|_| NOTHING);
        !is_reported("changed.bin")
    });
    assert!(waits.is_empty(), "these went unnoticed: {waits:x?}");
}
