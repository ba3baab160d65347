//! The cache of a format 1 plan, in which each slot has pages and two versions of the state to itself.

use std::cmp::Reverse;

use vttc_plan::Manifest;

use super::Wanted;

/// What a slot's cache holds.
#[derive(Clone, Debug, Default)]
struct Kept {
    /// The tokens that have been fed.
    tokens: Vec<u32>,
    /// The last request's checkpoint, and the version of the recurrent state that holds it.
    checkpoint: usize,
    version: u32,
    /// How much of the last prompt its next turn would start with.
    recurring: usize,
    /// When it last had an update, by a count of all slots' updates.
    last_used: u64,
}

/// Where a prompt can take up, and from which version of the recurrent state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resume {
    pub position: usize,
    pub version: u32,
}

pub struct Fixed {
    slots: Vec<Kept>,
    is_recurrent: bool,
    updates: u64,
}

impl Fixed {
    pub fn new(manifest: &Manifest) -> Fixed {
        let slots = vec![Kept::default(); manifest.slots as usize];
        Fixed { slots, is_recurrent: manifest.is_recurrent(), updates: 0 }
    }

    /// The slots' pages alternate, so short sequences all use the first ones.
    pub fn page_table(manifest: &Manifest) -> Vec<u32> {
        let (slots, pages) = (manifest.slots, manifest.pages_per_slot());
        (0..slots).flat_map(|slot| (0..pages).map(move |page| page * slots + slot)).collect()
    }

    fn resume(&self, slot: usize, wanted: &Wanted) -> Resume {
        let kept = &self.slots[slot];
        let shared = super::common_length(&kept.tokens, wanted.reusable());
        if !self.is_recurrent {
            return Resume { position: shared, version: 0 };
        }
        let fed = kept.tokens.len();
        let latest = Resume { position: fed, version: kept.version ^ u32::from(fed > kept.checkpoint) };
        let earlier = Resume { position: kept.checkpoint.min(fed), version: kept.version };
        [latest, earlier].into_iter().find(|resume| resume.position <= shared).unwrap_or_default()
    }

    /// Unrelated chats share their template's opening, which is not worth another's history. So sharing counts only where
    /// the prompt goes on from a slot's, or from nearly all of it.
    pub fn choose(&self, free: impl DoubleEndedIterator<Item = usize>, wanted: &Wanted) -> Option<usize> {
        free.rev().max_by_key(|&slot| {
            let (kept, position) = (&self.slots[slot], self.resume(slot, wanted).position);
            let goes_on = 8 * position >= 7 * kept.recurring.min(kept.tokens.len());
            (if goes_on { position } else { 0 }, Reverse(kept.last_used))
        })
    }

    /// Also returns the position of the job's checkpoint.
    pub fn admit(&mut self, slot: usize, wanted: &Wanted) -> (Resume, usize) {
        let resume = self.resume(slot, wanted);
        let checkpoint = wanted.checkpoint.clamp(resume.position.max(wanted.skip), wanted.tokens.len());
        self.slots[slot] = Kept {
            tokens: wanted.tokens[..resume.position].to_vec(),
            checkpoint,
            version: resume.version,
            recurring: if wanted.checkpoint > 0 || self.is_recurrent { checkpoint } else { wanted.tokens.len() },
            last_used: self.updates,
        };
        (resume, checkpoint)
    }

    pub fn note(&mut self, slot: usize, fed: &[u32]) {
        let kept = &mut self.slots[slot];
        kept.tokens.extend(fed.iter().skip(kept.tokens.len()));
        self.updates += 1;
        kept.last_used = self.updates;
    }
}
