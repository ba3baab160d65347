//! The devices by name.

use std::sync::Arc;

use anyhow::{Result, ensure};
use vttc_emulator::{Emulator, Options};
use vttc_engine::{Amount, Monitor};
use vttc_plan::CheckedPlan;
use vttc_runtime::chip::{self, Chip};
use vttc_runtime::{Device, Engine, HostOptions};

pub const MAX_THREADS: u16 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceName {
    Host,
    /// The host with no hand-written vector code.
    PortableHost,
    Simulator,
    /// Hostile if it has a seed.
    Emulator(Option<u64>),
    Card(usize),
}

impl std::str::FromStr for DeviceName {
    type Err = String;

    fn from_str(text: &str) -> Result<DeviceName, String> {
        let text = text.trim().to_ascii_lowercase();
        let name = match text.split_once(':').unwrap_or((&text, "")) {
            ("host", "") => Some(DeviceName::Host),
            ("host", "portable") => Some(DeviceName::PortableHost),
            ("sim", "") => Some(DeviceName::Simulator),
            ("emu", "") => Some(DeviceName::Emulator(None)),
            ("emu", seed) => seed.parse().ok().map(|seed| DeviceName::Emulator(Some(seed))),
            ("tt", index) => index.parse().ok().map(DeviceName::Card),
            _ => None,
        };
        name.ok_or_else(|| "the devices are host, host:portable, sim, emu, emu:SEED (hostile) and tt:N".into())
    }
}

impl std::fmt::Display for DeviceName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            DeviceName::Host => write!(f, "host"),
            DeviceName::PortableHost => write!(f, "host:portable"),
            DeviceName::Simulator => write!(f, "sim"),
            DeviceName::Emulator(None) => write!(f, "emu"),
            DeviceName::Emulator(Some(seed)) => write!(f, "emu:{seed}"),
            DeviceName::Card(index) => write!(f, "tt:{index}"),
        }
    }
}

/// `None` for the host. A model of the chip gets this many banks.
pub fn open_chip(name: DeviceName, banks: usize) -> Result<Option<Box<dyn Chip>>> {
    Ok(match name {
        DeviceName::Host | DeviceName::PortableHost => None,
        DeviceName::Simulator => Some(chip::open_simulator(banks)?),
        DeviceName::Emulator(hostile_seed) => {
            Some(Box::new(Emulator::new(Options { banks, hostile_seed, ..Options::default() })))
        }
        DeviceName::Card(index) => Some(chip::open_card(index)?),
    })
}

/// `threads` is for the host, and 0 means one for each CPU core.
pub fn load(plan: Arc<CheckedPlan>, name: DeviceName, threads: usize, monitor: &dyn Monitor) -> Result<Engine> {
    ensure!(threads <= MAX_THREADS.into(), "the host device takes at most {MAX_THREADS} threads");
    monitor.defer_interrupts();
    let device = match open_chip(name, plan.manifest().target.banks() as usize)? {
        Some(chip) => Device::Chip(chip),
        None => {
            let mut options = HostOptions::default();
            (options.threads, options.portable) = (threads, name == DeviceName::PortableHost);
            Device::Host(options)
        }
    };
    let advance = monitor.progress("loading", Amount::Bytes(plan.data().map_or(0, |data| data.len() as u64)));
    let mut progress = |bytes: u64| {
        advance(bytes);
        monitor.check().map_err(|_| vttc_runtime::Error::Interrupted)
    };
    Ok(Engine::load(plan, device, &mut progress)?)
}
