//! The host twin of the product with experts. Here an item is one band of one group's expert.

use std::ops::Range;

use vttc_plan::experts::ExpertProduct;
use vttc_plan::{Access, Addend};
use zerocopy::IntoBytes;

use super::{Band, Multiplier, format_of};
use crate::host::backend::Backend;
use crate::host::memory::Memory;
use crate::host::vectors::{add, lanes};

#[derive(Default)]
pub struct Experts {
    /// Each one's expert and choices.
    groups: Vec<(u32, Vec<u32>)>,
    /// The group whose activations the multiplier has.
    held: Option<u32>,
}

impl Experts {
    pub fn new(op: &ExpertProduct, operands: &[Access], memory: &Memory) -> Result<Experts, String> {
        let mut record = vec![0; op.mixture.steering_bytes() as usize];
        memory.read(&operands[ExpertProduct::GROUPS], 0, 0, &mut record)?;
        Ok(Experts { groups: op.mixture.groups(&record), held: None })
    }

    pub fn item_count(&self, op: &ExpertProduct) -> u32 {
        self.groups.len() as u32 * op.bands
    }

    #[inline(always)]
    pub fn items<B: Backend>(
        &mut self,
        (backend, multiplier): (B, &mut Multiplier),
        op: &ExpertProduct,
        operands: &[Access],
        memory: &Memory,
        items: Range<u32>,
    ) -> Result<(), String> {
        let (product, format) = (&op.product, format_of(&op.product)?);
        for (group, band) in items.map(|item| (item / op.bands, item % op.bands)) {
            let (expert, choices) = self.groups.get(group as usize).ok_or("its groups changed while it ran")?;
            if self.held.replace(group) != Some(group) {
                let x = (&operands[ExpertProduct::X], group * super::tiles(product));
                multiplier.take_rows(backend, product, x, choices.len() as u32, memory)?;
            }
            let record = expert * op.bands + band;
            let stored = memory.constant(&operands[ExpertProduct::WEIGHTS], record)?;
            backend.band(multiplier, format, &Band { stored, columns: product.columns as usize, first_tile: 0 });

            let (is_biased, mut biases) = (product.addend != Addend::None, [0f32; 32]);
            if is_biased {
                memory.read(
                    &operands[ExpertProduct::BIASES],
                    record / 8,
                    record as usize % 8 * 128,
                    biases.as_mut_bytes(),
                )?;
            }
            for (choice, total) in choices.iter().zip(&multiplier.totals) {
                let mut out = *total;
                if is_biased {
                    out = lanes!(32, |i| add::<B>(out[i], biases[i]));
                }
                let record = choice * product.row_records + band / 8;
                memory.write(&operands[ExpertProduct::RESULT], record, band as usize % 8 * 128, out.as_bytes())?;
            }
        }
        Ok(())
    }
}
