//! Passes a message round the ring of chips, until each has had every other's.
//!
//! A courier sends its nth flag only after it has read the last chip's message before that, and fills the box only after it has seen
//! that message's flag. Going back round the ring, the next chip has then read message n less the number of chips. So with that many
//! boxes in turn, none is overwritten too soon, and the sender needs no answer.

use vttc_isa::ethernet;
use vttc_isa::noc::MAX_BYTES;
use vttc_plan::abi::courier::*;
use vttc_plan::exchange::{BOX_BYTES, FLAG_BYTES, MESSAGE_BYTES};

use super::CHIP;
use crate::builder::{Builder, IntoScalar, Scalar, Statement};
use crate::lower::far::Purpose::{self, Message, Queue};
use crate::lower::far::{Kind, Step};

/// The NoC writes so many bytes at once, and a link sends no fewer.
const ATOMIC_BYTES: u32 = 16;

pub struct Courier<'b> {
    b: &'b Builder,
    chips: u32,
    /// Where its own message lies in scratch memory, and where another chip's does.
    pub own: u32,
    pub other: u32,
    /// A line for the flag that it sends, and one for what it reads of flags and registers.
    flag: u32,
    answers: u32,
}

/// What a courier's user does while a message goes round.
pub struct Hooks<'f, 'b> {
    /// May start reading the next message over its own.
    pub refill: &'f dyn Fn(),
    /// May [stage](Courier::stage) that one.
    pub restage: &'f dyn Fn(),
    /// Gets each other chip's place, and may start writing that chip's message.
    pub take: &'f dyn Fn(Scalar<'b>),
}

