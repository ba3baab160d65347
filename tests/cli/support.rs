//! Runs the command in a folder of its own.

use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use vttc_emulator::{Emulator, Options};
use vttc_runtime::chip::{self, Chip};
use vttc_testkit::Config;

pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Sandbox {
        Sandbox(tempfile::tempdir().unwrap())
    }

    /// With one of the testkit's presets as `model.gguf`.
    pub fn with_preset(name: &str) -> Sandbox {
        Sandbox::with_model(&Config::preset(name))
    }

    pub fn with_model(config: &Config) -> Sandbox {
        let sandbox = Sandbox::new();
        std::fs::write(sandbox.path("model.gguf"), config.gguf().to_bytes()).unwrap();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The arguments are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_vttc"));
        command.current_dir(self.0.path()).args(arguments.split_whitespace());
        command
    }

    pub fn output(&self, arguments: &str) -> Output {
        self.command(arguments).output().unwrap()
    }

    /// Standard output of a run that must succeed.
    pub fn ok(&self, arguments: &str) -> String {
        let output = self.output(arguments);
        assert!(output.status.success(), "vttc {arguments}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{arguments} --json"))).unwrap()
    }
}

/// The ids 1 to `count`, as `--ids` takes them.
pub fn ids(count: u32) -> String {
    (1..=count).map(|id| (id * 37 % 500).to_string()).collect::<Vec<_>>().join(",")
}

/// What runs machine code in a test: `sim`, or else `emu`, with a notice that ttsim is missing.
pub fn chip_name() -> &'static str {
    name_of_chips(1)
}

/// The same for a plan of so many chips.
pub fn name_of_chips(count: usize) -> &'static str {
    let library = |one: PathBuf| if count == 1 { one } else { one.with_file_name(format!("libttsim_bh_x{count}.so")) };
    if chip::simulator_path().is_some_and(|path| library(path).exists()) {
        return "sim";
    }
    vttc_testkit::not_run_on(&if count == 1 { "ttsim".into() } else { format!("ttsim of {count} chips") });
    "emu"
}

/// The same, with all eight banks.
pub fn chip() -> Box<dyn Chip> {
    if chip_name() == "sim" { chip::open_simulator(8).unwrap() } else { Box::new(Emulator::new(Options::default())) }
}
