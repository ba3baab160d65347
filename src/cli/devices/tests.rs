//! The self-test on chips that are faulty, which no device name gives.

use std::cell::Cell;
use std::time::Duration;

use vttc_emulator::{Emulator, Options};
use vttc_runtime::chip::Tile;

use super::*;

const SOFT_RESET: u64 = 0xFFB1_21B0;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    /// BFP4's minus zero is taken for zero.
    PlainUnpacker,
    /// The second half of a bank shows the first.
    SmallBanks,
    /// A bit flips where the loader does not look.
    WeakDram,
    NoCoreStarts,
}

struct Faulty(Emulator, Option<Fault>, u64);

impl Faulty {
    fn address(&self, tile: Tile, address: u64) -> u64 {
        if self.1 == Some(Fault::SmallBanks) && tile.x >= 17 && address >> 31 == 1 { 0 } else { address }
    }
}

impl Chip for Faulty {
    fn topology(&self) -> &Topology {
        self.0.topology()
    }

    fn write(&mut self, tile: Tile, address: u64, bytes: &[u8]) -> Result<(), ChipError> {
        let mut bytes = bytes.to_vec();
        match self.1 {
            Some(Fault::PlainUnpacker) => bytes.iter_mut().filter(|byte| **byte == 0x98).for_each(|byte| *byte = 0x90),
            Some(Fault::WeakDram) if tile.x >= 17 && bytes.len() > 256 => bytes[100] ^= 1,
            Some(Fault::NoCoreStarts) if address == SOFT_RESET => return Ok(()),
            _ => {}
        }
        self.0.write(tile, self.address(tile, address), &bytes)
    }

    fn read(&mut self, tile: Tile, address: u64, bytes: &mut [u8]) -> Result<(), ChipError> {
        self.0.read(tile, self.address(tile, address), bytes)
    }

    fn host_address(&self) -> u64 {
        self.0.host_address()
    }

    fn read_host(&mut self, offset: usize, bytes: &mut [u8]) -> Result<(), ChipError> {
        self.0.read_host(offset, bytes)
    }

    fn write_host(&mut self, offset: usize, bytes: &[u8]) -> Result<(), ChipError> {
        self.0.write_host(offset, bytes)
    }

    fn advance(&mut self) -> Result<u64, ChipError> {
        if self.1 != Some(Fault::NoCoreStarts) {
            return self.0.advance();
        }
        // A card's clock runs on while its cores do nothing.
        std::thread::sleep(Duration::from_millis(10));
        self.2 += 13_500_000;
        Ok(self.2)
    }
}

/// What a failing self-test prints. The chip is opened anew after each failure, and then has the next fault.
fn failure(faults: &[Fault], json: bool) -> String {
    let (openings, mut out) = (Cell::new(0), Vec::new());
    let open = |_, _| {
        let fault = faults.get(openings.replace(openings.get() + 1)).copied();
        Ok(vec![Box::new(Faulty(Emulator::new(Options::default()), fault, 0)) as Box<dyn Chip>])
    };
    let arguments = Arguments { selftest: true, device: None, chips: None, json };
    let error = answer(&arguments, &[], Some(DeviceName::Card(0)), &open, &mut out, &vttc_engine::Silent).unwrap_err();
    assert_eq!(error.to_string(), "the self-test failed; please report its output with --json");
    String::from_utf8(out).unwrap()
}

#[test]
fn each_fault_fails_its_own_check_and_the_rest_still_run() {
    let text = failure(&[Fault::PlainUnpacker, Fault::SmallBanks, Fault::WeakDram], false);
    let lines: Vec<&str> = text.lines().collect();
    let causes = [
        ["BFP4 code 8 as 0, not -8", "--no-minus-zero"],
        ["its own memory", "other bytes came back from 0x0 of (17, 14)"],
        ["sums are exact", "differs from the host in"],
    ];
    for (line, parts) in lines.iter().zip(causes) {
        assert!(line.starts_with("FAILED") && parts.iter().all(|part| line.contains(part)), "{line}");
    }
    let passed = lines.iter().filter(|line| line.starts_with("ok")).count();
    assert_eq!(lines[lines.len() - 1], format!("{passed} of {} checks passed on tt:0", passed + 3), "{text}");
}

#[test]
fn a_chip_that_keeps_hanging_has_the_rest_skipped_and_still_gives_its_json() {
    let output: serde_json::Value = serde_json::from_str(&failure(&[Fault::NoCoreStarts; 3], true)).unwrap();
    let checks = output["selftest"]["checks"].as_array().unwrap();
    let outcomes: Vec<&str> = checks.iter().map(|check| check["outcome"].as_str().unwrap()).collect();
    assert_eq!(outcomes[..5], ["failed", "passed", "failed", "failed", "skipped"]);
    assert!(outcomes[5..].iter().all(|&outcome| outcome == "skipped"), "{outcomes:?}");
    assert!(checks[2]["why"].as_str().unwrap().contains("stuck in command 0"), "{}", checks[2]);
    assert_eq!(output["selftest"]["passed"], false);
}

fn lines_of(mut chips: Vec<Box<dyn Chip>>) -> Vec<String> {
    let ports: Vec<_> = chips.iter_mut().map(|chip| chip::ports(&mut **chip).unwrap()).collect();
    let all = joints(&[4, 5, 6, 7][..ports.len()], &ports).into_iter();
    all.map(|links| Listing { links, ..Listing::new(DeviceName::Card(0), "a card".into()) }.line()).collect()
}

#[test]
fn the_list_has_each_card_s_links_and_knows_a_p300() {
    let lines = lines_of(vttc_emulator::Cluster::ring(Options::default(), 4).chips());
    assert_eq!(lines[1], "tt:0  a card; 2 Ethernet links to tt:4; 2 Ethernet links to tt:7");
    let Ok(p300) = chip::open_simulators(2, 8) else { return vttc_testkit::not_run_on("ttsim of two chips") };
    assert_eq!(lines_of(p300)[0], "tt:0  a card; 2 Ethernet links to tt:5, the other chip of its p300");
}
