//! What the host remembers of each slot, so that a prompt which extends an earlier one can reuse its cache.

use std::cmp::Reverse;

#[derive(Clone, Debug, Default)]
pub struct Slot {
    pub serial: u32,
    pub busy: bool,
    /// The prompt and what has been generated.
    pub tokens: Vec<u32>,
    /// How many of those the device had fed when it last said.
    pub fed: usize,
    /// The last request's checkpoint, and the version of the recurrent state that holds it.
    pub checkpoint: usize,
    pub kept_version: u32,
    /// How much of the last prompt its next turn would start with.
    pub recurring: usize,
    /// When it last had an update, by a count of all slots' updates.
    pub last_used: u64,
    /// How much of the last prompt was in the cache already.
    pub reused: usize,
    /// Whether the last job asked for more tokens than the context has room for.
    pub limited_by_context: bool,
}

/// Where a prompt can take up, and from which version of the recurrent state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resume {
    pub position: usize,
    pub version: u32,
}

impl Slot {
    pub fn resume(&self, prompt: &[u32], recurrent: bool) -> Resume {
        // The last token is fed again in any case, for its logits.
        let fed = self.tokens.iter().take(self.fed.min(prompt.len() - 1));
        let shared = fed.zip(prompt).take_while(|(a, b)| a == b).count();
        if !recurrent {
            return Resume { position: shared, version: 0 };
        }
        let latest = Resume { position: self.fed, version: self.kept_version ^ u32::from(self.fed > self.checkpoint) };
        let kept = Resume { position: self.checkpoint.min(self.fed), version: self.kept_version };
        [latest, kept].into_iter().find(|resume| resume.position <= shared).unwrap_or_default()
    }

    /// The free slot that ranks highest gets a prompt. Unrelated chats share their template's opening, which is not worth
    /// another's history. So sharing counts only where the prompt goes on from this slot's, or from nearly all of it.
    pub fn rank(&self, resume: Resume) -> (usize, Reverse<u64>) {
        let goes_on = 8 * resume.position >= 7 * self.recurring.min(self.fed);
        (if goes_on { resume.position } else { 0 }, Reverse(self.last_used))
    }
}
