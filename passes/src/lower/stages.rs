//! How wide products of the same x share out stages, workers and L1, by the clocks that each way would take.

use std::ops::Range;

use vttc_kernels::ops::product::Product;
use vttc_kernels::ops::product::wide::{Feeders, Share, low_block_bytes};
use vttc_plan::abi::TOP_PANELS;
use vttc_plan::patches::PATCH_BYTES;

/// A worker always gets room for so many. If L1 has none, the step must be narrower, since many rounds would cost more.
const LEAST_PATCHES: u32 = 24;

/// For its barrier, and to start its workers.
const STAGE_CLOCKS: u64 = 5000;

/// The cores that a stage's products have.
#[derive(Clone, Copy)]
pub(super) struct Crew {
    pub feeders: Feeders,
    /// The first worker.
    pub first: u32,
    pub cores: u32,
}

impl Crew {
    pub fn whole(feeders: Feeders, cores: u32) -> Crew {
        Crew { feeders, first: 0, cores }
    }

    pub fn workers(self) -> Range<u32> {
        self.first..self.feeders.workers(self.cores)
    }
}

pub(super) struct Stage {
    pub crew: Crew,
    /// Those of each product.
    pub workers: Vec<Range<u32>>,
    pub lap_panels: u32,
    pub rounds: u32,
    /// The most patches of a worker.
    pub room: u32,
    pub clocks: u64,
}

/// How many fit these bytes, beside the blocks of such laps.
pub(super) fn patches_in(free: u32, lap_panels: u32) -> u32 {
    free.saturating_sub(low_block_bytes(lap_panels)) / PATCH_BYTES
}

impl Stage {
    /// Each next worker goes to the product that would finish last. `None` if there are too few.
    pub fn new(products: &[Product], crew: Crew, lap_panels: u32, most_patches: u32) -> Option<Stage> {
        let spare = crew.workers().len().checked_sub(products.len())?;
        let share = |index: usize, shares: u32| products[index].share(lap_panels, shares, most_patches);
        let (mut own, mut clocks) =
            (vec![1; products.len()], Vec::from_iter((0..products.len()).map(|it| share(it, 1).clocks)));
        for _ in 0..spare {
            let slowest = (0..products.len()).max_by_key(|&index| clocks[index])?;
            own[slowest] += 1;
            clocks[slowest] = share(slowest, own[slowest]).clocks;
        }
        let most = |rounds: u32, of: fn(Share) -> u32| {
            (0..own.len()).map(|it| of(share(it, own[it] * rounds))).fold(0, u32::max)
        };
        let rounds = (1..).find(|&rounds| most(rounds, |it| it.patches) <= most_patches)?;
        let feeding = crew.feeders.block_clocks(lap_panels, crew.cores);
        let laps = products[0].panels().div_ceil(lap_panels * crew.feeders.laps_at_once());
        let blocks = u64::from(rounds * laps) * u64::from(products[0].blocks());
        let clocks = blocks * u64::from(most(rounds, |it| it.clocks).max(feeding)) + u64::from(feeding) + STAGE_CLOCKS;
        let ranges = own.iter().scan(crew.first, |next, own| Some(std::mem::replace(next, *next + own)..*next));
        Some(Stage { crew, workers: ranges.collect(), lap_panels, rounds, room: most(rounds, |it| it.patches), clocks })
    }

    /// With the quickest of these crews, in one lap or two.
    fn best(products: &[Product], crews: &[Crew], free: u32) -> Option<Stage> {
        let panels = products[0].panels();
        let one_lap = (panels <= TOP_PANELS || patches_in(free, panels) >= LEAST_PATCHES).then_some(panels);
        let ways = crews.iter().flat_map(|&crew| {
            let at_once = crew.feeders.laps_at_once() > 1;
            let two_laps = (at_once || panels > TOP_PANELS).then(|| panels.div_ceil(2));
            two_laps.into_iter().chain(one_lap.filter(|_| !at_once)).map(move |lap| (lap, crew))
        });
        ways.filter_map(|(lap, crew)| Stage::new(products, crew, lap, patches_in(free, lap).max(LEAST_PATCHES)))
            .min_by_key(|stage| stage.clocks)
    }
}

/// The quickest stages for these products, in their order, if each core has so many bytes for their totals.
pub(super) fn cut(products: &[Product], crews: &[Crew], free: u32) -> Vec<Stage> {
    let ways = (1..=products.len()).rev().filter_map(|count| {
        let first = Stage::best(&products[..count], crews, free)?;
        Some(Vec::from_iter([first].into_iter().chain(cut(&products[count..], crews, free))))
    });
    ways.min_by_key(|stages| stages.iter().map(|stage| stage.clocks).sum::<u64>()).unwrap_or_default()
}
