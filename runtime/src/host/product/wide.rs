//! The host twin of the wide product. Here an item is one band of one panel.

use std::ops::Range;

use vttc_plan::activations::PANEL;
use vttc_plan::patches::{Patches, ROW_BYTES};
use vttc_plan::{Access, WideProduct};
use zerocopy::IntoBytes;

use super::{Band, Multiplier, format_of, operands_of, tiles};
use crate::host::backend::Backend;
use crate::host::memory::Memory;

fn rows(wide: &WideProduct, memory: &Memory) -> Result<u32, String> {
    Ok(memory.word(memory.manifest().row_set(wide.product.rows).count)?.min(wide.product.tokens))
}

impl Multiplier {
    pub fn wide_item_count(wide: &WideProduct, memory: &Memory) -> Result<u32, String> {
        Ok(rows(wide, memory)?.div_ceil(PANEL) * wide.bands)
    }

    /// The next wide product has other activations.
    pub fn forget_panel(&mut self) {
        self.panel = None;
    }

    #[inline(always)]
    pub fn wide_items<B: Backend>(
        &mut self,
        backend: B,
        wide: &WideProduct,
        operands: &[Access],
        memory: &Memory,
        items: Range<u32>,
    ) -> Result<(), String> {
        let (product, rows) = (&wide.product, rows(wide, memory)?);
        let (format, operands) = (format_of(product)?, operands_of(product, operands)?);
        let per_band = if product.by_tile { tiles(product) } else { 1 };
        for (panel, band) in items.map(|item| (item / wide.bands, item % wide.bands)) {
            if self.panel.replace(panel) != Some(panel) {
                let tokens = rows.saturating_sub(panel * PANEL).min(PANEL);
                self.take_rows(backend, product, (operands.x, panel), tokens, memory)?;
            }
            let stored = memory.constants(operands.weights, (wide.skipped_bands + band) * per_band, per_band)?;
            self.multiply(backend, format, &Band { stored, columns: product.columns as usize, first_tile: 0 });
            match wide.patches {
                Some(patches) => {
                    self.write_patch(patches, operands.result, [band, panel, rows.div_ceil(PANEL)], memory)?
                }
                None => self.write::<B>(product, &operands, [panel * PANEL, wide.first_band + band], memory)?,
            }
        }
        Ok(())
    }

    fn write_patch(
        &self,
        patches: Patches,
        totals: &Access,
        [band, panel, panels]: [u32; 3],
        memory: &Memory,
    ) -> Result<(), String> {
        let [record, start] = patches.locate(band, panel, panels);
        for (token, total) in (0..).zip(&self.totals[..self.tokens]) {
            for (group, row) in (0..).zip(total.as_bytes().chunks(ROW_BYTES as usize)) {
                memory.write(totals, record, (start + patches.row_offset(token, group)) as usize, row)?;
            }
        }
        Ok(())
    }
}
