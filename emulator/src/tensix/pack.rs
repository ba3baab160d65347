//! PACR: from Dst to L1, as raw words, bf16, f16, BFP8 or bytes. It can add f32 to what L1 has.

use super::state::{ADDRESS_MASKS, State};
use super::unpack::{BF16, BFP8, F16, INT8};
use super::{Pushed, Surroundings, Tensix, dst};
use crate::l1_ports::Client;
use crate::memory::{L1_BYTES, span};
use crate::races::units::Unit;
use crate::{Refusal, field};

/// Ties go away from zero, NaN becomes infinite, and whatever is left with a zero exponent becomes +0.
fn to_bf16(bits: u32) -> u16 {
    let magnitude = ((bits & 0x7FFF_FFFF).min(0x7F80_0000) + 0x8000) >> 16;
    if magnitude < 0x80 { 0 } else { (bits >> 16 & 0x8000 | magnitude) as u16 }
}

/// Ties go away from zero, and too large a number becomes all ones.
fn to_f16(bits: u32) -> u16 {
    let (sign, magnitude) = (bits >> 16 & 0x8000, ((bits & 0x7FFF_FFFF).min(0x7F80_0000) + 0x1000) >> 13);
    if magnitude < 0x400 { 0 } else { (sign | magnitude.saturating_sub(112 << 10).min(0x7FFF)) as u16 }
}

/// As IEEE adds, with subnormals flushed.
fn sum(old: u32, new: u32) -> u32 {
    let flushed = |bits: u32| if field(bits, 23, 8) == 0 { bits & 1 << 31 } else { bits };
    let sum = f32::from_bits(flushed(old)) + f32::from_bits(flushed(new));
    if sum.is_nan() { 0x7FC0_0000 } else { flushed(sum.to_bits()) }
}

/// A row's shared exponent and its codes. Each value is rounded to 7 bits, and again to the place of the largest.
fn to_bfp8(row: &[u32; 16]) -> (u8, [u8; 16]) {
    let magnitudes = row.map(|bits| (((bits & 0x7FFF_FFFF).min(0x7F80_0000) >> 16) + 1) & !1);
    let top = magnitudes.iter().fold(0, |top, magnitude| top.max(magnitude >> 7));
    let codes = std::array::from_fn(|column| {
        let (exponent, digits) = (magnitudes[column] >> 7, magnitudes[column] & 0x7F | 0x80);
        let shift = top - exponent;
        let code = if exponent == 0 || shift >= 8 { 0 } else { ((digits + (1 << shift)) >> (shift + 1)).min(127) };
        (code | if code == 0 { 0 } else { row[column] >> 31 << 7 }) as u8
    });
    (top as u8, codes)
}

/// Checks that nothing more is asked for than is modelled. Returns the format, and whether the values are added.
fn format_of(state: State) -> Result<(u32, bool), Refusal> {
    let format = field(state.get(1)?, 25, 4);
    require!(matches!(format, 0 | F16 | BF16 | BFP8 | 8 | INT8), "the packer's format {format} is not modelled");
    state.expect(70, 0x5F_FFF2, format * 0x110)?;
    state.expect(18, if matches!(format, 0 | 8) { 0x9 } else { 0xF }, if format == F16 { 9 } else { 1 })?;
    state.expect(2, 0x3C, 0)?;
    state.expect(20, u32::MAX, 0)?;
    state.expect(24, 0x7_FFFF, 0xFFFF)?;
    state.expect(68, 0xFFFF, 0)?;
    let adds = state.expect(71, if format == 0 { 0x17_FFFF } else { 0x1F_FFFF }, 0)? & 1 << 19 != 0;
    require!(!adds || state.get(70)? & 4 != 0, "zeros overwrite the packer's sums unless bit 2 of register 70 is set");
    let reads = field(state.expect(28, 1 << 23, 0)?, 8, 8);
    require!((1..=16).contains(&reads), "the packer's reads per plane, in register 28, must be 1 to 16");
    Ok((format, adds))
}

