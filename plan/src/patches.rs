//! The totals of a wide product, where its workers leave them.
//!
//! A *patch* is the f32 results of one band for one panel. A step's patches are numbered band by band, and each worker has a run
//! of them at the start of its record. A row of a patch is 16 outputs of one token, which is half a band or a *group*.

use serde::{Deserialize, Serialize};

use crate::activations::{OCTET, PANEL};
use crate::tile::BAND_ROWS;

pub const ROW_BYTES: u32 = 64;
pub const PATCH_BYTES: u32 = 4 * PANEL * BAND_ROWS as u32;

/// Each so many workers share the patches of so many bands evenly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Team {
    pub bands: u32,
    pub workers: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Patches {
    /// The first worker's. The others follow.
    pub first_record: u32,
    pub team: Team,
    /// A patch has so many tokens of the first group, then of the second, and so on. Each octet has its even tokens first.
    pub run: u32,
}

impl Patches {
    /// Within these limits, the arithmetic on any band below 2^16 stays within 32 bits.
    pub fn is_sound(self) -> bool {
        let Team { bands, workers } = self.team;
        self.first_record < 1 << 16
            && (1..1 << 16).contains(&bands)
            && (1..1 << 10).contains(&workers)
            && self.run.is_multiple_of(OCTET)
            && PANEL.is_multiple_of(self.run)
    }

    /// The record that has a patch of a step with so many panels, and where the patch starts in it.
    #[inline]
    pub fn locate(self, band: u32, panel: u32, panels: u32) -> [u32; 2] {
        let (patch, of_team) = (band * panels + panel, self.team.bands * panels);
        let worker = ((patch + 1) * self.team.workers - 1) / of_team;
        [self.first_record + worker, (patch - worker * of_team / self.team.workers).saturating_mul(PATCH_BYTES)]
    }

    /// Where a patch has the row of a token of the step.
    #[inline]
    pub fn row_offset(self, token: u32, group: u32) -> u32 {
        let (token, run) = (token % PANEL, self.run);
        ROW_BYTES * ((token / run + group) * run + token / OCTET * OCTET + token % 2 * 4 + token % OCTET / 2)
    }
}
