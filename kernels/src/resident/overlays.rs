//! Decides which routines lie where in L1 while each stage of a trace runs.
//!
//! The *window* is the part of L1 that holds the running trace's code. An *overlay* is a run of stages during which
//! the window does not change. It has their commands' descriptors first, and then routines.

use std::collections::BTreeMap;
use std::ops::Range;

/// What a stage needs in the window.
pub struct Needs {
    /// Indices into the routines' sizes, each once.
    pub routines: Vec<usize>,
    pub descriptor_bytes: u32,
}

/// A routine, and its offset in the window.
pub type Spot = (usize, u32);

#[derive(Debug, Default, PartialEq)]
pub struct Overlay {
    pub stages: Range<usize>,
    /// The routines that are copied in before it starts. The others are left from the overlay before.
    pub loads: Vec<Spot>,
    /// The offset of each routine that it may call.
    pub offsets: BTreeMap<usize, u32>,
}

/// `routine_area` must have room for the routines of any one stage, and `descriptor_bytes` for its descriptors.
pub fn plan(stages: &[Needs], sizes: &[u32], descriptor_bytes: u32, routine_area: Range<u32>) -> Vec<Overlay> {
    let mut uses = vec![Vec::new(); sizes.len()];
    for (stage, needs) in stages.iter().enumerate() {
        needs.routines.iter().for_each(|&routine| uses[routine].push(stage));
    }
    let mut window = Window { sizes, uses, area: routine_area, offsets: BTreeMap::new() };
    let (mut overlays, mut current, mut descriptors) = (Vec::new(), Overlay::default(), 0);
    for (stage, needs) in stages.iter().enumerate() {
        let loads = window.admit(needs, stage).unwrap_or_else(|| {
            // The routines that it has already leave no gap that is wide enough.
            window.offsets.clear();
            window.admit(needs, stage).expect("the window has room for any one stage")
        });
        let is_disturbed = current.offsets.iter().any(|(routine, offset)| window.offsets.get(routine) != Some(offset));
        if is_disturbed || descriptors + needs.descriptor_bytes > descriptor_bytes {
            let next = Overlay { stages: stage..stage, ..Overlay::default() };
            overlays.push(std::mem::replace(&mut current, next));
            descriptors = 0;
        }
        descriptors += needs.descriptor_bytes;
        current.stages.end = stage + 1;
        current.loads.extend(loads.into_iter().filter(|(routine, _)| !current.offsets.contains_key(routine)));
        current.offsets.extend(needs.routines.iter().map(|routine| (*routine, window.offsets[routine])));
    }
    overlays.push(current);
    overlays
}

struct Window<'a> {
    sizes: &'a [u32],
    /// For each routine, the stages that call it.
    uses: Vec<Vec<usize>>,
    area: Range<u32>,
    offsets: BTreeMap<usize, u32>,
}

impl Window<'_> {
    /// Makes room for the routines that a stage lacks, and returns where they go.
    fn admit(&mut self, needs: &Needs, stage: usize) -> Option<Vec<Spot>> {
        let mut loads = Vec::new();
        for &routine in &needs.routines {
            if self.offsets.contains_key(&routine) {
                continue;
            }
            let size = self.sizes[routine];
            let ends = self.offsets.iter().map(|(&other, offset)| offset + self.sizes[other]);
            let starts = ends.chain([self.area.start]).filter(|start| start + size <= self.area.end);
            let (_, start) = starts.filter_map(|start| Some((self.loss(start..start + size, stage)?, start))).min()?;
            for evicted in self.within(start..start + size) {
                self.offsets.remove(&evicted);
            }
            self.offsets.insert(routine, start);
            loads.push((routine, start));
        }
        Some(loads)
    }

    fn within(&self, range: Range<u32>) -> Vec<usize> {
        let overlaps = |(&routine, &offset): (&usize, &u32)| {
            (offset < range.end && range.start < offset + self.sizes[routine]).then_some(routine)
        };
        self.offsets.iter().filter_map(overlaps).collect()
    }

    /// What overwriting a range costs: its routines' bytes, weighed by how soon each is needed again. None if the
    /// stage itself needs one. Even a routine that is done with counts for a little, as its loss may end an overlay.
    fn loss(&self, range: Range<u32>, stage: usize) -> Option<u64> {
        let loss = |routine: usize| match self.uses[routine].get(self.uses[routine].partition_point(|&at| at < stage)) {
            Some(&next) => (u64::from(self.sizes[routine]) << 16).checked_div((next - stage) as u64),
            None => Some(1),
        };
        self.within(range).into_iter().map(loss).sum()
    }
}

#[cfg(test)]
mod tests {
    use vttc_testkit::Random;

    use super::*;

    fn stages(routines: impl IntoIterator<Item = Vec<usize>>) -> Vec<Needs> {
        routines.into_iter().map(|routines| Needs { routines, descriptor_bytes: 1 }).collect()
    }

    #[test]
    fn what_fits_is_loaded_once() {
        let overlays = plan(&stages([vec![0, 1], vec![2], vec![0], vec![2]]), &[4, 3, 3], 4, 10..20);
        assert_eq!(overlays.iter().map(|it| it.loads.clone()).collect::<Vec<_>>(), [[(0, 10), (1, 14), (2, 17)]]);
    }

    /// Dropping the least recently used would load all 100 again.
    #[test]
    fn a_cycle_that_is_slightly_too_long_keeps_most_of_its_routines() {
        let overlays = plan(&stages((0..100).map(|stage| vec![stage % 10])), &[1; 10], 100, 0..9);
        assert_eq!(overlays.iter().map(|overlay| overlay.loads.len()).sum::<usize>(), 20);
    }

    #[test]
    fn every_stage_finds_its_routines_whole() {
        for seed in 0..200 {
            let mut random = Random::new(seed);
            let sizes: Vec<u32> = (0..12).map(|_| 1 + random.below(10) as u32).collect();
            let stages = stages((0..60).map(|_| (0..3).map(|third| 4 * third + random.below(4)).collect()));
            let (mut window, mut next) = ([usize::MAX; 32], 0);
            for overlay in plan(&stages, &sizes, 5, 2..32) {
                let range = |routine: usize, offset: u32| offset as usize..(offset + sizes[routine]) as usize;
                overlay.loads.iter().for_each(|&(routine, offset)| window[range(routine, offset)].fill(routine));
                for &routine in stages[overlay.stages.clone()].iter().flat_map(|needs| &needs.routines) {
                    assert!(window[range(routine, overlay.offsets[&routine])].iter().all(|&it| it == routine));
                }
                assert!(overlay.loads.len() <= overlay.offsets.len(), "the list of pieces has room for each only once");
                assert!(overlay.stages.start == next && (1..=5).contains(&overlay.stages.len()));
                next = overlay.stages.end;
            }
            assert_eq!((next, window[1]), (60, usize::MAX));
        }
    }
}