impl Tensix {
    pub(super) fn pack(&mut self, index: usize, pushed: &Pushed, around: &mut Surroundings) -> Result<(), Refusal> {
        let (word, thread) = (pushed.word, &self.threads[index]);
        let state = self.configuration.of(thread)?;
        let (format, adds) = format_of(state)?;
        let size = match format {
            BFP8 | INT8 => 1,
            F16 | BF16 => 2,
            _ => 4,
        };
        let [input, output] = &thread.addresses[2];
        let columns = output[0].get("packer X")? as usize + 1;
        let row_count = match (field(word, 8, 4), columns) {
            (0, 16) => 4,
            (1, 8 | 16) => 1,
            (3, 16) => 2,
            (rows, _) => refuse!("the packer cannot take {columns} columns with the row selection {rows}"),
        };
        require!(input[0].get("packer X")? == 0, "the packer's first X counter must be zero");
        let skipped = u64::from(input[1].times("packer Y", || Ok(state.get(12)? >> 16))?)
            + u64::from(input[2].times("packer Z", || Ok(state.get(13)? & 0xFFFF))?)
            + u64::from(input[3].times("packer W", || Ok(state.get(13)? >> 16))?);
        let (skipped, row_bytes) = (skipped as usize, 16 * size);
        require!(skipped % row_bytes == 0, "the packer's input starts within a row");
        let rows = dst::rows((skipped / row_bytes + state.expect(180, 0x3F000, 0)? as usize) % 1024, row_count)?;
        require!(rows.start % 4 + row_count <= 4, "the packer reads only within four aligned rows at a time");
        require!(size == 4 || columns == 16, "narrow values are packed in whole rows");
        let [exponent_address, address] = match self.pack_address {
            Some(addresses) => addresses.map(|address| address as u64),
            None => {
                let unused = output[2].get("packer output Z")? | output[3].get("packer output W")?;
                require!(unused == 0, "the packer's output Z and W counters must be zero");
                state.expect(17, 0x3FFFF, 0)?;
                let offset = output[1].times("packer output Y", || Ok(state.get(14)? >> 16))?;
                require!(offset % 16 == 0, "the packer's output starts within a line of L1");
                let start = u64::from(state.get(69)?.wrapping_add(1 + offset / 16)) * 16;
                [start, start + if size == 1 { 16 * u64::from(state.get(68)? >> 16) } else { 0 }]
            }
        };
        let bytes = span("L1", L1_BYTES, address, row_count * columns * size)?;
        let exponents = span("L1", L1_BYTES, exponent_address, if format == BFP8 { row_count } else { 0 })?;
        require!(word & 1 == 0 || exponents.end.is_multiple_of(16), "padding of the exponents is not modelled");
        self.pack_address = (word & 1 == 0).then_some([exponents.end, bytes.end]);
        self.held_pack = (word & 1 == 0 && size == 4 && row_count == 4).then_some((index, rows.start / 256));

        if let (Some(hazards), Some(races)) = (&mut self.hazards, &mut around.races) {
            let issued = hazards.issue(index, Unit::Packer);
            hazards.use_state(issued, state.id)?;
            hazards.use_dst(issued, rows.clone(), false)?;
            for bytes in [&exponents, &bytes].into_iter().filter(|bytes| !bytes.is_empty()) {
                races.tensix_access(pushed.core, pushed.pc, issued, &hazards.finished[index], bytes.clone())?;
            }
        }
        for (row, at) in rows.clone().zip(exponents) {
            around.l1[at] = if self.arithmetic { to_bfp8(self.dst.row(row)).0 } else { 0 };
        }
        // Narrower values come no faster than bf16, which is the narrowest that was measured.
        let (length, target) = ((row_count * columns * size.max(2)) as u64, &mut around.l1[bytes]);
        let words = rows.clone().flat_map(|row| &self.dst.row(row)[..columns]);
        match (self.arithmetic, size) {
            (false, _) => match &mut self.noise {
                Some(noise) => noise.fill(target),
                None => target.fill(0),
            },
            (true, 1) if format == INT8 => {
                let byte = |word: u32| (word >> 24 & 0x80 | (word & 0x7FFF_FFFF).min(127)) as u8;
                target.iter_mut().zip(words).for_each(|(to, &word)| *to = byte(word))
            }
            (true, 2) if format == F16 => {
                target.as_chunks_mut().0.iter_mut().zip(words).for_each(|(to, &word)| *to = to_f16(word).to_le_bytes())
            }
            (true, 4) if adds => (target.as_chunks_mut().0.iter_mut().zip(words))
                .for_each(|(to, &word)| *to = sum(u32::from_le_bytes(*to), word).to_le_bytes()),
            (true, 1) => {
                target.as_chunks_mut().0.iter_mut().zip(rows).for_each(|(to, row)| *to = to_bfp8(self.dst.row(row)).1)
            }
            (true, 4) => target.as_chunks_mut().0.iter_mut().zip(words).for_each(|(to, word)| *to = word.to_le_bytes()),
            _ => {
                target.as_chunks_mut().0.iter_mut().zip(words).for_each(|(to, &word)| *to = to_bf16(word).to_le_bytes())
            }
        }

        let rate = if adds { around.parameters.pack_add_rate } else { around.parameters.pack_rate };
        let (start, alone) = (self.enter(index, Unit::Packer, 0), length.div_ceil(rate));
        let end = start + alone + around.ports.delay(Client::Packer, start, alone, length, around.parameters);
        self.occupy(index, Unit::Packer, end, end + around.parameters.pack_latency);
        let thread = &mut self.threads[index];
        let mode = thread.settings.get(37 + field(word, 15, 2) as usize)?;
        require!(mode & 0x400 == 0, "the packer's output has no carriage return");
        for (channel, counters) in (0..).zip(&mut thread.addresses[2]) {
            counters[1].apply(mode >> (6 * channel), 4, ADDRESS_MASKS[1]);
            match field(mode, 12 + 2 * channel, 2) {
                step @ (0 | 1) => counters[2].add(step, ADDRESS_MASKS[2]),
                _ => counters[2].set(0),
            }
        }
        Ok(())
    }
}
