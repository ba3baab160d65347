//! Copies a plan onto a chip. It trusts nothing that an earlier program left there.

use std::sync::Arc;
use std::time::Instant;

use vttc_isa::tile::{ALL_HELD, NCRISC_ENTRY, NCRISC_ENTRY_ON, SOFT_RESET, TRISC_ENTRIES_ON, trisc_entry};
use vttc_plan::{BufferId, CheckedPlan, Manifest, Overlays, Segment, Stream, Trace, abi};
use zerocopy::IntoBytes;

use super::map::Map;
use super::ring::Way;
use super::wash::wash;
use super::{Loaded, NOT_STARTED, try_minus_zero};
use crate::Error;
use crate::chip::Chip;
use crate::machine::{Machine, Spot};

/// Reading from a card is a hundred times slower than writing, so only a line in this many bytes is read back.
const SAMPLE_EVERY: usize = 1 << 20;
const LINE: usize = 64;

impl Loaded {
    pub fn alone(
        plan: Arc<CheckedPlan>,
        chip: Box<dyn Chip>,
        progress: &mut dyn FnMut(u64) -> Result<(), Error>,
    ) -> Result<Loaded, Error> {
        match plan.manifest().chips {
            1 => Loaded::load(plan, chip, None, progress),
            wanted => Err(Error::ChipCount { wanted: wanted as usize, given: 1 }),
        }
    }

    /// One of several chips has its place in the ring, and its way to the others.
    pub(super) fn load(
        plan: Arc<CheckedPlan>,
        chip: Box<dyn Chip>,
        seat: Option<(u32, &Way)>,
        progress: &mut dyn FnMut(u64) -> Result<(), Error>,
    ) -> Result<Loaded, Error> {
        if chip.is_card() && !plan.is_safe_on_cards() {
            return Err(Error::OldFormat(plan.version()));
        }
        let manifest = plan.manifest();
        let map = Map::new(manifest, chip.topology())?;
        let progress_seen = (None, 0, Instant::now());
        let mut loaded = Loaded {
            plan: plan.clone(),
            chip,
            map,
            at_full_power: false,
            eager: false,
            held: 0,
            progress: progress_seen,
        };
        loaded.raise_power()?;
        wash(&mut *loaded.chip, &loaded.map.cores)?;
        if manifest.minus_zero && loaded.chip.is_card() {
            try_minus_zero(&mut *loaded.chip)?;
        }
        for core in 0..loaded.map.cores.len() {
            let words = low_words(manifest, &loaded.map, core, seat.map(|(_, way)| way), loaded.chip.host_address())?;
            loaded.chip.write(loaded.map.cores[core], 0, words.as_bytes())?;
        }
        let (image, mut resident) = (&manifest.image, &plan.sections.code[..]);
        if let Some(Overlays { bank, offset, resident_bytes, .. }) = image.overlays {
            loaded.chip.write(loaded.map.banks[bank as usize].noc0, offset, resident)?;
            resident = &resident[..resident_bytes as usize];
        }
        loaded.set_everywhere(image.base, resident)?;
        for (address, value) in [
            (trisc_entry(0), image.compute_entry),
            (trisc_entry(1), image.scaler_entry.unwrap_or(image.base)),
            (trisc_entry(2), image.packer_entry.unwrap_or(image.base)),
            (TRISC_ENTRIES_ON, 0b111),
            (NCRISC_ENTRY, image.streamer_entry),
            (NCRISC_ENTRY_ON, 1),
        ] {
            loaded.set_everywhere(address, value.as_bytes())?;
        }

        for (id, buffer) in (0..).map(BufferId).zip(&manifest.buffers) {
            if let Some(contents) = plan.contents(buffer, seat.map_or(0, |(place, _)| place)) {
                loaded.load_constant(id, contents, progress)?;
            } else if buffer.starts_as_zeros() {
                let zeros = vec![0; buffer.record_bytes as usize];
                (0..buffer.records)
                    .try_for_each(|record| loaded.write(Spot { buffer: id, record, offset: 0 }, &zeros))?;
            }
        }
        // If this process dies, the driver makes one write and frees the host memory at once. Only the leader writes there,
        // and without it the others stop at the next barrier.
        loaded.chip.write_on_exit(loaded.map.leader(), SOFT_RESET.into(), ALL_HELD)?;
        Ok(loaded)
    }

