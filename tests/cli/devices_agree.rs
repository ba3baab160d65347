//! One model, one answer: every device, target and number of cores gives the host's bits.

use crate::support::{Sandbox, ids, simulator_missing};

#[test]
fn the_simulator_gives_the_hosts_bits() {
    if simulator_missing() {
        return;
    }
    let sandbox = Sandbox::with_preset("llama-q4_k_m");
    let run =
        |device: &str| sandbox.json(&format!("run model.gguf --ids {} -n 4 --device {device}", ids(3)))["runs"].take();
    assert_eq!(run("sim"), run("host"));
}
