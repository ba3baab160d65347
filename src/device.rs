//! The devices by name.

use std::sync::Arc;

use anyhow::{Result, ensure};
use vttc_emulator::{Cluster, Emulator, Options};
use vttc_engine::{Amount, Monitor};
use vttc_plan::CheckedPlan;
use vttc_runtime::chip::{self, Chip};
use vttc_runtime::{Device, Engine, HostOptions, Ring, Route};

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
    /// The first so many of these.
    Cards(usize, [usize; 4]),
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
            ("tt", indices) if indices.contains(',') => return several_cards(indices),
            ("tt", index) => index.parse().ok().map(DeviceName::Card),
            _ => None,
        };
        name.ok_or_else(|| "the devices are host, host:portable, sim, emu, emu:SEED (hostile), tt:N and tt:N,M".into())
    }
}

fn several_cards(text: &str) -> Result<DeviceName, String> {
    let given: Vec<usize> = text.split(',').map_while(|index| index.trim().parse().ok()).collect();
    let distinct = (0..given.len()).filter(|&at| !given[..at].contains(&given[at])).count();
    if !matches!(distinct, 2 | 4) || distinct != text.split(',').count() {
        return Err("give two or four different cards, such as tt:0,1 or tt:0,1,2,3".into());
    }
    Ok(DeviceName::Cards(distinct, std::array::from_fn(|at| given.get(at).copied().unwrap_or(0))))
}

impl DeviceName {
    /// How many chips it names. The other devices have as many as a plan needs.
    pub fn chips(self) -> Option<u32> {
        match self {
            DeviceName::Card(_) => Some(1),
            DeviceName::Cards(count, _) => Some(count as u32),
            _ => None,
        }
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
            DeviceName::Cards(count, indices) => {
                write!(f, "tt:{}", indices[..*count].iter().map(usize::to_string).collect::<Vec<_>>().join(","))
            }
        }
    }
}

/// None for the host. A model of the chip gets this many chips and banks, and a card's name says how many it has.
pub fn open_chips(name: DeviceName, count: usize, banks: usize) -> Result<Vec<Box<dyn Chip>>> {
    Ok(match name {
        DeviceName::Host | DeviceName::PortableHost => Vec::new(),
        DeviceName::Simulator => chip::open_simulators(count, banks)?,
        DeviceName::Emulator(hostile_seed) => {
            let options = Options { banks, hostile_seed, ..Options::default() };
            if count == 1 { vec![Box::new(Emulator::new(options))] } else { Cluster::ring(options, count).chips() }
        }
        DeviceName::Card(index) => vec![chip::open_card(index)?],
        DeviceName::Cards(count, indices) => chip::open_cards(&indices[..count])?,
    })
}

/// For the chips of a device, in the order in which they were opened.
pub fn ring(name: DeviceName, chips: Vec<Box<dyn Chip>>, route: Route) -> Result<Ring> {
    let label = |at: usize| match name {
        DeviceName::Cards(_, indices) => DeviceName::Card(indices[at]).to_string(),
        _ => format!("chip {at}"),
    };
    Ok(Ring::new((0..).map(label).zip(chips).collect(), route)?)
}

pub fn load(
    plan: Arc<CheckedPlan>,
    &crate::Device { name, threads, route }: &crate::Device,
    monitor: &dyn Monitor,
) -> Result<Engine> {
    ensure!(threads <= MAX_THREADS.into(), "the host device takes at most {MAX_THREADS} threads");
    let wanted = plan.manifest().chips as usize;
    if let Some(given) = name.chips().map(|count| count as usize).filter(|&given| given != wanted) {
        return Err(vttc_runtime::Error::ChipCount { wanted, given }.into());
    }
    monitor.defer_interrupts();
    let mut chips = open_chips(name, wanted, plan.manifest().target.banks() as usize)?;
    let ring = if chips.len() > 1 { Some(ring(name, std::mem::take(&mut chips), route)?) } else { None };
    if let Some(ring) = ring.as_ref().filter(|ring| ring.lacks_a_link()) {
        monitor.note(format_args!("the chips exchange values {ring}"));
    }
    let advance = monitor.progress("loading", Amount::Bytes(plan.data().map_or(0, |data| data.len() as u64)));
    let mut progress = |bytes: u64| {
        advance(bytes);
        monitor.check().map_err(|_| vttc_runtime::Error::Interrupted)
    };
    let mut host = HostOptions::default();
    (host.threads, host.portable) = (threads, name == DeviceName::PortableHost);
    Ok(match ring {
        Some(ring) => Engine::load_on_ring(plan, ring, &mut progress)?,
        None => Engine::load(plan, chips.pop().map_or(Device::Host(host), Device::Chip), &mut progress)?,
    })
}
