//! Follows each core's stream through each phase. The streamer knows nothing of commands, so the bytes that it brings
//! must be the ones that the products expect.

use super::require;
use crate::{Manifest, Phase, Segment, Stream, Work};

pub(super) fn check(manifest: &Manifest, found: &mut Vec<String>) {
    let count = manifest.streams[0].segments.len();
    if manifest.streams.iter().any(|stream| stream.segments.len() != count) {
        return found.push("its streams do not all have equally many segments".into());
    }
    let mut is_taken = vec![false; count];
    for trace in &manifest.traces {
        for phase in &trace.phases {
            let name = format!("phase {} of trace {}", phase.name, trace.name);
            match is_taken.get_mut(phase.segments.start as usize..phase.segments.end as usize) {
                Some(segments) => {
                    segments.fill(true);
                    let is_whole = self::phase(manifest, phase, found);
                    require!(found, is_whole, "{name} does not take the bytes that the cores stream");
                }
                None => found.push(format!("{name} takes segments that do not exist")),
            }
        }
    }
    require!(found, is_taken.iter().all(|&taken| taken), "its streams have a segment that no phase takes");
}

/// Returns whether the products take all that is in the phase's segments.
fn phase(manifest: &Manifest, phase: &Phase, found: &mut Vec<String>) -> bool {
    let mut cursors: Vec<Cursor> = manifest.streams.iter().map(|stream| Cursor::new(stream, phase)).collect();
    for command in &phase.commands {
        let Work::Product(product) = command.work else { continue };
        let Some(operands) = product.operands(&command.operands) else { continue };
        let weights = manifest.buffer(operands.weights.buffer);
        let spread = manifest.spread(&weights.home);
        let mut in_order = true;
        for (turn, (_, address, _)) in (0..command.items).zip(manifest.ranges(weights)) {
            let bytes = u64::from((command.items - turn).div_ceil(spread)) * u64::from(weights.record_bytes);
            let core = (command.first_core + turn) % manifest.cores();
            in_order &= cursors[core as usize].take(address, bytes);
        }
        require!(found, in_order, "{} is not next in the streams when {} runs", weights.name, command.name);
    }
    cursors.iter_mut().all(|cursor| cursor.current().is_none())
}

/// How far a core has come in a phase's segments.
struct Cursor<'a> {
    rest: &'a [Segment],
    /// Of the first of those.
    taken: u64,
}

impl<'a> Cursor<'a> {
    fn new(stream: &'a Stream, phase: &Phase) -> Cursor<'a> {
        Cursor { rest: &stream.segments[phase.segments.start as usize..phase.segments.end as usize], taken: 0 }
    }

    fn current(&mut self) -> Option<Segment> {
        while self.rest.first()?.bytes == self.taken {
            (self.rest, self.taken) = (&self.rest[1..], 0);
        }
        self.rest.first().copied()
    }

    /// Returns whether these bytes come next. They may go on into the next segment.
    fn take(&mut self, mut address: u64, mut bytes: u64) -> bool {
        while let Some(segment) = self.current() {
            let part = bytes.min(segment.bytes - self.taken);
            let is_next = segment.offset.checked_add(self.taken) == Some(address);
            self.taken += part;
            (address, bytes) = (address.saturating_add(part), bytes - part);
            if !is_next || bytes == 0 {
                return is_next;
            }
        }
        false
    }
}
