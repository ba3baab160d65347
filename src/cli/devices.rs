//! `vttc devices`

#[cfg(test)]
mod tests;

use std::io::Write;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use vttc_engine::Monitor;
use vttc_runtime::chip::{self, CardInfo, Chip, ChipError, Port, Topology};

use crate::device::{DeviceName, open_chips, ring};
use crate::selftest::{self, Check, Measurement, Outcome, Report};

#[derive(clap::Args)]
pub struct Arguments {
    /// Test what only silicon can confirm, the kernels against the host, and the speed of DRAM and barriers
    #[arg(long)]
    selftest: bool,
    /// What to test: sim, emu or tt:N, or the routes between cards as tt:0,1 [default: the first card]
    #[arg(long, requires = "selftest")]
    device: Option<DeviceName>,
    /// With sim or emu: test the routes between so many chips
    #[arg(long, value_name = "N", requires = "device", value_parser = super::arguments::chips())]
    chips: Option<u32>,
    /// Print JSON, such as to attach to a bug report
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Listing {
    name: String,
    available: bool,
    /// What it is, or why it is not available.
    description: String,
    cores: Option<usize>,
    banks: Option<usize>,
    celsius: Option<f32>,
    clock_mhz: Option<u32>,
    links: Vec<Joint>,
}

/// The Ethernet links from a card to another.
#[derive(Debug, PartialEq, Serialize)]
struct Joint {
    to: String,
    count: usize,
    /// The two are the chips of one p300.
    same_board: bool,
}

/// Those of each card, given its index and its ports.
fn joints(cards: &[usize], ports: &[Vec<Port>]) -> Vec<Vec<Joint>> {
    let links = chip::links(ports);
    let joint = |from: usize, to: usize| {
        let between: Vec<_> = links.iter().filter(|link| (link.from.0, link.to.0) == (from, to)).collect();
        let [own, far] = between.first()?.from.1.ends?;
        Some(Joint {
            to: DeviceName::Card(cards[to]).to_string(),
            count: between.len(),
            same_board: own.board == far.board,
        })
    };
    (0..cards.len()).map(|from| (0..cards.len()).filter_map(|to| joint(from, to)).collect()).collect()
}

#[derive(Serialize)]
struct Output<'a> {
    vttc: &'static str,
    devices: &'a [Listing],
    #[serde(skip_serializing_if = "Option::is_none")]
    selftest: Option<&'a Report>,
}

impl Listing {
    fn new(name: DeviceName, description: String) -> Listing {
        Listing { name: name.to_string(), available: true, description, ..Listing::default() }
    }

    fn chip(name: DeviceName, description: String, topology: &Topology) -> Listing {
        Listing { cores: Some(topology.cores()), banks: Some(topology.banks.len()), ..Listing::new(name, description) }
    }

    fn unavailable(name: DeviceName, error: ChipError) -> Listing {
        let why = error.to_string();
        Listing { available: false, ..Listing::new(name, why.trim_start_matches(&format!("{name}: ")).into()) }
    }

    fn card(index: usize, info: Result<CardInfo, ChipError>) -> Listing {
        let name = DeviceName::Card(index);
        let CardInfo { pci_address, driver_version, firmware_version, topology, sensors } = match info {
            Ok(info) => info,
            Err(error) => return Listing::unavailable(name, error),
        };
        let firmware = firmware_version.as_deref().unwrap_or("unknown");
        let description = format!("Blackhole at {pci_address}, driver {driver_version}, firmware {firmware}");
        Listing {
            celsius: sensors.map(|sensors| sensors.celsius),
            clock_mhz: sensors.map(|sensors| sensors.clock_mhz),
            ..Listing::chip(name, description, &topology)
        }
    }

    fn line(&self) -> String {
        let state = if self.available { "" } else { "not available: " };
        let facts = [
            self.cores.map(|cores| format!("; {cores} cores")),
            self.banks.map(|banks| format!(", {banks} DRAM banks")),
            self.celsius.map(|celsius| format!(", {celsius:.0} °C")),
            self.clock_mhz.map(|mhz| format!(", {mhz} MHz")),
        ];
        let links = self.links.iter().map(|Joint { to, count, same_board }| {
            let board = if *same_board { ", the other chip of its p300" } else { "" };
            format!("; {count} Ethernet link{} to {to}{board}", if *count == 1 { "" } else { "s" })
        });
        format!(
            "{:<5} {state}{}{}",
            self.name,
            self.description,
            facts.into_iter().flatten().chain(links).collect::<String>()
        )
    }
}

