//! A card, through Tenstorrent's kernel driver tt-kmd.

mod banks;
mod board;
mod driver;
#[cfg(test)]
mod fake;
mod ioctl;
mod system;
#[cfg(test)]
mod tests;

use super::links::read_ports;
use super::pci::{Board, PciChip};
use super::telemetry::{Tag, Telemetry};
use super::windows::Windows;
use super::{Chip, ChipError, Port, Sensors, Topology};
use board::{CardBoard, SharedPage};
use driver::{Driver, dotted};
use system::{Linux, System};

const DEVICE_FOLDER: &str = "/dev/tenstorrent";
const ALL_COLUMNS: u32 = 0x3FFF;

/// What can be learnt about a card without taking it or touching a core.
#[derive(Clone, Debug, PartialEq)]
pub struct CardInfo {
    /// As `lspci -D` prints it.
    pub pci_address: String,
    pub driver_version: String,
    pub firmware_version: Option<String>,
    pub topology: Topology,
    pub sensors: Option<Sensors>,
}

/// Takes `/dev/tenstorrent/INDEX` for this process alone. The card comes parked, with every RISC-V held in reset and
/// the host memory zeroed. The RISC-Vs are held again when it is dropped.
pub fn open_card(index: usize) -> Result<Box<dyn Chip>, ChipError> {
    open(&Linux, index)
}

/// Takes several cards, which can then share host memory. If one cannot be had, none is kept.
pub fn open_cards(indices: &[usize]) -> Result<Vec<Box<dyn Chip>>, ChipError> {
    open_together(&Linux, indices)
}

/// A card's Ethernet ports, without taking the card.
pub fn card_ports(index: usize) -> Result<Vec<Port>, ChipError> {
    ports(&Linux, index)
}

/// Every card that the driver shows, by its index. It is empty if the driver is not loaded.
pub fn list_cards() -> Vec<(usize, Result<CardInfo, ChipError>)> {
    list(&Linux)
}

fn open(system: &dyn System, index: usize) -> Result<Box<dyn Chip>, ChipError> {
    start(Driver::open_exclusive(system, index)?, SharedPage::default())
}

/// No card is touched until all are ours.
fn open_together(system: &dyn System, indices: &[usize]) -> Result<Vec<Box<dyn Chip>>, ChipError> {
    let drivers: Vec<Driver> =
        indices.iter().map(|&index| Driver::open_exclusive(system, index)).collect::<Result<_, _>>()?;
    let shared = SharedPage::default();
    drivers.into_iter().map(|driver| start(driver, shared.clone())).collect()
}

fn start(driver: Driver, shared: SharedPage) -> Result<Box<dyn Chip>, ChipError> {
    let mut windows = Windows::new(CardBoard::new(driver)?.with_large_windows());
    windows.bars.shared = shared;
    let telemetry = Telemetry::find(&mut windows)?;
    let topology = read_topology(&mut windows, &telemetry)?;
    let host = windows.bars.driver.host_memory()?;
    // A card that nobody has open has its cores' clocks gated and its DRAM asleep.
    windows.bars.request_power(false)?;
    PciChip::start(windows, telemetry, topology, host)
}

fn list(system: &dyn System) -> Vec<(usize, Result<CardInfo, ChipError>)> {
    system.devices().into_iter().map(|index| (index, describe(system, index))).collect()
}

fn describe(system: &dyn System, index: usize) -> Result<CardInfo, ChipError> {
    let mut windows = Windows::new(CardBoard::new(Driver::open_shared(system, index)?)?);
    let telemetry = Telemetry::find(&mut windows)?;
    Ok(CardInfo {
        topology: read_topology(&mut windows, &telemetry)?,
        sensors: telemetry.sensors(&mut windows)?,
        firmware_version: telemetry.read(&mut windows, Tag::Firmware)?.map(|word| dotted(&word.to_be_bytes())),
        pci_address: windows.bars.driver.pci_address.clone(),
        driver_version: windows.bars.driver.version.clone(),
    })
}

fn ports(system: &dyn System, index: usize) -> Result<Vec<Port>, ChipError> {
    let mut windows = Windows::new(CardBoard::new(Driver::open_shared(system, index)?)?);
    let telemetry = Telemetry::find(&mut windows)?;
    // This refuses a card whose coordinates are not translated.
    read_topology(&mut windows, &telemetry)?;
    if !telemetry.has_ethernet(&mut windows)? {
        return Ok(Vec::new());
    }
    read_ports(true, &mut |tile, address| windows.read_register(tile, address.into()))
}

/// An access to a fused-off tile hangs the NoC and can reboot the host, so nothing here is guessed.
fn read_topology(windows: &mut Windows<CardBoard>, telemetry: &Telemetry) -> Result<Topology, ChipError> {
    let mut read = |tag| telemetry.read(windows, tag);
    let why = match (read(Tag::Columns)?, read(Tag::Banks)?, read(Tag::Translation)?) {
        (_, _, Some(0)) => "has the translation of NoC coordinates turned off".into(),
        (Some(columns), Some(banks), _) => {
            let (column_count, bank_count) = ((columns & ALL_COLUMNS).count_ones(), (banks as u8).count_ones());
            let ports = read(Tag::FirmwarePorts)?.unwrap_or(banks::USUAL_FIRMWARE_PORTS);
            // Translation can move any number of columns out of the way, but only one bank.
            if column_count == 0 || bank_count < 7 {
                format!(
                    "reports {column_count} columns of cores (mask {columns:#x}) and {bank_count} DRAM banks \
                     (mask {banks:#x}), where a p100 or p150 has 12 to 14 and 7 or 8"
                )
            } else if let Some(banks) = banks::arrange(banks as u8, ports) {
                return Ok(Topology { banks, ..Topology::new(column_count as usize, 0) });
            } else {
                format!("uses DRAM ports that do not exist ({ports:#x})")
            }
        }
        _ => "does not say which cores and DRAM banks work (telemetry tags 34 and 36)".into(),
    };
    Err(windows.bars.driver.refuse(format!("the card's firmware {why}. Update it with tt-flash")))
}