    fn load_constant(
        &mut self,
        id: BufferId,
        contents: &[u8],
        progress: &mut dyn FnMut(u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let record_bytes = self.plan.manifest().buffer(id).record_bytes as usize;
        for (record, bytes) in (0..).zip(contents.chunks(record_bytes)) {
            self.write(Spot { buffer: id, record, offset: 0 }, bytes)?;
            progress(bytes.len() as u64)?;
        }
        for start in (0..contents.len()).step_by(SAMPLE_EVERY).chain([contents.len() - LINE]) {
            let mut line = [0; LINE];
            self.read(
                Spot { buffer: id, record: (start / record_bytes) as u32, offset: start % record_bytes },
                &mut line,
            )?;
            if line != contents[start..start + LINE] {
                return Err(Error::Corrupted { buffer: self.plan.manifest().buffer(id).name.clone() });
            }
        }
        Ok(())
    }
}

/// The bottom of a core's L1: zeros for the flags and counters, then the relocations.
fn low_words(
    manifest: &Manifest,
    map: &Map,
    core: usize,
    way: Option<&Way>,
    host_address: u64,
) -> Result<Vec<u32>, Error> {
    let mut words = vec![0; abi::LOADER_END as usize / 4];
    let mut put = |address: u32, values: &[u32]| words[address as usize / 4..][..values.len()].copy_from_slice(values);
    let streams = &manifest.streams;
    let stream_tiles: Vec<u32> = streams.iter().map(|stream| map.banks[stream.bank as usize].noc0.bits()).collect();
    let (stream, (corners, acknowledgements)) = (&streams[core], map.broadcast());
    put(abi::COMMAND, &[NOT_STARTED]);
    put(abi::CORE_INDEX, &[core as u32]);
    put(abi::LEADER_TILE, &[map.leader().bits()]);
    put(abi::BROADCAST_TILES, &[corners]);
    put(abi::BROADCAST_ACKS, &[acknowledgements]);
    put(abi::HOST_ADDRESS, &[host_address as u32, (host_address >> 32) as u32]);
    let ranges = manifest.traces.iter().map(|trace| stream_ranges(stream, trace)).collect::<Result<Vec<_>, Error>>()?;
    if ranges.len() > abi::MAX_TRACES {
        return Err(Error::Unsupported("has more traces than a core has room for"));
    }
    let [offset, _, body_bytes, bytes] = ranges[1];
    put(abi::STREAM_RANGES, ranges.as_flattened());
    put(abi::STREAM_TILE, &[stream_tiles[core]]);
    put(abi::STREAM_OFFSET, &[offset]);
    put(abi::STREAM_BODY_BYTES, &[body_bytes]);
    put(abi::STREAM_BYTES, &[bytes]);
    put(abi::BANK_READ_TILES, &map.banks.iter().map(|bank| bank.noc0.bits()).collect::<Vec<u32>>());
    put(abi::BANK_WRITE_TILES, &map.banks.iter().map(|bank| bank.noc1.bits()).collect::<Vec<u32>>());
    put(abi::CORE_TILES, &map.cores.iter().map(|tile| tile.bits()).collect::<Vec<u32>>());
    put(abi::STREAM_TILES, &stream_tiles);
    for (address, values) in way.into_iter().flat_map(|way| way.words(&map.cores, core)) {
        put(address, &values);
    }
    Ok(words)
}

/// A trace's words of [`abi::STREAM_RANGES`].
fn stream_ranges(stream: &Stream, trace: &Trace) -> Result<[u32; 4], Error> {
    let mut ranges = [[0u32; 2]; 2];
    for (index, phase) in trace.phases.iter().enumerate() {
        for &Segment { offset, bytes } in &stream.segments[phase.segments.start as usize..phase.segments.end as usize] {
            let follows = |range: &&mut [u32; 2]| range[1] == 0 || u64::from(range[0]) + u64::from(range[1]) == offset;
            let range = ranges.get_mut(index).filter(follows);
            let [start, length] =
                range.ok_or(Error::Unsupported("streams a phase's weights from more than one range of a bank"))?;
            (*start, *length) = ((offset as u32).wrapping_sub(*length), length.wrapping_add(bytes as u32));
        }
    }
    let [[body, body_bytes], [head, head_bytes]] = ranges;
    Ok([body, head.wrapping_sub(body_bytes), body_bytes, body_bytes.wrapping_add(head_bytes)])
}
