//! Drafts from a slot's own history: what followed its latest tokens the last time that they came.

use std::mem::offset_of;

use vttc_plan::lookup::{self, KEY_TOKENS, MULTIPLIER, RECORD_ENTRIES};
use vttc_plan::mailbox::drafting;

use super::{LOOKUP, Program, Round, Scheduler, Slot};
use crate::builder::Scalar;
use crate::{Records, Rows};

/// A long match is better evidence than a short one, so it ends a pause this many times sooner.
const HASTE: u32 = 8;
/// After a long time without drafts, only so many of the positions since are entered.
const MOST_ENTERED: u32 = 64;
const LONG: u32 = KEY_TOKENS[1];

impl Scheduler {
    fn table_records(&self) -> u32 {
        lookup::entries(self.context) / RECORD_ENTRIES
    }

    pub(super) fn tables(&self) -> Records {
        Records::new(4 * RECORD_ENTRIES as usize, Rows::Fixed(self.slots), self.table_records() as usize)
    }
}

impl<'b> Program<'b> {
    /// Enters the slot's new positions in its table, and makes drafts. The `limits` are as for [`Program::worthwhile`].
    pub(super) fn look_up(&self, slot: Scalar<'b>, limits: [Scalar<'b>; 2]) {
        let (b, round, length) = (self.b, self.round(slot), self.slot(slot).get(offset_of!(Slot, length)));
        b.when(length.at_least(LONG), || {
            // The latest tokens, last first, and the positions to try: where the last match leads, and the table's.
            let (latest, candidates) = (b.scratch(4 * LONG as usize), b.scratch(4 * 3));
            b.store(candidates, length - round.get(offset_of!(Round, distance)));
            let followed = round.get(offset_of!(Round, followed)).max(LONG - 1).max(length - MOST_ENTERED);
            b.each(length - followed, |index| {
                self.enter(slot, [followed + index + 1u32, length], [latest, candidates])
            });
            round.set(offset_of!(Round, followed), length);

            let (source, matched) = (b.variable(0u32), b.variable(0u32));
            b.each(3u32, |index| {
                let candidate = b.load(index * 4u32 + candidates);
                let is_worth_trying =
                    ((candidate - (LONG - 1)).min(length - candidate)).min(b.variable(LONG) - matched);
                b.when(is_worth_trying.at_least(1u32), || {
                    let own = self.matching(slot, candidate, latest);
                    b.when(matched.less(own), || {
                        source.set(candidate);
                        matched.set(own);
                    });
                });
            });
            b.when(matched.at_least(KEY_TOKENS[0]), || {
                let (count, distance) =
                    (self.worthwhile(slot, limits, matched / LONG * (HASTE - 1) + 1u32), length - source);
                // What has only just been said goes on by repeating itself.
                b.each(count, |index| b.store(self.draft(slot, index), self.token(slot, source + index % distance)));
                round.set(offset_of!(Round, made), count);
                round.set(offset_of!(Round, distance), distance);
            });
        });
        b.when(self.drafting(slot).equals(drafting::TIMED), || round.set(offset_of!(Round, made), limits[0]));
    }

    /// Enters a position under the tokens before it. If it is the `last`, the entries that it replaces become candidates.
    fn enter(&self, slot: Scalar<'b>, [position, last]: [Scalar<'b>; 2], [latest, candidates]: [u32; 2]) {
        let (b, hash) = (self.b, self.b.variable(0u32));
        b.each(LONG, |back| {
            let token = self.token(slot, position - 1u32 - back);
            b.store(back * 4u32 + latest, token);
            hash.set((hash ^ token) * MULTIPLIER);
            // Keys have two tokens or four.
            b.when((back & 1u32).differs(0u32), || {
                let (record, index) = (hash >> lookup::shift(self.scheduler.context)).split(RECORD_ENTRIES);
                let (record, offset) = (slot * self.scheduler.table_records() + record, index * 4u32);
                b.when(position.equals(last), || {
                    let line = b.scratch(64);
                    b.read(LOOKUP, record, offset & !63u32, 64u32, line);
                    b.wait();
                    b.store(b.variable(candidates + 8) - back / 2u32 * 4u32, b.load(offset % 64u32 + line));
                });
                self.put(LOOKUP, (record, offset), position);
            });
        });
    }

    /// How many of the tokens before a position are the `latest`.
    fn matching(&self, slot: Scalar<'b>, position: Scalar<'b>, latest: u32) -> Scalar<'b> {
        let (b, count) = (self.b, self.b.variable(0u32));
        b.each(LONG, |back| {
            b.when(count.equals(back), || {
                let token = self.token(slot, position - 1u32 - back);
                b.when(token.equals(b.load(back * 4u32 + latest)), || count.increase(1u32));
            });
        });
        count
    }
}
