//! Lends the pool's pages and the versions of the state to jobs.

use vttc_plan::mailbox::{Lease, NO_PAGE, drafting};

use super::checkpoints::{Checkpoints, Reason};
use super::pages::{Match, PAGE, Pages};
use super::{Wanted, common_length};

/// Two questions may begin with the same words by chance, and a third need not. So a fork's checkpoint comes at least this
/// far before the place where they part, at a multiple of the step.
const FORK_MARGIN: usize = 64;
const FORK_STEP: usize = 32;

/// How the KV pool is being used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    pub pages: usize,
    /// By running jobs.
    pub used_pages: usize,
    /// Kept for later prompts, until they are evicted.
    pub cached_pages: usize,
    pub checkpoints: usize,
    /// These two count from the loading of the plan.
    pub evicted_pages: u64,
    pub jobs_set_aside: u64,
}

/// Why a job cannot start yet.
pub enum Refusal {
    Full,
    /// Another job is feeding much of its prompt just now.
    SoonCached,
}

/// The part of a job's positions that updates one version of the state.
struct Stretch {
    start: usize,
    end: usize,
    version: u32,
    reason: Reason,
    is_kept: bool,
}

/// What a running job holds.
struct Loan {
    pages: Vec<u32>,
    /// The pages that it may come to need.
    most_pages: usize,
    start: usize,
    fed: usize,
    /// The page that its first step copies, and the checkpoint that it reads.
    copied_page: Option<u32>,
    read_version: Option<u32>,
    stretches: Vec<Stretch>,
    /// Until it has been fed.
    prompt: Vec<u32>,
    recurring: usize,
    /// A benchmark's job leaves nothing that is worth keeping.
    is_sound: bool,
}

pub struct Pool {
    pages: Pages,
    checkpoints: Checkpoints,
    loans: Vec<Option<Loan>>,
    pub jobs_set_aside: u64,
}

impl Pool {
    pub fn new(slots: u32, pages: u32, versions: u32) -> Pool {
        let loans = (0..slots).map(|_| None).collect();
        Pool {
            pages: Pages::new(pages as usize),
            checkpoints: Checkpoints::new(versions as usize),
            loans,
            jobs_set_aside: 0,
        }
    }

    pub fn usage(&self) -> PoolUsage {
        PoolUsage {
            pages: self.pages.capacity(),
            used_pages: self.pages.capacity() - self.pages.available(),
            cached_pages: self.pages.cached(),
            checkpoints: self.checkpoints.kept(),
            evicted_pages: self.pages.evicted,
            jobs_set_aside: self.jobs_set_aside,
        }
    }

    /// A slot's entries in the page table.
    pub fn pages_of(&self, slot: usize) -> &[u32] {
        self.loans[slot].as_ref().map_or(&[], |loan| &loan.pages)
    }

