//! The versions of the state. One that no job is updating may hold a *checkpoint*: the state after some tokens.

/// Why a checkpoint was kept, from the least likely to be used again to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// A job stopped there.
    #[default]
    End,
    /// A conversation's next turn will start with these tokens.
    Turn,
    /// Two prompts have parted ways soon after.
    Fork,
}

#[derive(Clone, Default)]
struct Version {
    /// Empty unless it holds a checkpoint.
    tokens: Vec<u32>,
    reason: Reason,
    users: u32,
    /// The lowest is evicted first.
    rank: (u64, Reason),
}

pub struct Checkpoints {
    versions: Vec<Version>,
    /// It counts jobs.
    clock: u64,
}

impl Checkpoints {
    pub fn new(versions: usize) -> Checkpoints {
        Checkpoints { versions: vec![Version::default(); versions], clock: 0 }
    }

    pub fn has_state(&self) -> bool {
        !self.versions.is_empty()
    }

    pub fn kept(&self) -> usize {
        self.versions.iter().filter(|version| !version.tokens.is_empty()).count()
    }

    /// The versions that no job uses.
    pub fn available(&self) -> usize {
        self.versions.iter().filter(|version| version.users == 0).count()
    }

    pub fn is_used(&self, version: u32) -> bool {
        self.versions[version as usize].users > 0
    }

    pub fn reason(&self, version: u32) -> Reason {
        self.versions[version as usize].reason
    }

    /// The last checkpoint within these tokens: its position and its version.
    pub fn find(&self, tokens: &[u32]) -> Option<(usize, u32)> {
        let usable =
            (0..).zip(&self.versions).filter(|(_, it)| !it.tokens.is_empty() && tokens.starts_with(&it.tokens));
        usable.map(|(version, it)| (it.tokens.len(), version)).max()
    }

    pub fn count_job(&mut self) {
        self.clock += 1;
    }

    /// Every job leaves checkpoints of the other kinds, which would soon push out a fork that many start from.
    fn touch(&mut self, version: u32) {
        let (count, own) = (self.versions.len() as u64, &mut self.versions[version as usize]);
        own.rank = (self.clock + if own.reason == Reason::Fork { 2 * count } else { 0 }, own.reason);
    }

    /// Keeps a checkpoint as it is while a job reads it. Unless the job's next turn wants it again, it is evicted before the
    /// checkpoint that this job leaves for that turn.
    pub fn hold(&mut self, version: u32, is_wanted: bool) {
        self.touch(version);
        let own = &mut self.versions[version as usize];
        own.users += 1;
        own.rank.1 = if is_wanted { own.reason } else { Reason::End };
    }

    pub fn let_go(&mut self, version: u32) {
        self.versions[version as usize].users -= 1;
    }

    /// Gives a job this version to update.
    pub fn overwrite(&mut self, version: u32) -> u32 {
        self.versions[version as usize] = Version { users: 1, ..Version::default() };
        version
    }

    /// The same for the version that is worth least. There must be one [`Checkpoints::available`].
    pub fn take(&mut self) -> u32 {
        let unused = (0..).zip(&self.versions).filter(|(_, it)| it.users == 0);
        self.overwrite(unused.min_by_key(|(_, it)| it.rank).expect("a version is available").0)
    }

    /// Says that a version holds the state after these tokens, and will not change.
    pub fn keep(&mut self, version: u32, tokens: &[u32], mut reason: Reason) {
        for same in self.versions.iter_mut().filter(|it| it.users == 0 && it.tokens == tokens) {
            reason = reason.max(std::mem::take(same).reason);
        }
        let own = &mut self.versions[version as usize];
        (own.tokens, own.reason) = (tokens.to_vec(), reason);
        self.touch(version);
    }
}
