//! An input is a graph as text. One that parses must print as text that parses to the same, and be verified or refused.
#![no_main]

use vttc_ir::Graph;

const EVERY_OP: &str = include_str!("../../ir/tests/ir/every-op.txt");

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    (2..=30).step_by(4).map(|lines| EVERY_OP.split_inclusive('\n').take(lines).collect::<String>().into_bytes())
}

libfuzzer_sys::fuzz_target!(init: vttc_fuzz::seed("graph", seeds()), |text: &str| {
    if let Ok(graph) = text.parse::<Graph>() {
        // Compared as text, since a constant may be NaN.
        let printed = graph.to_string();
        assert_eq!(printed.parse::<Graph>().unwrap().to_string(), printed);
        _ = vttc_ir::verify(&graph).map_err(|violations| violations.to_string());
    }
});
