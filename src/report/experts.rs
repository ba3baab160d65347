//! What a mixture's experts take.

use std::collections::BTreeSet;

use serde::Serialize;
use vttc_plan::experts::ExpertProduct;
use vttc_plan::{BufferId, Manifest, Work};

use super::total;

#[derive(Serialize)]
pub struct Experts {
    /// In a layer, without shared ones.
    pub count: u32,
    /// By a token.
    pub chosen: u32,
    /// Of DRAM.
    pub bytes: u64,
    #[serde(skip)]
    pub buffers: BTreeSet<BufferId>,
}

impl Experts {
    pub fn of(manifest: &Manifest) -> Option<Experts> {
        // Latent attention runs as a mixture in which a token chooses all.
        let products = manifest.commands().filter_map(|command| match command.work {
            Work::ExpertProduct(ExpertProduct { mixture, .. }) if mixture.chosen < mixture.experts => {
                Some((mixture, command.operands.get(ExpertProduct::WEIGHTS)?.buffer))
            }
            _ => None,
        });
        let (mixtures, buffers): (Vec<_>, BTreeSet<_>) = products.unzip();
        let bytes = total(buffers.iter().map(|&id| manifest.buffer(id).bytes())).saturating_mul(manifest.chips.into());
        mixtures.first().map(|mixture| Experts { count: mixture.experts, chosen: mixture.chosen, bytes, buffers })
    }
}
