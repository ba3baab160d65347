//! How a model's tensors are laid out in a plan, and the way back. Repacking loses nothing.

mod floats;
mod tiles;

use std::ops::Range;

use vttc_ir::Encoding;
use vttc_ir::blocks::decode_row;
use vttc_plan::tile::{BAND_ROWS, Format, PLANE_RECORD_BYTES, TILE_COLUMNS};

use crate::registry::{Method, method};

/// Rows in a record of a dense matrix.
pub const GROUP_ROWS: usize = 8;

/// What a tensor is used as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// A matrix to multiply by or to gather from.
    Matrix,
    /// The same, but of F16 or BF16 weights that a product rounds, and so takes in tiles.
    Rounded,
    /// An f32 plane with a row for each of the tensor's columns. A vector is its own single row.
    Plane,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub encoding: Encoding,
    pub rows: usize,
    pub columns: usize,
    form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    /// A record is a band.
    Tiles(&'static Format),
    /// A record is [`GROUP_ROWS`] rows, cut every 256 columns. 16-bit rows go in pairs, the odd one in the high halves.
    Groups,
    Plane {
        rows: usize,
        width: usize,
    },
}

/// A block's scale is NaN or infinite.
#[derive(Debug)]
pub struct BadScale {
    pub row: usize,
}

impl Layout {
    /// `None` if the encoding has no kernel.
    pub fn new(encoding: Encoding, rows: usize, columns: usize, role: Role) -> Option<Layout> {
        let form = match (role, method(encoding)?) {
            (Role::Plane, _) if rows == 1 => Form::Plane { rows, width: columns },
            (Role::Plane, _) => Form::Plane { rows: columns, width: rows },
            (Role::Matrix, Method::Tiles(format)) => Form::Tiles(format),
            (Role::Matrix, Method::Dense) => Form::Groups,
            (Role::Rounded, _) => {
                Form::Tiles(Format::by_id(encoding as u32).filter(|it| it.is_float() && columns.is_multiple_of(32))?)
            }
        };
        Some(Layout { encoding, rows, columns, form })
    }

    pub fn role(&self) -> Role {
        match self.form {
            Form::Plane { .. } => Role::Plane,
            Form::Tiles(format) if format.is_float() => Role::Rounded,
            _ => Role::Matrix,
        }
    }

