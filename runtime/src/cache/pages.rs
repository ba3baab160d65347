//! The pages of the pool, as a tree in which each path spells the tokens whose keys and values it holds.
//!
//! A job uses a whole path from a root, so a page that nobody uses has no child that anybody does. Such pages can
//! therefore all be evicted, leaves first.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use vttc_plan::mailbox::PAGE_POSITIONS;

use super::common_length;

pub const PAGE: usize = PAGE_POSITIONS as usize;

#[derive(Clone, Default)]
struct Page {
    parent: Option<u32>,
    children: Vec<u32>,
    depth: usize,
    /// Those that are known to have been fed.
    tokens: Vec<u32>,
    users: u32,
    last_used: u64,
    /// How much of its last user's prompt the next turn would start with.
    recurring: usize,
}

/// The longest start of a prompt that the pool holds.
#[derive(Default)]
pub struct Match {
    /// The last of them may be shared only in part.
    pub pages: Vec<u32>,
    pub length: usize,
    /// Whether that is all that the earlier prompt expected of its next turn.
    pub is_next_turn: bool,
}

pub struct Pages {
    /// It grows as pages are first used.
    all: Vec<Page>,
    capacity: usize,
    roots: Vec<u32>,
    free: Vec<u32>,
    /// The pages that hold tokens and that nobody uses, in the order of their eviction.
    cached: BTreeSet<(u64, Reverse<usize>, u32)>,
    clock: u64,
    pub evicted: u64,
}

impl Pages {
    pub fn new(capacity: usize) -> Pages {
        let (all, roots, free, cached) = Default::default();
        Pages { all, capacity, roots, free, cached, clock: 0, evicted: 0 }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn cached(&self) -> usize {
        self.cached.len()
    }

    /// Those that no job uses.
    pub fn available(&self) -> usize {
        self.capacity - self.all.len() + self.free.len() + self.cached.len()
    }

    pub fn is_used(&self, page: u32) -> bool {
        self.all[page as usize].users > 0
    }

    pub fn has_one_user(&self, page: u32) -> bool {
        self.all[page as usize].users == 1
    }

    /// The positions that a page holds.
    pub fn length(&self, page: u32) -> usize {
        self.all[page as usize].tokens.len()
    }

    fn children(&mut self, parent: Option<u32>) -> &mut Vec<u32> {
        parent.map_or(&mut self.roots, |parent| &mut self.all[parent as usize].children)
    }

    fn rank(&self, page: u32) -> (u64, Reverse<usize>, u32) {
        let Page { last_used, depth, .. } = self.all[page as usize];
        (last_used, Reverse(depth), page)
    }

    /// Jobs that ran side by side may have left the same tokens in several pages, so more than one path may have to be tried.
    pub fn find(&self, tokens: &[u32]) -> Match {
        let (mut best, mut open) = (None, self.roots.clone());
        while let Some(id) = open.pop() {
            let page = &self.all[id as usize];
            let shared = common_length(&page.tokens, &tokens[page.depth * PAGE..]);
            if shared == PAGE {
                open.extend(&page.children);
            }
            if shared > 0 {
                best = best.max(Some((page.depth * PAGE + shared, page.last_used, id)));
            }
        }
        let Some((length, _, last)) = best else { return Match::default() };
        let mut pages: Vec<u32> = std::iter::successors(Some(last), |&page| self.all[page as usize].parent).collect();
        pages.reverse();
        Match { pages, length, is_next_turn: length >= self.all[last as usize].recurring }
    }

    pub fn hold(&mut self, page: u32) {
        self.cached.remove(&self.rank(page));
        self.all[page as usize].users += 1;
    }

    /// A page to follow `parent`, already held. There must be one [`Pages::available`].
    pub fn take(&mut self, parent: Option<u32>) -> u32 {
        if self.free.is_empty() && self.all.len() < self.capacity {
            self.free.push(self.all.len() as u32);
            self.all.push(Page::default());
        }
        if self.free.is_empty() {
            let &(.., oldest) = self.cached.first().expect("a page is available");
            self.forget(oldest);
            self.evicted += 1;
        }
        let page = self.free.pop().expect("one has been freed");
        let depth = parent.map_or(0, |parent| self.all[parent as usize].depth + 1);
        self.all[page as usize] = Page { parent, depth, users: 1, ..Page::default() };
        self.children(parent).push(page);
        page
    }

    /// Frees a page that nobody uses, and all that follow it.
    fn forget(&mut self, page: u32) {
        self.children(self.all[page as usize].parent).retain(|&child| child != page);
        let mut open = vec![page];
        while let Some(page) = open.pop() {
            self.cached.remove(&self.rank(page));
            open.extend(std::mem::take(&mut self.all[page as usize]).children);
            self.free.push(page);
        }
    }

    /// Drops all that comes after the first positions of a page, so that its only user can go on from there.
    pub fn truncate(&mut self, page: u32, length: usize) {
        self.all[page as usize].tokens.truncate(length);
        self.all[page as usize].children.clone().into_iter().for_each(|child| self.forget(child));
    }

    pub fn fill(&mut self, page: u32, tokens: &[u32]) {
        let known = &mut self.all[page as usize].tokens;
        known.extend(&tokens[known.len()..]);
    }

    /// Lets go of a page that was held only to be copied.
    pub fn let_go(&mut self, page: u32) {
        self.all[page as usize].users -= 1;
        if !self.is_used(page) {
            self.cached.insert(self.rank(page));
        }
    }

    /// Lets go of a job's pages.
    pub fn release(&mut self, path: &[u32], recurring: usize) {
        self.clock += 1;
        for &page in path.iter().rev() {
            (self.all[page as usize].last_used, self.all[page as usize].recurring) = (self.clock, recurring);
            self.let_go(page);
            self.drop_repeats(page);
        }
    }

    /// Frees a page if it is empty, and any leaf beside it that holds nothing more than it does.
    fn drop_repeats(&mut self, page: u32) {
        if self.length(page) == 0 {
            return self.forget(page);
        }
        for sibling in self.children(self.all[page as usize].parent).clone() {
            let (own, other) = (&self.all[page as usize], &self.all[sibling as usize]);
            if sibling != page && other.users == 0 && other.children.is_empty() && own.tokens.starts_with(&other.tokens)
            {
                self.forget(sibling);
            }
        }
    }
}