impl<'b> Courier<'b> {
    pub fn new(b: &'b Builder, chips: u32) -> Courier<'b> {
        let [own, other, flag, answers] =
            [MESSAGE_BYTES, MESSAGE_BYTES, FLAG_BYTES, 64].map(|bytes| b.scratch(bytes as usize));
        Courier { b, chips, own, other, flag, answers }
    }

    /// Starts copying its own next message to a box. That must have landed, and be whole lines of 64 bytes.
    pub fn stage(&self, bytes: Scalar<'b>) {
        self.fill_box(self.own, bytes);
    }

    /// Sends the message that is staged. `shares_link` is 0 unless other couriers take turns on the link in this exchange.
    pub fn circulate(&self, [bytes, shares_link]: [Scalar<'b>; 2], hooks: Hooks<'_, 'b>) {
        let b = self.b;
        self.send(bytes, shares_link);
        (hooks.refill)();
        b.each(self.chips - 1, |hop| {
            self.receive(bytes);
            b.when(hop.equals(self.chips - 2), hooks.restage);
            self.wait(Message);
            b.when(hop.less(self.chips - 2), || {
                self.fill_box(self.other, bytes);
                self.send(bytes, shares_link);
            });
            (hooks.take)((b.peek(CHIP, 0u32) - hop - 1u32) % self.chips);
        });
    }

    fn request(
        &self,
        (purpose, kind): (Purpose, Kind),
        end: u32,
        far: impl IntoScalar<'b>,
        near: impl IntoScalar<'b>,
        bytes: impl IntoScalar<'b>,
    ) {
        let b = self.b;
        let (far, near, bytes) = (far.operand(b), near.operand(b), bytes.operand(b));
        b.add(Statement::Far(Step::Request { purpose, kind, end, far, near, bytes }));
    }

    /// After its last message.
    pub fn finish(&self) {
        self.b.wait();
        self.b.add(Statement::Far(Step::End));
    }

    fn wait(&self, purpose: Purpose) {
        self.b.add(Statement::Far(Step::Wait(purpose)));
    }

    /// Where a message's flag is, given the loader's word for the first box.
    fn flag_of(&self, serial: Scalar<'b>, first: u32) -> Scalar<'b> {
        serial % self.chips * BOX_BYTES + self.b.load(first) + MESSAGE_BYTES
    }

    fn current_flag(&self, first: u32) -> Scalar<'b> {
        self.flag_of(self.b.load(SERIAL), first)
    }

    /// Starts copying a message between scratch memory and the box that has this flag.
    fn copy(&self, kind: Kind, end: u32, flag: Scalar<'b>, near: u32, bytes: Scalar<'b>) {
        let done = self.b.variable(0u32);
        self.b.repeat(|| {
            self.request((Message, kind), end, flag - bytes + done, done + near, (bytes - done).min(MAX_BYTES));
            done.increase(MAX_BYTES);
            done.less(bytes)
        });
    }

    /// Reads a word again and again, until the bits of a mask in it are as wanted.
    fn poll(&self, purpose: Purpose, end: u32, address: Scalar<'b>, mask: u32, wanted: impl IntoScalar<'b>) {
        // A flag starts a line.
        let (b, answer) = (self.b, self.answers + address.known().map_or(0, |register| register % 64));
        b.repeat(|| {
            self.request((purpose, Kind::Read), end, address, answer, 4u32);
            self.wait(purpose);
            (b.load(answer) & mask).differs(wanted)
        });
    }

    /// An Ethernet tile's box is not yet the next chip's, so it can have its flag at once.
    fn fill_box(&self, from: u32, bytes: Scalar<'b>) {
        let (b, serial) = (self.b, self.b.load(SERIAL) + 1u32);
        let flag = self.flag_of(serial, OUT + BOXES);
        b.store(self.flag, serial);
        self.copy(Kind::Write, OUT, flag, from, bytes);
        b.when(b.load(BY_ETHERNET).differs(0u32), || self.write_flag(flag));
    }

    fn write_flag(&self, flag: Scalar<'b>) {
        self.request((Message, Kind::Write), OUT, flag, self.flag, ATOMIC_BYTES);
    }

    /// The message is on its way to its box.
    fn send(&self, bytes: Scalar<'b>, shares_link: Scalar<'b>) {
        let b = self.b;
        b.store(SERIAL, b.load(SERIAL) + 1u32);
        b.when(b.load(BY_ETHERNET).equals(0u32), || {
            let flag = self.current_flag(OUT + BOXES);
            // The PCIe tile acknowledges a write before it has landed, but a read comes after it.
            self.wait(Message);
            self.request((Message, Kind::Read), OUT, flag - FLAG_BYTES, self.answers, 4u32);
            self.wait(Message);
            self.write_flag(flag);
        });
        b.when(b.load(BY_ETHERNET).differs(0u32), || self.transmit(bytes, shares_link));
    }

    /// Has the Ethernet tile copy the message to the far end of its link. The link idles while its queue is set. So one copy takes
    /// the flag too, in its last packet, and the next courier gets its turn while that copy runs.
    fn transmit(&self, bytes: Scalar<'b>, shares_link: Scalar<'b>) {
        use ethernet::{BUSY, COMMAND, COPY, DESTINATION, SIZE, SOURCE, STATUS};
        let b = self.b;
        let [from, to] = [OUT + BOXES, FAR_BOXES].map(|first| self.current_flag(first) - bytes);
        let later = [(SIZE, bytes + ATOMIC_BYTES), (DESTINATION, to), (COMMAND, COPY.scalar(b))];
        self.await_turn();
        self.poll(Queue, OUT, STATUS.scalar(b), BUSY, 0u32);
        self.wait(Message);
        self.request((Queue, Kind::Set), OUT, SOURCE, from, 4u32);
        for (register, value) in later {
            b.add(Statement::Far(Step::SetAnother { register, value: value.operand(b) }));
        }
        // The manual asks for this before the next look at the status.
        self.request((Queue, Kind::Read), OUT, COMMAND, self.answers + COMMAND % 64, 4u32);
        self.wait(Queue);
        b.when(shares_link.differs(0u32), || {
            b.store(TURNS_PASSED, b.load(TURNS_PASSED) + 1u32);
            self.request((Queue, Kind::Write), NEXT, TURNS_GIVEN, TURNS_PASSED, 4u32);
        });
    }

    fn await_turn(&self) {
        let (b, spent) = (self.b, self.b.load(TURNS_PASSED) - self.b.load(FIRST_TURN));
        b.repeat(|| {
            b.add(Statement::Far(Step::Fence));
            b.load(TURNS_GIVEN).equals(spent)
        });
    }

    /// Starts reading the last chip's message, once it is there.
    fn receive(&self, bytes: Scalar<'b>) {
        let (b, flag) = (self.b, self.current_flag(IN + BOXES));
        self.poll(Message, IN, flag, u32::MAX, b.load(SERIAL));
        // Nothing promises that a link's packets reach L1 in their order.
        b.when(b.load(COUNTS_WRITES).differs(0u32), || {
            self.poll(Queue, IN, ethernet::UNFINISHED_WRITES.scalar(b), u32::MAX, 0u32);
        });
        // The last message may still be on its way to the result, and the next one must land before it is sent.
        b.wait();
        self.copy(Kind::Read, IN, flag, self.other, bytes);
    }
}