fn list(cards: Vec<(usize, Result<CardInfo, ChipError>)>) -> Vec<Listing> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let simulator = match chip::open_simulator(8) {
        Ok(chip) => {
            let description = format!("ttsim, from {}", chip::simulator_path().unwrap_or_default().display());
            Listing::chip(DeviceName::Simulator, description, chip.topology())
        }
        Err(error) => Listing::unavailable(DeviceName::Simulator, error),
    };
    let emulator = vttc_emulator::Emulator::new(vttc_emulator::Options::default());
    let mut all = vec![
        Listing::new(DeviceName::Host, format!("this machine's {} CPU; {threads} threads", std::env::consts::ARCH)),
        simulator,
        Listing::chip(DeviceName::Emulator(None), "vttc's emulator".into(), emulator.topology()),
    ];
    let indices: Vec<usize> = cards.iter().map(|&(index, _)| index).collect();
    // The line of a card that cannot be read says why.
    let ports: Vec<Vec<Port>> = indices.iter().map(|&index| chip::card_ports(index).unwrap_or_default()).collect();
    let cards = cards.into_iter().zip(joints(&indices, &ports));
    all.extend(cards.map(|((index, info), links)| Listing { links, ..Listing::card(index, info) }));
    all
}

pub fn run(arguments: Arguments, monitor: &dyn Monitor) -> Result<()> {
    let cards = chip::list_cards();
    let first_card = cards.first().map(|&(index, _)| DeviceName::Card(index));
    answer(
        &arguments,
        &list(cards),
        first_card,
        &|device, count| open_chips(device, count as usize, 8),
        &mut std::io::stdout(),
        monitor,
    )
}

type Opener<'a> = dyn Fn(DeviceName, u32) -> Result<Vec<Box<dyn Chip>>> + 'a;

fn answer(
    arguments: &Arguments,
    devices: &[Listing],
    first_card: Option<DeviceName>,
    open: &Opener,
    out: &mut dyn Write,
    monitor: &dyn Monitor,
) -> Result<()> {
    let report = match arguments.device.or(first_card) {
        _ if !arguments.selftest => None,
        Some(device) if arguments.json => Some(test(device, arguments.chips, open, &mut std::io::sink(), monitor)?),
        Some(device) => Some(test(device, arguments.chips, open, out, monitor)?),
        None => {
            bail!("there is no card to test; docs/card.md has the set-up. To test a model of one, add --device emu")
        }
    };
    if arguments.json {
        let output = Output { vttc: env!("CARGO_PKG_VERSION"), devices, selftest: report.as_ref() };
        writeln!(out, "{}", serde_json::to_string_pretty(&output)?)?;
    } else if let Some(report) = &report {
        report.measurements.iter().try_for_each(|measurement| writeln!(out, "{}", measurement_line(measurement)))?;
        let passed = report.checks.iter().filter(|check| check.outcome == Outcome::Passed).count();
        writeln!(out, "{passed} of {} checks passed on {}", report.checks.len(), report.device)?;
    } else {
        devices.iter().try_for_each(|device| writeln!(out, "{}", device.line()))?;
        if first_card.is_none() {
            writeln!(out, "No card: tt-kmd is not loaded, or found none. docs/card.md has the set-up.")?;
        }
    }
    ensure!(report.is_none_or(|report| report.passed), "the self-test failed; please report its output with --json");
    Ok(())
}

fn test(
    device: DeviceName,
    chips: Option<u32>,
    open: &Opener,
    out: &mut dyn Write,
    monitor: &dyn Monitor,
) -> Result<Report> {
    monitor.defer_interrupts();
    let chips = device.chips().or(chips).unwrap_or(1);
    let one = || match open(device, chips)?.pop() {
        Some(chip) => Ok(chip),
        None => bail!("the self-test compares a chip with the host; give --device sim, emu or tt:N"),
    };
    let mut tell = |check: &Check| {
        let word = match check.outcome {
            Outcome::Passed => "ok",
            Outcome::Failed => "FAILED",
            Outcome::Skipped => "skipped",
        };
        let why = check.why.as_ref().map_or(String::new(), |why| format!(": {why}"));
        writeln!(out, "{word:<8}{}{why}", check.name)
    };
    if chips == 1 {
        return selftest::run(device.to_string(), &one, &mut tell, monitor);
    }
    let open_ring = |route| ring(device, open(device, chips)?, route);
    selftest::routes::run(device.to_string(), (one()?, chips), &open_ring, &mut tell, monitor)
}

fn measurement_line(Measurement { name, unit, measured, emulated }: &Measurement) -> String {
    let measured = measured.map_or("not measured, as this is no card".into(), |x| format!("{x:.3} {unit} measured"));
    format!("{name}: {measured}; {emulated:.3} {unit} emulated")
}
