//! Copies parts of the caches at the start of a step, for a sequence that goes on from what others may still want.
//!
//! A prompt that shares only the start of a page gets a copy of that page. A sequence that moves to another version of
//! the state takes its windows along. Recurrent ops need no copy, since they read one version and write another.

use std::mem::offset_of;

use vttc_plan::mailbox::Step;

use crate::builder::{Builder, Scalar};
use crate::{CacheLayout, Cost, Items, Kernel, Name, Operand, Records, STEP, Timing};

/// The scheduler's list, with a [`Copy`] for each of [`Step::copies`].
pub const COPIES: Name = Name("copies");
/// A command takes at most these.
#[rustfmt::skip]
pub const CACHES: [Name; 12] = [
    Name("cache 0"), Name("cache 1"), Name("cache 2"), Name("cache 3"), Name("cache 4"), Name("cache 5"),
    Name("cache 6"), Name("cache 7"), Name("cache 8"), Name("cache 9"), Name("cache 10"), Name("cache 11"),
];

const ITEMS: usize = 24;
const PIECE_BYTES: usize = 8 << 10;

/// Each pair is from where and to where. If they are equal, there is nothing to copy.
#[repr(C)]
pub(super) struct Copy {
    pub pages: [u32; 2],
    pub versions: [u32; 2],
}

pub(super) fn list(slots: u32) -> Records {
    Records::list((slots as usize * size_of::<Copy>()).next_multiple_of(64), 1)
}

/// The caches' records are dealt out to the items in turn.
#[derive(Clone, Debug, PartialEq)]
pub struct CopyCaches {
    pub caches: Vec<CacheLayout>,
    pub slots: u32,
}

impl Kernel for CopyCaches {
    fn name(&self) -> String {
        "copy caches".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let caches = self.caches.iter().zip(CACHES).map(|(cache, name)| name.updated(cache.records()).looked_up());
        [Operand::step(), COPIES.read(list(self.slots)).looked_up()].into_iter().chain(caches).collect()
    }

    fn items(&self) -> Items {
        Items::per_step(ITEMS)
    }

    /// Hardly any step has something to copy.
    fn cost(&self, _: Timing) -> Cost {
        Cost::each_item(0.0)
    }

    fn define(&self, b: &Builder) {
        let (entry, piece) = (b.scratch(64), b.scratch(PIECE_BYTES));
        b.await_inputs();
        b.each(b.peek(STEP, offset_of!(Step, copies)), |index| {
            b.read(COPIES, 0u32, index * size_of::<Copy>(), size_of::<Copy>(), entry);
            b.wait();
            let record = b.variable(b.item());
            for (cache, name) in self.caches.iter().zip(CACHES) {
                let pair = if cache.ring.is_some() { offset_of!(Copy, versions) } else { offset_of!(Copy, pages) };
                let [from, to] = [0, 4].map(|side| b.load(entry as usize + pair + side));
                let count = cache.records().per_row;
                b.when(from.differs(to), || {
                    b.each((b.variable(count as usize + ITEMS - 1) - record) / ITEMS, |_| {
                        let records = [from, to].map(|side| side * count + record);
                        copy_record(b, name, records, cache.record_bytes(), piece);
                        record.increase(ITEMS);
                    });
                    record.set(record - count);
                });
            }
        });
    }
}

fn copy_record<'b>(b: &'b Builder, cache: Name, [from, to]: [Scalar<'b>; 2], bytes: usize, piece: u32) {
    b.each(bytes.div_ceil(PIECE_BYTES), |index| {
        let done = index * PIECE_BYTES;
        let length = (b.variable(bytes) - done).min(PIECE_BYTES);
        b.read(cache, from, done, length, piece);
        b.wait();
        b.write(cache, to, done, length, piece);
        b.wait();
    });
}