    /// Lends a slot what it takes to feed all of a job's tokens. Also returns the first position to feed.
    pub fn admit(&mut self, slot: usize, wanted: &Wanted) -> Result<(usize, Lease), Refusal> {
        let found = self.pages.find(wanted.reusable());
        let checkpoint = self.checkpoints.find(&wanted.tokens[..found.length]);
        let cached = if self.checkpoints.has_state() { checkpoint.map_or(0, |it| it.0) } else { found.length };
        if self.is_soon_cached(wanted, cached) {
            return Err(Refusal::SoonCached);
        }
        if self.checkpoints.has_state() && self.checkpoints.available() == 0 {
            return Err(Refusal::Full);
        }
        let (pages, copied_page) = self.lend_pages(&found.pages, cached, wanted.tokens.len())?;
        let start = cached.max(wanted.skip);
        let mut loan = Loan {
            most_pages: wanted.positions.div_ceil(PAGE),
            start,
            fed: start,
            copied_page,
            read_version: checkpoint.map(|it| it.1),
            stretches: Vec::new(),
            prompt: if wanted.skip == 0 { wanted.tokens.to_vec() } else { Vec::new() },
            recurring: if wanted.checkpoint > 0 { wanted.checkpoint } else { wanted.tokens.len() },
            is_sound: wanted.skip == 0,
            pages,
        };
        if self.checkpoints.has_state() {
            let stops = self.stops(wanted, &found, start);
            let is_outgrown = stops.iter().any(|stop| stop.1 == Reason::Fork) || found.length >= start + PAGE;
            self.lend_versions(&mut loan, stops, [wanted.checkpoint == start, is_outgrown]);
        }
        let stretch = |index: usize| loan.stretches.get(index).or(loan.stretches.last());
        let versions = std::array::from_fn(|index| stretch(index).map_or(0, |it| it.version));
        let lease = Lease {
            room: (loan.pages.len() * PAGE) as u32,
            length: wanted.tokens.len() as u32,
            copied_page: copied_page.unwrap_or(NO_PAGE),
            first_page: loan.pages[start / PAGE],
            version: checkpoint.map_or(versions[0], |it| it.1),
            checkpoints: std::array::from_fn(|index| stretch(index).map_or(0, |it| it.end.min(1 << 30) as u32)),
            versions,
            drafting: drafting::ADAPTIVE,
        };
        self.loans[slot] = Some(loan);
        Ok((start, lease))
    }

    /// Whether waiting for another job's prompt would save more than it costs.
    fn is_soon_cached(&self, wanted: &Wanted, cached: usize) -> bool {
        self.loans.iter().flatten().any(|other| {
            let mut shared = common_length(&other.prompt, wanted.reusable());
            if self.checkpoints.has_state() {
                shared = other.stretches.iter().map(|it| it.end).filter(|&end| end <= shared).max().unwrap_or(0);
            }
            shared.saturating_sub(cached) >= PAGE.max(other.prompt.len() - shared)
        })
    }

    /// Pages for `length` positions, of which the first `cached` are in `path`. Also returns the page to copy, if any.
    fn lend_pages(&mut self, path: &[u32], cached: usize, length: usize) -> Result<(Vec<u32>, Option<u32>), Refusal> {
        let (mut pages, within) = (path[..cached / PAGE].to_vec(), cached % PAGE);
        let partly_shared = (within > 0).then(|| path[cached / PAGE]);
        // Each job that is still growing is left a page, so that a newcomer is not set aside at once.
        let growing = self.loans.iter().flatten().filter(|loan| loan.pages.len() < loan.most_pages).count();
        let in_use = pages.iter().filter(|&&page| self.pages.is_used(page)).count();
        let needed = length.div_ceil(PAGE) - in_use + growing;
        let spare = self.pages.available().checked_sub(needed).ok_or(Refusal::Full)?;

        pages.iter().chain(&partly_shared).for_each(|&page| self.pages.hold(page));
        let mut copied = partly_shared;
        if let Some(page) = partly_shared.filter(|&page| self.pages.has_one_user(page))
            && (spare == 0 || self.pages.length(page) == within)
        {
            self.pages.truncate(page, within);
            pages.extend(copied.take());
        }
        while pages.len() < length.div_ceil(PAGE) {
            pages.push(self.pages.take(pages.last().copied()));
        }
        Ok((pages, copied))
    }

    /// Where a job should leave checkpoints, the most useful first.
    fn stops(&self, wanted: &Wanted, found: &Match, start: usize) -> Vec<(usize, Reason)> {
        let prompts = self.loans.iter().flatten().map(|other| common_length(&other.prompt, wanted.reusable()));
        let forked = if found.is_next_turn && wanted.checkpoint > 0 { 0 } else { found.length };
        let fork = prompts.fold(forked, usize::max).saturating_sub(FORK_MARGIN) / FORK_STEP * FORK_STEP;
        let turn = wanted.checkpoint.min(wanted.tokens.len());
        let stops =
            [(fork >= start + FORK_STEP, fork, Reason::Fork), (turn > start && turn != fork, turn, Reason::Turn)];
        stops.into_iter().filter(|stop| stop.0).map(|(_, position, reason)| (position, reason)).collect()
    }

