//! UNPACR: from L1 to SrcA, SrcB or Dst.

use super::state::{ADDRESS_MASKS, State};
use super::{Pushed, Surroundings, Tensix, Thread, dst};
use crate::l1_ports::Client;
use crate::memory::{L1_BYTES, span, word_at};
use crate::races::units::Unit;
use crate::{Refusal, field};

const F32: u32 = 0;
pub(super) const F16: u32 = 1;
pub(super) const BF16: u32 = 5;
pub(super) const BFP8: u32 = 6;
pub(super) const BFP4: u32 = 7;
const INT32: u32 = 8;
pub(super) const INT8: u32 = 14;
const BFP2: u32 = 15;

/// What one UNPACR moves.
struct Job {
    format: u32,
    bits: usize,
    /// The one that is forced, or where each row's lies.
    exponent: u8,
    exponents: Option<std::ops::Range<usize>>,
    bytes: std::ops::Range<usize>,
    count: usize,
    first_row: usize,
    to_dst: bool,
    transposes: bool,
}

/// A sign and a magnitude, at the top of `code`, as bf16. Minus zero has an exponent of all ones.
fn expand(code: u8, exponent: u8) -> u16 {
    let (sign, magnitude) = (u16::from(code & 0x80) << 8, code << 1);
    match magnitude.leading_zeros() {
        8 if sign == 0 => 0,
        8 => 0xFF80,
        zeros => sign | u16::from(exponent.wrapping_sub(zeros as u8)) << 7 | u16::from(magnitude << zeros & 0x7E),
    }
}

fn expand_all<const PER_BYTE: usize>(bytes: &[u8], exponent: u8, values: &mut [u16]) {
    let bits = 8 / PER_BYTE;
    let table: [u16; 16] = std::array::from_fn(|code| expand((code << (8 - bits)) as u8, exponent));
    let value = |byte: u8, index: usize| table[usize::from(byte) >> (bits * index) & ((1 << bits) - 1)];
    let (whole, rest) = values.as_chunks_mut::<PER_BYTE>();
    whole.iter_mut().zip(bytes).for_each(|(values, &byte)| *values = std::array::from_fn(|index| value(byte, index)));
    rest.iter_mut().enumerate().for_each(|(index, last)| *last = value(bytes[whole.len()], index));
}

