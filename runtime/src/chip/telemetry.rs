//! The table of readings that the management firmware keeps in the ARC tile. The layout is from tt-kmd's
//! `blackhole.c`, and the tags from its `telemetry.h` and the firmware's.

use std::collections::HashMap;
use std::ops::Range;

use super::windows::{Bars, Windows};
use super::{ChipError, Sensors, Tile};

pub(super) const ARC: Tile = Tile { x: 8, y: 0 };
/// Holds the table's address, so a living chip never shows all ones here.
pub(super) const TABLE_POINTER: u64 = 0x8003_0434;
const VALUES_POINTER: u64 = 0x8003_0430;
const ARC_MEMORY: Range<u64> = 0x1000_0000..0x1008_0000;
/// Firmware has fewer than a hundred tags. A count far beyond that is rubbish.
const MOST_TAGS: u32 = 1024;

#[derive(Clone, Copy)]
pub(super) enum Tag {
    Temperature = 11,
    Clock = 14,
    Firmware = 28,
    Columns = 34,
    Ethernet = 35,
    Banks = 36,
    Translation = 40,
    ChipIdHigh = 61,
    ChipIdLow = 62,
    FirmwarePorts = 72,
}

/// Where each tag's value is.
pub(super) struct Telemetry(HashMap<u16, u64>);

impl Telemetry {
    pub(super) fn find(windows: &mut Windows<impl Bars>) -> Result<Telemetry, ChipError> {
        let mut word = |address| windows.read_register(ARC, address);
        let (table, values) = (u64::from(word(TABLE_POINTER)?), u64::from(word(VALUES_POINTER)?));
        let holds =
            |at: u64, bytes: u64| at.is_multiple_of(4) && at >= ARC_MEMORY.start && at + bytes <= ARC_MEMORY.end;
        let unreadable = || {
            ChipError::Unavailable(format!(
                "the chip's firmware has no readable telemetry (table at {table:#x}, values at {values:#x}). \
                 Reset the card with `tt-smi -r`; if that does not help, update its firmware with tt-flash"
            ))
        };
        if !holds(table, 8) || !holds(values, 4) {
            return Err(unreadable());
        }
        let major = word(table)? >> 16 & 0xFF;
        if major > 1 {
            return Err(ChipError::Unavailable(format!(
                "the chip's firmware has telemetry of version {major}, and vttc reads only up to 1. Update vttc"
            )));
        }
        let count = word(table + 4)?;
        if count > MOST_TAGS || !holds(table + 8, 4 * u64::from(count)) {
            return Err(unreadable());
        }
        let mut places = HashMap::new();
        for number in 0..u64::from(count) {
            let entry = word(table + 8 + 4 * number)?;
            let place = values + 4 * u64::from(entry >> 16);
            if holds(place, 4) {
                places.insert(entry as u16, place);
            }
        }
        Ok(Telemetry(places))
    }

    /// `None` if this firmware lacks the tag.
    pub(super) fn read(&self, windows: &mut Windows<impl Bars>, tag: Tag) -> Result<Option<u32>, ChipError> {
        self.0.get(&(tag as u16)).map(|&place| windows.read_register(ARC, place)).transpose()
    }

    /// Each chip has an id fused into it, and ttsim numbers its own from 1.
    pub(super) fn is_ttsims(&self, windows: &mut Windows<impl Bars>) -> Result<bool, ChipError> {
        Ok(matches!(
            (self.read(windows, Tag::ChipIdHigh)?, self.read(windows, Tag::ChipIdLow)?),
            (Some(0), Some(1..=4))
        ))
    }

    /// Whether all the Ethernet tiles that have coordinates work.
    pub(super) fn has_ethernet(&self, windows: &mut Windows<impl Bars>) -> Result<bool, ChipError> {
        let working = self.read(windows, Tag::Ethernet)?.map_or(0, u32::count_ones);
        Ok(working as usize >= vttc_isa::ethernet::COLUMNS.len())
    }

    pub(super) fn sensors(&self, windows: &mut Windows<impl Bars>) -> Result<Option<Sensors>, ChipError> {
        let readings = self.read(windows, Tag::Temperature)?.zip(self.read(windows, Tag::Clock)?);
        // The temperature has 16 bits of fraction.
        Ok(readings.map(|(heat, clock_mhz)| Sensors { celsius: heat.cast_signed() as f32 / 65536.0, clock_mhz }))
    }
}