    /// Of its tiles, if it has such.
    pub fn format(&self) -> Option<&'static Format> {
        if let Form::Tiles(format) = self.form { Some(format) } else { None }
    }

    /// The tensor is repacked in independent pieces of this many rows.
    pub fn piece_rows(&self) -> usize {
        match self.form {
            Form::Tiles(_) => BAND_ROWS,
            Form::Groups => GROUP_ROWS,
            Form::Plane { .. } => self.rows,
        }
    }

    pub fn piece_bytes(&self) -> usize {
        self.record_bytes() * if matches!(self.form, Form::Plane { .. }) { self.records() } else { 1 }
    }

    pub fn record_bytes(&self) -> usize {
        match self.form {
            Form::Tiles(format) => format.band_bytes(self.columns),
            Form::Groups => GROUP_ROWS * self.encoding.row_bytes(self.columns),
            Form::Plane { .. } => PLANE_RECORD_BYTES as usize,
        }
    }

    pub fn records(&self) -> usize {
        match self.form {
            Form::Plane { rows, width } => rows * width.div_ceil(TILE_COLUMNS),
            _ => self.rows.div_ceil(self.piece_rows()),
        }
    }

    /// Fills one piece from its rows as ggml stores them. The last piece may have fewer; zeros make up for them.
    pub fn repack(&self, source: &[u8], piece: &mut [u8]) -> Result<(), BadScale> {
        let rows = source.chunks_exact(self.encoding.row_bytes(self.columns));
        if let Form::Tiles(format) = self.form {
            let rows: Vec<&[u8]> = rows.collect();
            return match format.is_float() {
                true => floats::repack(format, &rows, piece),
                false => tiles::repack(format, self.encoding, self.columns, &rows, piece),
            };
        }
        piece.fill(0);
        let size = self.encoding.block_bytes();
        let mut values = vec![0.0; self.columns];
        for (row, bytes) in rows.enumerate() {
            decode_row(self.encoding, bytes, &mut values);
            if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
                return Err(BadScale { row });
            }
            if self.form != Form::Groups {
                for (column, value) in values.iter().enumerate() {
                    piece[self.offset(row, column)..][..4].copy_from_slice(&value.to_le_bytes());
                }
                continue;
            }
            for (index, run) in bytes.chunks(TILE_COLUMNS * size).enumerate() {
                let words = &mut piece[self.offset(row, index * TILE_COLUMNS)..];
                if size == 4 {
                    words[..run.len()].copy_from_slice(run);
                } else {
                    words
                        .chunks_mut(4)
                        .zip(run.as_chunks::<2>().0)
                        .for_each(|(word, half)| word[..2].copy_from_slice(half));
                }
            }
        }
        Ok(())
    }

    /// The reverse of [`Layout::repack`], for a group of 16-bit rows.
    pub fn rows_of_halves(&self, piece: &[u8]) -> impl Iterator<Item = u8> {
        let offsets = (0..GROUP_ROWS).flat_map(|row| (0..self.columns).map(move |column| (row, column)));
        offsets.map(|(row, column)| self.offset(row, column)).flat_map(|at| [piece[at], piece[at + 1]])
    }

    /// Where an element of a dense matrix or a plane lies in its piece.
    fn offset(&self, row: usize, column: usize) -> usize {
        if let Form::Plane { width, .. } = self.form {
            let (row, column) = if self.rows == 1 { (row, column) } else { (column, row) };
            return 4 * (row * width.next_multiple_of(TILE_COLUMNS) + column);
        }
        let size = self.encoding.block_bytes();
        let start = column - column % TILE_COLUMNS;
        let width = (self.columns - start).min(TILE_COLUMNS);
        let per_word = 4 / size;
        start * GROUP_ROWS * size + 4 * (row / per_word * width + column - start) + row % per_word * size
    }

    /// Decodes rows of the tensor from all its stored records.
    pub fn decode_rows(&self, stored: &[u8], rows: Range<usize>, out: &mut [f32]) {
        let mut row = rows.start;
        let mut out = out.chunks_exact_mut(self.columns);
        while row < rows.end {
            let piece = &stored[row / self.piece_rows() * self.piece_bytes()..][..self.piece_bytes()];
            let first = row % self.piece_rows();
            let within = first..self.piece_rows().min(first + rows.end - row);
            row += within.len();
            let mut out: Vec<&mut [f32]> = out.by_ref().take(within.len()).collect();
            match self.form {
                Form::Tiles(format) if format.is_float() => {
                    within.zip(out).for_each(|(row, out)| floats::decode(format, self.encoding, piece, row, out))
                }
                Form::Tiles(format) => tiles::decode(format, self.encoding, piece, within, &mut out),
                _ => within.zip(out).for_each(|(row, out)| self.decode_dense(piece, row, out)),
            }
        }
    }

    fn decode_dense(&self, piece: &[u8], row: usize, out: &mut [f32]) {
        if self.form != Form::Groups {
            for (column, out) in out.chunks_mut(1).enumerate() {
                decode_row(Encoding::F32, &piece[self.offset(row, column)..][..4], out);
            }
            return;
        }
        for (index, out) in out.chunks_mut(TILE_COLUMNS).enumerate() {
            let words = &piece[self.offset(row, index * TILE_COLUMNS)..];
            if self.encoding == Encoding::F32 {
                decode_row(self.encoding, &words[..4 * out.len()], out);
                continue;
            }
            let mut halves = [[0; 2]; TILE_COLUMNS];
            halves.iter_mut().zip(words.as_chunks().0.iter().step_by(2)).for_each(|(half, stored)| *half = *stored);
            decode_row(self.encoding, halves[..out.len()].as_flattened(), out);
        }
    }
}
