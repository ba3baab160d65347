//! ggml's blocks to the tiles of [`vttc_plan::tile`], and back to numbers.

use std::ops::Range;

use vttc_ir::Encoding;
use vttc_ir::blocks::{Fields, dequantise, unpack};
use vttc_plan::tile::{self, BAND_ROWS, Field, Format, RUN_BYTES, Scales, TILE_COLUMNS};

use super::BadScale;

/// For each row of a tile, each weight's code in the first sheet, and above that its code in the second.
type Codes = [[u8; TILE_COLUMNS]; BAND_ROWS];
const WIDEST_SHEET: usize = BAND_ROWS * TILE_COLUMNS / 2;

fn weight(format: &Format, codes: u8) -> i8 {
    let second = format.sheets.get(1).map_or(0, |sheet| sheet.values[usize::from(codes >> 4)]);
    format.sheets[0].values[usize::from(codes & 15)].wrapping_add(second)
}

/// The codes of each weight. Where two stand for the same, the lower is taken.
fn code_table(format: &Format) -> [u8; 256] {
    let count = |sheet: usize| format.sheets.get(sheet).map_or(1, |sheet| 1u8 << sheet.bits);
    let mut table = [0; 256];
    for codes in (0..count(1)).flat_map(|high| (0..count(0)).map(move |low| high << 4 | low)).rev() {
        table[usize::from(weight(format, codes) as u8)] = codes;
    }
    table
}

/// A row's scales as a string of bits.
#[derive(Clone, Copy, Default)]
struct Bits([u16; 17]);

impl Bits {
    fn put(&mut self, field: Field, value: u16) {
        let value = u32::from(value) & ((1 << field.bits) - 1);
        self.0[field.start / 16] |= (value << (field.start % 16)) as u16;
        self.0[field.rest / 16] |= (value >> field.low_bits() << (field.rest % 16)) as u16;
    }

    fn get(&self, field: Field) -> u16 {
        let part = |start: usize| u32::from(self.0[start / 16]) >> (start % 16);
        ((part(field.start) | part(field.rest) << (16 - field.start % 16)) & ((1 << field.bits) - 1)) as u16
    }
}

fn pack_scales(format: &Format, fields: &Fields, columns: usize) -> Bits {
    let mut bits = Bits::default();
    for span in 0..columns / format.span {
        let (scale, minimum) = match format.scales {
            Scales::Nested { factor, bias, .. } => {
                (((fields.scales[span] - bias) >> (factor / 2)) as u16, fields.mins[span].into())
            }
            _ => (fields.halves[span], fields.halves[8 + span]),
        };
        let (scale_field, minimum_field) = format.span_fields(span);
        bits.put(scale_field, scale);
        if format.has_minimum() {
            bits.put(minimum_field, minimum);
        }
    }
    if let Scales::Nested { minimum, .. } = format.scales {
        let count = 1 + usize::from(minimum);
        bits.0[..count].copy_from_slice(&fields.halves[..count]);
    }
    bits
}

fn unpack_scales(format: &Format, bits: &Bits, columns: usize, fields: &mut Fields) {
    fields.halves[..2].copy_from_slice(&[bits.0[0], if format.has_minimum() { bits.0[1] } else { 0 }]);
    for span in 0..columns / format.span {
        let (scale, minimum) = format.span_fields(span);
        let (scale, minimum) = (bits.get(scale), if format.has_minimum() { bits.get(minimum) } else { 0 });
        match format.scales {
            Scales::Nested { factor, bias, .. } => {
                (fields.scales[span], fields.mins[span]) = (scale as i16 * factor + bias, minimum as u8)
            }
            _ => (fields.halves[span], fields.halves[8 + span]) = (scale, minimum),
        }
    }
}

pub(super) fn scale_offset(half_word: usize, row: usize) -> usize {
    64 * half_word + 4 * (row % 16) + 2 * (row / 16)
}

pub(super) fn repack(
    format: &Format,
    encoding: Encoding,
    columns: usize,
    rows: &[&[u8]],
    band: &mut [u8],
) -> Result<(), BadScale> {
    let table = code_table(format);
    let mut codes: Codes = [[0; TILE_COLUMNS]; BAND_ROWS];
    let mut fields = Fields::default();
    for (index, tile) in band.chunks_mut(format.tile_bytes(TILE_COLUMNS)).enumerate() {
        let start = index * TILE_COLUMNS;
        let width = (columns - start).min(TILE_COLUMNS);
        let (sheets, scales) = tile.split_at_mut(format.scales_offset(width));
        scales.fill(0);
        for (row, bytes) in rows.iter().enumerate() {
            unpack(encoding, &bytes[encoding.row_bytes(start)..encoding.row_bytes(start + width)], &mut fields);
            if fields.halves.iter().fold(false, |bad, half| bad | (half & 0x7C00 == 0x7C00)) {
                return Err(BadScale { row });
            }
            for (code, weight) in codes[row].iter_mut().zip(&fields.weights) {
                *code = table[usize::from(*weight as u8)];
            }
            let bits = pack_scales(format, &fields, width);
            for (half_word, value) in bits.0[..scales.len() / 64].iter().enumerate() {
                scales[scale_offset(half_word, row)..][..2].copy_from_slice(&value.to_le_bytes());
            }
        }
        for (index, sheet) in format.sheets.iter().enumerate() {
            let stored = &mut sheets[format.sheet_offset(index, width)..format.sheet_offset(index + 1, width)];
            let mut wide = [0; WIDEST_SHEET];
            match tile::widened_bits(sheet.bits) {
                4 => gather_faces::<8>(&codes, 4 * index, width, &mut wide),
                _ => gather_faces::<4>(&codes, 4 * index, width, &mut wide),
            }
            narrow(sheet.bits, &wide, stored);
        }
    }
    Ok(())
}

