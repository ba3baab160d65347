//! Passes a message round the ring of chips, until each has had every other's.
//!
//! A courier sends its nth message only after it has read the one before from the last chip. Going back round the ring, the next
//! chip has then read message n less the number of chips. So with that many boxes in turn, none is overwritten too soon, and the
//! sender needs no answer.

use vttc_isa::ethernet;
use vttc_isa::noc::MAX_BYTES;
use vttc_plan::abi::courier::*;
use vttc_plan::exchange::{BOX_BYTES, FLAG_BYTES};

use super::CHIP;
use crate::builder::{Builder, IntoScalar, Scalar, Statement};
use crate::lower::far::{Kind, Step};

/// The NoC writes so many bytes at once, and a link sends no fewer.
const ATOMIC_BYTES: u32 = 16;

pub struct Courier<'b> {
    b: &'b Builder,
    chips: u32,
    /// A copy of a box.
    image: u32,
    /// A line for what it reads of flags and registers.
    answers: u32,
}

impl<'b> Courier<'b> {
    pub fn new(b: &'b Builder, chips: u32) -> Courier<'b> {
        Courier { b, chips, image: b.scratch(BOX_BYTES as usize), answers: b.scratch(64) }
    }

    /// Where a message lies in scratch memory.
    pub fn message(&self) -> u32 {
        self.image + FLAG_BYTES
    }

    /// Sends the message, which must have landed. `take` then gets each other chip's place, with that chip's message in the same
    /// memory. `shares_link` is 0 unless other couriers take turns on the link in this exchange.
    pub fn circulate(&self, bytes: Scalar<'b>, shares_link: Scalar<'b>, take: impl FnOnce(Scalar<'b>)) {
        let b = self.b;
        self.send(bytes, shares_link);
        b.each(self.chips - 1, |hop| {
            self.receive(bytes);
            b.when(hop.less(self.chips - 2), || self.send(bytes, shares_link));
            take((b.peek(CHIP, 0u32) - hop - 1u32) % self.chips);
        });
        b.wait();
    }

    fn request(
        &self,
        kind: Kind,
        end: u32,
        far: impl IntoScalar<'b>,
        near: impl IntoScalar<'b>,
        bytes: impl IntoScalar<'b>,
    ) {
        let b = self.b;
        let (far, near, bytes) = (far.operand(b), near.operand(b), bytes.operand(b));
        b.add(Statement::Far(Step::Request { kind, end, far, near, bytes }));
    }

    fn wait(&self) {
        self.b.add(Statement::Far(Step::Wait));
    }

    /// The box of the latest message, given the loader's word for the first box.
    fn current_box(&self, first: u32) -> Scalar<'b> {
        self.b.load(SERIAL) % self.chips * BOX_BYTES + self.b.load(first)
    }

    /// Calls `body` with the offset in a box and the length of each packet of a message.
    fn packets(&self, bytes: Scalar<'b>, body: impl FnOnce(Scalar<'b>, Scalar<'b>)) {
        let done = self.b.variable(0u32);
        self.b.repeat(|| {
            body(done + FLAG_BYTES, (bytes - done).min(MAX_BYTES));
            done.increase(MAX_BYTES);
            done.less(bytes)
        });
    }

    /// Reads a word again and again, until the bits of a mask in it are as wanted.
    fn poll(&self, end: u32, address: Scalar<'b>, mask: u32, wanted: impl IntoScalar<'b>) {
        // A box starts a line.
        let (b, answer) = (self.b, self.answers + address.known().map_or(0, |register| register % 64));
        b.repeat(|| {
            self.request(Kind::Read, end, address, answer, 4u32);
            self.wait();
            (b.load(answer) & mask).differs(wanted)
        });
    }

    fn send(&self, bytes: Scalar<'b>, shares_link: Scalar<'b>) {
        let b = self.b;
        let serial = b.load(SERIAL) + 1u32;
        b.store(SERIAL, serial);
        b.store(self.image, serial);
        let own = self.current_box(OUT + BOXES);
        self.packets(bytes, |offset, length| self.request(Kind::Write, OUT, own + offset, offset + self.image, length));
        b.when(b.load(BY_ETHERNET).equals(0u32), || {
            // The PCIe tile acknowledges a write before it has landed, but a read comes after it.
            self.wait();
            self.request(Kind::Read, OUT, own + bytes, self.answers, 4u32);
            self.wait();
        });
        self.request(Kind::Write, OUT, own, self.image, ATOMIC_BYTES);
        self.wait();
        b.when(b.load(BY_ETHERNET).differs(0u32), || {
            self.await_turn();
            let far = self.current_box(FAR_BOXES);
            self.packets(bytes, |offset, length| self.transmit(own + offset, far + offset, length));
            self.transmit(own, far, ATOMIC_BYTES.scalar(b));
            b.when(shares_link.differs(0u32), || {
                b.store(TURNS_PASSED, b.load(TURNS_PASSED) + 1u32);
                self.request(Kind::Write, NEXT, TURNS_GIVEN, TURNS_PASSED, 4u32);
            });
        });
    }

    fn await_turn(&self) {
        let (b, spent) = (self.b, self.b.load(TURNS_PASSED) - self.b.load(FIRST_TURN));
        b.repeat(|| {
            b.add(Statement::Far(Step::Fence));
            b.load(TURNS_GIVEN).equals(spent)
        });
    }

    /// Has the Ethernet tile copy some of its L1 to the far end of its link.
    fn transmit(&self, from: Scalar<'b>, to: Scalar<'b>, bytes: Scalar<'b>) {
        use ethernet::{BUSY, COMMAND, COPY, DESTINATION, SIZE, SOURCE, STATUS};
        for (register, value) in [(SOURCE, from), (SIZE, bytes), (DESTINATION, to), (COMMAND, COPY.scalar(self.b))] {
            self.request(Kind::Set, OUT, register, value, 4u32);
        }
        // The manual asks for this before a look at the status.
        self.request(Kind::Read, OUT, COMMAND, self.answers + COMMAND % 64, 4u32);
        self.poll(OUT, STATUS.scalar(self.b), BUSY, 0u32);
    }

    fn receive(&self, bytes: Scalar<'b>) {
        let (b, own) = (self.b, self.current_box(IN + BOXES));
        self.poll(IN, own, u32::MAX, b.load(SERIAL));
        // Nothing promises that a link's packets reach L1 in their order.
        b.when(b.load(COUNTS_WRITES).differs(0u32), || {
            self.poll(IN, ethernet::UNFINISHED_WRITES.scalar(b), u32::MAX, 0u32);
        });
        // The last message may still be on its way to the result.
        b.wait();
        self.packets(bytes, |offset, length| self.request(Kind::Read, IN, own + offset, offset + self.image, length));
        self.wait();
    }
}
