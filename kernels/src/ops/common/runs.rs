//! Walks a step's rows for an op with recurrent state, a *run* at a time: consecutive positions of one sequence that all
//! go to the same version of the state.

use std::mem::offset_of;

use vttc_plan::mailbox::Row;

use crate::RowSet;
use crate::builder::{Builder, Scalar};

/// In place of a version. A row that is to store nothing has it too.
pub const NO_VERSION: i32 = -1;

#[derive(Clone, Copy)]
pub struct Run<'b> {
    pub first_row: Scalar<'b>,
    pub rows: Scalar<'b>,
    /// Its first position, modulo the period.
    pub place: Scalar<'b>,
    /// The version that must hold the state after it, if any.
    pub kept_in: Scalar<'b>,
}

type Work<'f, 'b> = &'f dyn Fn(Run<'b>, &dyn Fn());

pub struct Runs<'f, 'b> {
    /// No run goes past a multiple of this many positions.
    pub period: u32,
    /// Starts reading a row's inputs. It also takes the row's index in its run, and its position modulo the period.
    pub read_row: &'f dyn Fn([Scalar<'b>; 3]),
    /// Takes up a version of the state, or zeros for none, for a run at this place. The first run always needs it.
    pub load: &'f dyn Fn(Scalar<'b>, Scalar<'b>),
    /// Does a run. It calls its second argument once, to start the next run's reads, and sees to all waiting.
    pub work: Work<'f, 'b>,
}

impl<'b> Runs<'_, 'b> {
    pub fn define(&self, b: &'b Builder) {
        let rows = b.row_count(RowSet::All);
        let [slot, position, from, to] =
            [offset_of!(Row, slot), offset_of!(Row, position), offset_of!(Row, state_from), offset_of!(Row, state_to)]
                .map(|field| move |row: Scalar<'b>| b.row_field(row, field));
        // The rows from `first` to `end` are those that have been read ahead.
        let (first, end, held) = (b.variable(0u32), b.variable(0u32), b.variable(NO_VERSION));
        let read_next = || {
            b.when(end.less(rows), || {
                let (place, version) = (position(end) % self.period, to(end));
                let limit = b.variable((end + self.period - place).min(rows));
                // Two sequences' rows may both store nothing.
                let change = |row: Scalar<'b>| (to(row) ^ version) | (from(row) ^ version);
                // A sequence never returns to a version, so the last row mostly answers for all.
                let last = limit - 1u32;
                b.when((change(last) | (slot(last) ^ slot(end))).equals(0u32), || end.set(last));
                b.repeat(|| {
                    end.increase(1u32);
                    b.when(end.less(limit), || b.when(change(end).differs(0u32), || limit.set(end)));
                    end.less(limit)
                });
                b.errand(|| b.each(end - first, |index| (self.read_row)([first + index, index, index + place])));
            });
        };
        read_next();
        b.repeat(|| {
            let (start, version) = (position(first), b.variable(from(first)));
            let place = start % self.period;
            b.when(start.equals(0u32), || {
                version.set(NO_VERSION);
                held.set(0u32);
            });
            b.when(version.differs(held), || (self.load)(version, place));
            held.set(to(first));
            let run = Run { first_row: b.variable(first), rows: end - first, place, kept_in: b.variable(held) };
            b.when(end.less(rows), || b.when(to(end).equals(held), || run.kept_in.set(NO_VERSION)));
            first.set(end);
            (self.work)(run, &read_next);
            first.less(rows)
        });
        b.wait();
    }
}
