//! Chip 0 alone talks to the host: it schedules and samples, and hands each step to the others.

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::exchange::Exchange;

use super::courier::{Courier, Hooks};
use super::{CHIP, chip_operand};
use crate::builder::{Builder, IntoScalar, Scalar};
use crate::ops::copy::COPIES;
use crate::{Cost, Items, Kernel, Name, Operand, PromptStep, Records, STEP, Timing};

/// A lane program that does nothing on the other chips.
#[derive(Clone, Debug)]
pub struct OnFirstChip<K>(pub K);

impl<K: Kernel> Kernel for OnFirstChip<K> {
    fn name(&self) -> String {
        self.0.name()
    }

    fn operands(&self) -> Vec<Operand> {
        self.0.operands().into_iter().chain([chip_operand()]).collect()
    }

    fn items(&self) -> Items {
        self.0.items()
    }

    fn limits(&self) -> Result<(), String> {
        self.0.limits()
    }

    fn cost(&self, timing: Timing) -> Cost {
        self.0.cost(timing)
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        self.0.prompt_clocks(step)
    }

    fn define(&self, b: &Builder) {
        b.await_inputs();
        b.when(b.peek(CHIP, 0u32).equals(0u32), || self.0.define(b));
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct HandOver {
    chips: u32,
    /// What the scheduler has written.
    parts: [(Name, Records); 2],
}

impl HandOver {
    pub fn new(scheduler: &dyn Kernel, chips: u32) -> HandOver {
        HandOver { chips, parts: [STEP, COPIES].map(|name| (name, scheduler.operand(name).records)) }
    }

    /// Each packet of the parts: its operand, and its offset there, its length and its offset in the message.
    fn packets(&self) -> Vec<(Name, [u32; 3])> {
        let (mut packets, mut start) = (Vec::new(), 0);
        for (name, records) in &self.parts {
            let bytes = records.bytes.expect("the scheduler knows its sizes");
            let packet = |done: u32| (*name, [done, (bytes - done).min(MAX_BYTES), start + done]);
            packets.extend((0..bytes).step_by(MAX_BYTES as usize).map(packet));
            start += bytes;
        }
        packets
    }
}

impl Kernel for HandOver {
    fn name(&self) -> String {
        "hand over".into()
    }

    fn operands(&self) -> Vec<Operand> {
        self.parts.iter().map(|(name, records)| name.updated(records.clone())).chain([chip_operand()]).collect()
    }

    fn items(&self) -> Items {
        Items::per_step(1)
    }

    fn as_exchange(&self) -> Option<Exchange> {
        Some(Exchange::Step)
    }

    /// Every chip sends, as in any exchange, since that is what keeps the boxes safe.
    fn define(&self, b: &Builder) {
        let (courier, packets) = (Courier::new(b, self.chips), self.packets());
        b.await_inputs();
        for &(name, [offset, bytes, at]) in &packets {
            b.read(name, 0u32, offset, bytes, courier.own + at);
        }
        b.wait();
        let bytes: u32 = packets.iter().map(|(_, [_, bytes, _])| bytes).sum();
        let take = |chip: Scalar| {
            b.when(chip.equals(0u32), || {
                for &(name, [offset, bytes, at]) in &packets {
                    b.write(name, 0u32, offset, bytes, courier.other + at);
                }
            });
        };
        courier.stage(bytes.scalar(b));
        courier
            .circulate([bytes, 0].map(|word| word.scalar(b)), Hooks { refill: &|| {}, restage: &|| {}, take: &take });
        courier.finish();
    }
}