fn describe(thread: &Thread, state: State, unpacker: usize) -> Result<Job, Refusal> {
    let (base, is_a) = (64 + 48 * unpacker, unpacker == 0);
    require!(field(thread.settings.get(41)?, 8 * unpacker as u32, 4) == 0, "only unpacker context 0 is modelled");
    let descriptor = state.get(base)?;
    let format = descriptor & 15;
    // Unpacker B can cut f32 down to bf16.
    let narrows = !is_a && format == F32;
    let transposes =
        state.expect(base + 8, if is_a { 0xF_F60F } else { 0xF70F }, if narrows { BF16 } else { format })? & 0x100 != 0;
    let flags = state.expect(base + 9, 1, 1)?;
    let to_dst = is_a && flags & 0x10 != 0;
    let bits: usize = match format {
        BF16 | F16 if !to_dst => 16,
        // With bit 15 of register 1 they would have no sign.
        INT8 if is_a && !to_dst => state.expect(1, 1 << 15, 0).map(|_| 8)?,
        F32 | INT32 if to_dst || narrows => 32,
        BFP8 | BFP4 | BFP2 if is_a && !to_dst && flags & 0x100 != 0 => [8, 4, 2][(format - BFP8).min(2) as usize],
        BFP8 if !to_dst && flags & 0x100 == 0 && descriptor & 0x20 == 0 => 8,
        _ => refuse!("unpacker {unpacker} cannot take format {format} with configuration {flags:#x}"),
    };
    let placement = if to_dst { 0 } else { 4 };
    require!(thread.settings.get(5)? & 7 == placement, "thread register 5 must be {placement} for this UNPACR");

    let [input, output] = &thread.addresses[unpacker];
    let (first, last) = (input[0].get("unpacker X")?, output[0].get("unpacker X")?);
    require!(first <= last, "the unpacker's X counters run backwards, from {first} to {last}");
    let line = || Ok(if is_a { state.get(86)? & 0xFFFF } else { descriptor >> 16 });
    let plane = || Ok(line()? * (state.get(base + 1)? & 0xFF));
    let volume = || Ok(plane()?.wrapping_mul(field(state.get(base + 1)?, 16, 8).max(1)));
    // ttsim takes more bits than the ISA's `UNPACR_Regular.md` gives a card.
    require!(last < 8192 / bits.div_ceil(8) as u32, "the unpacker's X counter wraps before {last}");
    require!(input[1].fits_a_byte(), "an unpacker takes only 8 bits of its Y counter");
    let skipped = u64::from(first)
        + u64::from(input[1].times("unpacker Y", line)?)
        + u64::from(input[2].times("unpacker Z", plane)?)
        + u64::from(input[3].times("unpacker W", volume)?);
    let offset = if is_a { state.get(92)? & 0xFFFF } else { 0 };
    let mut start = u64::from(state.get(base + 12)?.wrapping_add(offset + 1)) * 16;
    let count = (last - first + 1) as usize;
    require!(!to_dst || count.is_multiple_of(16), "an unpack to Dst must fill its rows");
    require!(bits != 2 || count.is_multiple_of(2), "BFP2 is unpacked in pairs");
    require!((skipped * bits as u64).is_multiple_of(128), "the unpacker's source is not aligned to 16 bytes");
    let exponents =
        (format == BFP8 && flags & 0x100 == 0).then(|| span("L1", L1_BYTES, start + skipped / 16, count.div_ceil(16)));
    let exponents = exponents.transpose()?;
    if exponents.is_some() {
        require!(skipped + count as u64 <= 1 << 16, "an unpacker finds the exponents of only 65,536 values");
        start += u64::from(volume()?).div_ceil(16).next_multiple_of(16);
    }
    let bytes = span("L1", L1_BYTES, start + skipped * bits as u64 / 8, (count * bits).div_ceil(8))?;

    let counted = || {
        require!(output[3].get("unpacker output W")? == 0, "the unpacker's output W counter must be zero");
        let y = output[1].times("unpacker output Y", || Ok(if is_a { state.get(56)? >> 16 } else { 0 }))?;
        let z = output[2].times("unpacker output Z", || Ok(state.get(57 + 2 * unpacker)? & 0xFFFF))?;
        Ok((y + z) as usize / if narrows { 2 } else { bits.div_ceil(8) })
    };
    let first_value = if is_a {
        let adds = to_dst || state.get(50)? & 0x100 != 0;
        let value = (state.get(84)? & 0xFFFF) as usize + if adds { counted()? } else { 0 };
        require!(value >= 64, "unpacker 0 counts its output from 64, but this starts at {value}");
        value - 64
    } else {
        counted()?
    };
    require!(first_value % 16 == 0, "the unpacker's output starts at {first_value}, within a row");
    let first_row = first_value / 16;
    if !to_dst {
        require!(first_value + count <= 1024, "{count} values from row {first_row} do not fit a bank of Src");
        let burst = if bits <= 4 { 16 / (6 - bits) } else { 64 / bits };
        require!(
            !is_a || count <= 16 || first_row % burst == 0,
            "an unpack to SrcA must start at a multiple of {burst} rows"
        );
    }
    let has_whole_faces = !to_dst && first_row % 16 == 0 && count.is_multiple_of(256);
    require!(!transposes || has_whole_faces, "only whole faces on their way to SrcA can be transposed");
    let exponent = if bits <= 8 && is_a { state.get(50)? as u8 } else { 0 };
    let format = if narrows { BF16 } else { format };
    Ok(Job { format, bits, exponent, exponents, bytes, count, first_row, to_dst, transposes })
}

