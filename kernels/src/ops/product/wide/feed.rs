//! The leader's part of a wide product: it gathers each block of the activations and multicasts it.
//!
//! Blocks take turns in two places of every core's L1. The workers count on the leader how often they have finished with
//! each place, and the leader tells them how many blocks have landed.

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::abi;

use super::{Argument, Wide, argument};
use crate::X;
use crate::builder::{Builder, IntoScalar, Scalar, Statement};
use crate::lower::wide::Step;

pub fn feed<'b>(b: &'b Builder, wide: &Wide, panels: Scalar<'b>) {
    let workers = b.variable(argument(b, Argument::Fed));
    // An eager run has a barrier after each product, so each must be fed by itself.
    b.when(b.load(abi::EAGER).differs(0u32), || workers.set(argument(b, Argument::Workers)));
    b.when(workers.differs(0u32), || {
        let blocks = argument(b, Argument::Rounds) * wide.tiles();
        let await_place = |count: Scalar<'b>| {
            let [place, times] = [count % 2u32, count / 2u32 * workers].map(|scalar| scalar.operand(b));
            b.add(Statement::Wide(Step::AwaitFinished { place, times }));
        };
        b.await_inputs();
        let place = |count: Scalar<'b>| count % 2u32 * abi::BLOCK_BYTES + abi::BLOCKS;
        let fetch = |count: Scalar<'b>| {
            gather(b, count % wide.tiles() * wide.product.stored().activations().panels(), place(count), panels)
        };
        fetch(0u32.scalar(b));
        b.each(blocks, |count| {
            b.wait();
            await_place(count);
            // The next block comes in while the first packet is on its way.
            multicast(b, place(count), panels, || b.when((count + 1u32).less(blocks), || fetch(count + 1u32)));
            b.add(Statement::Wide(Step::Announce((count + 1u32).operand(b))));
        });
        await_place(blocks);
        await_place(blocks + 1u32);
        b.wait();
        b.add(Statement::Wide(Step::EndFeeding));
    });
}

fn gather<'b>(b: &'b Builder, first_record: Scalar<'b>, place: Scalar<'b>, panels: Scalar<'b>) {
    b.each(panels, |panel| b.read(X, first_record + panel, 0u32, abi::PANEL_BYTES, panel * abi::PANEL_BYTES + place));
}

fn multicast<'b>(b: &'b Builder, place: Scalar<'b>, panels: Scalar<'b>, after_the_first: impl FnOnce()) {
    let (at, end) = (b.variable(place), panels * abi::PANEL_BYTES + place);
    let send = || {
        let [address, bytes] = [at, (end - at).min(MAX_BYTES)].map(|scalar| scalar.operand(b));
        b.add(Statement::Wide(Step::Multicast { address, bytes }));
        at.increase(MAX_BYTES);
    };
    send();
    after_the_first();
    b.when(at.less(end), || {
        b.repeat(|| {
            send();
            at.less(end)
        })
    });
}
