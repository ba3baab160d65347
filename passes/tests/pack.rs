//! The memory planner, judged by checks that share nothing with it.

use vttc_passes::{Interval, Packing, pack};

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }
}

/// Walks the time, and looks at the bytes that are alive at each moment.
fn verify(intervals: &[Interval], packing: &Packing) {
    assert_eq!(packing.offsets.len(), intervals.len());
    let mut alive = vec![Vec::new(); intervals.iter().map(|interval| interval.last + 1).max().unwrap_or(0)];
    for (interval, &offset) in intervals.iter().zip(&packing.offsets).filter(|(interval, _)| interval.size > 0) {
        alive[interval.first..=interval.last]
            .iter_mut()
            .for_each(|moment| moment.push((offset, offset + interval.size)));
    }
    for (moment, ranges) in alive.iter_mut().enumerate() {
        ranges.sort_unstable();
        assert!(ranges.windows(2).all(|pair| pair[0].1 <= pair[1].0), "overlap at moment {moment}: {ranges:?}");
    }
    assert_eq!(packing.height, alive.iter().flatten().map(|range| range.1).max().unwrap_or(0));
    let bytes = alive.iter().map(|ranges| ranges.iter().map(|(start, end)| end - start).sum::<u64>());
    assert_eq!(packing.lower_bound, bytes.max().unwrap_or(0));
}

/// Cuts a full rectangle of time by bytes into buffers, so that a packing without any waste is known to exist.
fn jigsaw(random: &mut Random, duration: usize, height: u64) -> Vec<Interval> {
    let (mut skyline, mut pieces) = (vec![0; duration], Vec::new());
    while let Some(level) = skyline.iter().copied().min().filter(|&level| level < height) {
        let first = skyline.iter().position(|&top| top == level).unwrap();
        let width = skyline[first..].iter().take_while(|&&top| top == level).count();
        let last = first + random.below(width.min(6));
        let size = (1 + random.below(8) as u64).min(height - level);
        skyline[first..=last].fill(level + size);
        pieces.push(Interval { first, last, size });
    }
    pieces
}

/// Two kinds of layer, chained by a residual buffer, beside a few buffers that live throughout.
fn model(seed: u64, layers: usize) -> Vec<Interval> {
    const SIZES: [u64; 7] = [1024, 4096, 5760, 12288, 20480, 24576, 69632];
    let mut random = Random(seed);
    let mut layer = |duration: usize| -> Vec<Interval> {
        let temporary = |first: usize| {
            let longest = if random.below(4) == 0 { 9 } else { 3 };
            Interval { first, last: (first + 1 + random.below(longest)).min(duration), size: SIZES[random.below(7)] }
        };
        let mut buffers: Vec<_> = (1..duration).map(temporary).collect();
        buffers.push(Interval { first: 0, last: duration / 2, size: 20480 });
        buffers.push(Interval { first: duration / 2, last: duration, size: 20480 });
        buffers
    };
    let kinds = [layer(22), layer(27)];
    let (mut intervals, mut now) = (Vec::new(), 0);
    for index in 0..layers {
        let kind = &kinds[usize::from(index % 4 == 3)];
        intervals.extend(kind.iter().map(|it| Interval { first: now + it.first, last: now + it.last, ..*it }));
        now += kind.len() - 1;
    }
    intervals.extend([64, 512].map(|size| Interval { first: 0, last: now, size }));
    intervals
}

#[test]
fn random_intervals_never_overlap_and_stay_aligned() {
    let mut random = Random(1);
    for _ in 0..60 {
        let count = random.below(150);
        let interval = |_| {
            let first = random.below(count);
            Interval { first, last: first + random.below(7), size: 64 * random.below(12) as u64 }
        };
        let intervals: Vec<_> = (0..count).map(interval).collect();
        let packing = pack(&intervals, None);
        verify(&intervals, &packing);
        assert!(packing.offsets.iter().all(|offset| offset % 64 == 0));
    }
}

#[test]
fn a_perfect_packing_is_found_where_one_exists() {
    let mut random = Random(2);
    for _ in 0..300 {
        let intervals = jigsaw(&mut random, 12, 24);
        let packing = pack(&intervals, Some(24));
        verify(&intervals, &packing);
        assert_eq!(packing.height, 24, "{intervals:?}");
    }
}

#[test]
fn layered_models_come_within_two_percent_of_the_bound() {
    for seed in 0..40 {
        let intervals = model(seed, 64);
        let packing = pack(&intervals, None);
        verify(&intervals, &packing);
        let Packing { height, lower_bound, .. } = packing;
        assert!(height * 100 <= lower_bound * 102, "seed {seed}: {height} for a bound of {lower_bound}");
    }
}

#[test]
fn ten_times_the_layers_pack_as_well_and_always_alike() {
    for seed in 0..4 {
        let intervals = model(seed, 640);
        let packing = pack(&intervals, None);
        verify(&intervals, &packing);
        assert!(packing.height * 100 <= packing.lower_bound * 102, "seed {seed}");
        assert_eq!(packing, pack(&intervals, None));
    }
}

#[test]
fn a_capacity_below_the_bound_still_gets_a_valid_packing() {
    let intervals = jigsaw(&mut Random(3), 12, 24);
    let packing = pack(&intervals, Some(23));
    verify(&intervals, &packing);
    assert_eq!(packing.lower_bound, 24);
}

#[test]
fn extreme_duration_and_sizes_do_not_overflow() {
    assert_eq!(pack(&[], None), Packing { offsets: vec![], height: 0, lower_bound: 0 });
    let far = [Interval { first: 0, last: usize::MAX, size: 8 }, Interval { first: 5, last: 5, size: 4 }];
    assert_eq!(pack(&far, None).height, 12);
    let huge = [0, 1, 2].map(|first| Interval { first, last: first + 1, size: u64::MAX - 1 });
    assert_eq!(pack(&huge, Some(u64::MAX)).height, u64::MAX);
}