impl Tensix {
    pub(super) fn unpack(&mut self, index: usize, pushed: &Pushed, around: &mut Surroundings) -> Result<bool, Refusal> {
        let word = pushed.word;
        require!(word & 0x81 == 0x81, "UNPACR {word:#010x} must have bits 0 and 7 set");
        let (unpacker, hands_over) = (field(word, 23, 1) as usize, word & 0x40 != 0);
        let (unit, bank) = ([Unit::UnpackerA, Unit::UnpackerB][unpacker], self.sources[unpacker].unpacker_bank);
        if self.sources[unpacker].with_matrix_unit[bank] {
            return Ok(false);
        }
        let state = self.configuration.of(&self.threads[index])?;
        let job = describe(&self.threads[index], state, unpacker)?;
        require!(!(job.to_dst && hands_over), "an unpack to Dst must not hand SrcA over");
        let rows = dst::rows(job.first_row, job.count.div_ceil(16))?;

        if let (Some(hazards), Some(races)) = (&mut self.hazards, &mut around.races) {
            require!(index == 0, "on a card UNPACR uses the address counters of thread 0, so only it may unpack");
            let issued = hazards.issue(index, unit);
            hazards.use_state(issued, state.id)?;
            if job.to_dst {
                let beside_matrix = hazards.may_run(index, Unit::Matrix);
                require!(
                    !beside_matrix,
                    "race: an unpack to Dst needs a STALLWAIT for the matrix unit, whatever its rows"
                );
                hazards.use_dst(issued, rows.clone(), true)?;
            }
            for bytes in job.exponents.iter().chain([&job.bytes]) {
                races.tensix_access(pushed.core, pushed.pc, issued, &hazards.finished[index], bytes.clone())?;
            }
            if hands_over {
                hazards.hand_over(issued, unpacker, bank);
            }
        }
        if self.arithmetic {
            self.convert(&job, around.l1, unpacker);
        }

        let parameters = around.parameters;
        let rate = match job.bits {
            8 if job.transposes || job.format == INT8 => parameters.unpack_cache_rate,
            32 if job.to_dst => parameters.unpack_dst_rate,
            8 => parameters.unpack_bfp8_rate,
            4 => parameters.unpack_bfp4_rate,
            2 => parameters.unpack_bfp2_rate,
            _ => parameters.unpack_bf16_rate,
        };
        // The SFPU keeps a half of Dst to itself for some clocks after each use.
        let earliest = if job.to_dst { self.dst.last_vector[rows.start / 256] + parameters.dst_turnaround } else { 0 };
        let start = self.enter(index, unit, earliest).max(self.sources[unpacker].handed_over[bank]);
        let bytes = (job.bytes.len() + job.exponents.as_ref().map_or(0, ExactSizeIterator::len)) as u64;
        let (client, alone) = ([Client::UnpackerA, Client::UnpackerB][unpacker], bytes.div_ceil(rate));
        let end = start + parameters.unpack_setup + alone + around.ports.delay(client, start, alone, bytes, parameters);
        self.occupy(index, unit, end, end + parameters.unpack_latency);
        if hands_over {
            let source = &mut self.sources[unpacker];
            (source.with_matrix_unit[bank], source.formats[bank]) = (true, job.format);
            (source.handed_over[bank], source.unpacker_bank) = (end + parameters.unpack_latency, bank ^ 1);
        }
        for (channel, dimension, low) in [(0, 2, 15), (0, 1, 17), (1, 2, 19), (1, 1, 21)] {
            self.threads[index].addresses[unpacker][channel][dimension]
                .add(field(word, low, 2), ADDRESS_MASKS[dimension]);
        }
        Ok(true)
    }

    /// UNPACR_NOP, in the one form that zeroes a bank and hands it to the matrix unit.
    pub(super) fn hand_over_zeros(&mut self, index: usize, word: u32) -> Result<bool, Refusal> {
        require!(word & 0xFFF == 0x121, "this form of UNPACR_NOP is not modelled: {word:#010x}");
        let source = &mut self.sources[field(word, 23, 1) as usize];
        let bank = source.unpacker_bank;
        if source.with_matrix_unit[bank] {
            return Ok(false);
        }
        (source.banks[bank], source.formats[bank], source.with_matrix_unit[bank]) = ([[0; 16]; 64], BF16, true);
        (source.handed_over[bank], source.unpacker_bank) = (self.threads[index].time, bank ^ 1);
        Ok(true)
    }

    fn convert(&mut self, job: &Job, l1: &[u8], unpacker: usize) {
        let bytes = &l1[job.bytes.clone()];
        if job.to_dst {
            for (row, bytes) in (job.first_row..).zip(bytes.chunks(64)) {
                let words = self.dst.row_to_write(row).iter_mut();
                words.zip(bytes.chunks_exact(4)).for_each(|(word, bytes)| *word = word_at(bytes, 0));
            }
            return;
        }
        let source = &mut self.sources[unpacker];
        let values = &mut source.banks[source.unpacker_bank][job.first_row..].as_flattened_mut()[..job.count];
        match job.bits {
            32 => values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, word)| {
                let half = (u32::from_le_bytes(*word) >> 16) as u16;
                *value = if half & 0x7F80 == 0 { half & 0x8000 } else { half }
            }),
            2 => expand_all::<4>(bytes, job.exponent, values),
            4 => expand_all::<2>(bytes, job.exponent, values),
            // Src holds an integer as an f16 whose exponent says only that it is not zero.
            8 if job.format == INT8 => values.iter_mut().zip(bytes).for_each(|(value, &code)| {
                *value =
                    u16::from(code & 0x80) << 8 | if code & 0x7F == 0 { 0 } else { 16 << 10 | u16::from(code & 0x7F) }
            }),
            8 => {
                for (row, (values, bytes)) in values.chunks_mut(16).zip(bytes.chunks(16)).enumerate() {
                    let exponent = job.exponents.as_ref().map_or(job.exponent, |exponents| l1[exponents.start + row]);
                    values.iter_mut().zip(bytes).for_each(|(value, &code)| *value = expand(code, exponent));
                }
            }
            _ => {
                values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, pair)| *value = u16::from_le_bytes(*pair))
            }
        }
        for face in values.as_chunks_mut::<256>().0.iter_mut().filter(|_| job.transposes) {
            (0..16).for_each(|row| (0..row).for_each(|column| face.swap(16 * row + column, 16 * column + row)));
        }
    }
}