    /// Gives a job a version to update, and one for each of its stops as far as there are any to spare. The flags are
    /// about the checkpoint that it starts from: its next turn wants that again, or prompts now share much more.
    fn lend_versions(&mut self, loan: &mut Loan, mut stops: Vec<(usize, Reason)>, [is_wanted, is_outgrown]: [bool; 2]) {
        let checkpoints = &mut self.checkpoints;
        checkpoints.count_job();
        // Each of the other slots must still find a version.
        let others = self.loans.iter().filter(|loan| loan.is_none()).count() - 1;
        let spare = checkpoints.available().saturating_sub(others).max(1);
        let own = loan.read_version.filter(|&version| !checkpoints.is_used(version));
        let is_short = spare < stops.len() + 2;
        let in_place = own.filter(|&version| match checkpoints.reason(version) {
            _ if spare == 1 => true,
            Reason::End => !is_wanted,
            Reason::Turn => is_short,
            Reason::Fork => is_short && is_outgrown,
        });
        stops.truncate(spare - 1 - usize::from(own.is_some() && in_place.is_none()));
        stops.sort_unstable();

        let mut first = in_place.map(|version| checkpoints.overwrite(version));
        loan.read_version = loan.read_version.filter(|_| in_place.is_none());
        loan.read_version.inspect(|&version| checkpoints.hold(version, is_wanted));
        let mut start = loan.start;
        for (end, reason) in stops.into_iter().chain([(usize::MAX, Reason::End)]) {
            let version = first.take().unwrap_or_else(|| checkpoints.take());
            loan.stretches.push(Stretch {
                start: std::mem::replace(&mut start, end),
                end,
                version,
                reason,
                is_kept: false,
            });
        }
    }

    /// Gives a slot one more page, if there is one.
    pub fn grow(&mut self, slot: usize) -> Option<u32> {
        let loan = self.loans[slot].as_mut().filter(|_| self.pages.available() > 0)?;
        let page = self.pages.take(loan.pages.last().copied());
        loan.pages.push(page);
        Some(page)
    }

    /// Offers other jobs what a slot has fed, and takes back what it no longer needs.
    pub fn note(&mut self, slot: usize, fed: &[u32]) {
        let Pool { pages, checkpoints, loans, .. } = self;
        let Some(loan) = loans[slot].as_mut().filter(|loan| fed.len() > loan.fed) else { return };
        if loan.is_sound {
            for (tokens, &page) in fed.chunks(PAGE).zip(&loan.pages).skip(loan.fed / PAGE) {
                pages.fill(page, tokens);
            }
        }
        (loan.fed, loan.prompt) = (fed.len(), Vec::new());
        loan.copied_page.take().inspect(|&page| pages.let_go(page));
        loan.read_version.take().inspect(|&version| checkpoints.let_go(version));
        loan.stretches.retain_mut(|stretch| {
            if loan.is_sound && stretch.end <= fed.len() && !std::mem::replace(&mut stretch.is_kept, true) {
                checkpoints.keep(stretch.version, &fed[..stretch.end], stretch.reason);
            }
            // The position after a checkpoint still reads it.
            let is_needed = stretch.end >= fed.len();
            if !is_needed {
                checkpoints.let_go(stretch.version);
            }
            is_needed
        });
    }

    /// Takes everything back from a slot whose job has left the device.
    pub fn release(&mut self, slot: usize, fed: &[u32]) {
        self.note(slot, fed);
        let Some(loan) = self.loans[slot].take() else { return };
        loan.copied_page.inspect(|&page| self.pages.let_go(page));
        loan.read_version.inspect(|&version| self.checkpoints.let_go(version));
        self.pages.release(&loan.pages, loan.recurring);
        for Stretch { start, version, is_kept, .. } in loan.stretches {
            if loan.is_sound && !is_kept && start < fed.len() {
                self.checkpoints.keep(version, fed, Reason::End);
            }
            self.checkpoints.let_go(version);
        }
    }
}