/// Lays out one sheet whose 16 codes of a column take `BYTES` bytes.
fn gather_faces<const BYTES: usize>(codes: &Codes, shift: usize, width: usize, sheet: &mut [u8]) {
    let bits = BYTES / 2;
    for group in 0..2 {
        // First join the rows that share a byte, which vectorises, and only then turn rows into columns.
        let mut joined = [[0u8; TILE_COLUMNS]; BYTES];
        for (index, row) in codes[16 * group..][..16].iter().enumerate() {
            let (byte, place) = (index * bits / 8, index * bits % 8);
            for (joined, code) in joined[byte].iter_mut().zip(row) {
                *joined |= (code >> shift & 15) << place;
            }
        }
        let faces = sheet.as_chunks_mut::<BYTES>().0.as_chunks_mut::<16>().0;
        for (slice, face) in faces.iter_mut().skip(group).step_by(2).take(width / 16).enumerate() {
            let rows: [&[u8; 16]; BYTES] = std::array::from_fn(|byte| &joined[byte].as_chunks().0[slice]);
            *face = std::array::from_fn(|column| std::array::from_fn(|byte| rows[byte][column]));
        }
    }
}

/// The reverse of [`gather_faces`] for one group of 16 rows.
fn scatter_faces<const BYTES: usize>(sheet: &[u8], group: usize, shift: usize, width: usize, codes: &mut Codes) {
    let bits = BYTES / 2;
    let mut joined = [[0u8; TILE_COLUMNS]; BYTES];
    let faces = sheet.as_chunks::<BYTES>().0.as_chunks::<16>().0;
    for (slice, face) in faces.iter().skip(group).step_by(2).take(width / 16).enumerate() {
        for (byte, joined) in joined.iter_mut().enumerate() {
            joined.as_chunks_mut::<16>().0[slice] = std::array::from_fn(|column| face[column][byte]);
        }
    }
    for (index, row) in codes[16 * group..][..16].iter_mut().enumerate() {
        let (byte, place) = (index * bits / 8, index * bits % 8);
        for (code, joined) in row.iter_mut().zip(&joined[byte]) {
            *code |= (joined >> place & ((1 << bits) - 1)) << shift;
        }
    }
}

/// The reverse of [`tile::widen`].
fn narrow(bits: usize, wide: &[u8], stored: &mut [u8]) {
    let (runs, length) = (wide.as_chunks::<RUN_BYTES>().0, stored.len());
    for (index, run) in stored.as_chunks_mut::<RUN_BYTES>().0.iter_mut().enumerate().filter(|_| bits % 2 == 1) {
        let (low, high, shift, mask) = match bits {
            1 => (&runs[2 * index], &runs[2 * index + 1], 1, 0xAA),
            _ => (&runs[index / 3 * 4 + index % 3], &runs[index / 3 * 4 + 3], 3 - index % 3, 0x88),
        };
        *run = std::array::from_fn(|i| low[i] | high[i] << shift & mask);
    }
    if bits.is_multiple_of(2) {
        stored.copy_from_slice(&wide[..length]);
    }
}

pub(super) fn decode(format: &Format, encoding: Encoding, band: &[u8], rows: Range<usize>, out: &mut [&mut [f32]]) {
    let weights: [i8; 256] = std::array::from_fn(|codes| weight(format, codes as u8));
    let (columns, mut wide) = (out[0].len(), [0; WIDEST_SHEET]);
    let mut fields = Fields::default();
    for (index, tile) in band.chunks(format.tile_bytes(TILE_COLUMNS)).enumerate() {
        let start = index * TILE_COLUMNS;
        let width = (columns - start).min(TILE_COLUMNS);
        let mut codes: Codes = [[0; TILE_COLUMNS]; BAND_ROWS];
        for (index, sheet) in format.sheets.iter().enumerate() {
            let mut stored = &tile[format.sheet_offset(index, width)..format.sheet_offset(index + 1, width)];
            if sheet.bits % 2 == 1 {
                tile::widen(sheet.bits, stored, &mut wide);
                stored = &wide;
            }
            for group in rows.start / 16..rows.end.div_ceil(16) {
                match tile::widened_bits(sheet.bits) {
                    4 => scatter_faces::<8>(stored, group, 4 * index, width, &mut codes),
                    _ => scatter_faces::<4>(stored, group, 4 * index, width, &mut codes),
                }
            }
        }
        let scales = &tile[format.scales_offset(width)..];
        for (row, out) in rows.clone().zip(out.iter_mut()) {
            for (weight, codes) in fields.weights.iter_mut().zip(&codes[row]) {
                *weight = weights[usize::from(*codes)];
            }
            let mut bits = Bits::default();
            for (half_word, value) in bits.0[..scales.len() / 64].iter_mut().enumerate() {
                let at = scale_offset(half_word, row);
                *value = u16::from_le_bytes([scales[at], scales[at + 1]]);
            }
            unpack_scales(format, &bits, width, &mut fields);
            dequantise(encoding, &fields, &mut out[start..start + width]);
        }
    }
}
