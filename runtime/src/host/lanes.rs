//! Evaluates lane programs. Every address that a program computes is checked here.

use vttc_plan::lane::{
    DigitShape, FIRST_CONSTANT, Inst, Packing, Program, REGISTERS, S, SCALARS, Transfer, V, VECTORS,
};
use vttc_plan::{Access, Manifest};
use zerocopy::transmute;

use super::backend::Backend;
use super::digits::DigitProduct;
use super::dispatch::group::*;
use super::dispatch::{self, Decoded, SCALAR_OPS, VECTOR_OPS, with_constant};
use super::memory::Memory;
use super::vectors::{self, Vector, lanes};

/// An item whose branches have spanned more instructions than this will never end. A fuzzer cannot wait that long.
#[allow(unexpected_cfgs)]
const MAX_TRAVEL: usize = if cfg!(fuzzing) { 1 << 20 } else { 1 << 29 };

#[repr(align(64))]
struct File([Vector; VECTORS]);

pub struct Lanes {
    /// Each of the plan's programs.
    decoded: Vec<Vec<Decoded>>,
    file: Box<File>,
    scalars: Box<[u32; SCALARS]>,
    /// Starts with the bytes before `origin`, which align it.
    scratch: Vec<u8>,
    origin: usize,
    digits: DigitProduct,
}

/// The checker has bounded these indices. Saying so again spares a test and a branch for each.
#[inline(always)]
fn v(vector: V) -> usize {
    usize::from(vector.0) % VECTORS
}

#[inline(always)]
fn s(scalar: S) -> usize {
    usize::from(scalar.0) % SCALARS
}

#[cold]
fn outside(address: u32, bytes: usize) -> String {
    format!("it reaches outside its scratch memory, for {bytes} bytes at {address:#x}")
}

#[inline(always)]
fn range(scratch: &mut [u8], address: u32, bytes: usize) -> Result<&mut [u8], String> {
    scratch.get_mut(address as usize..address as usize + bytes).ok_or_else(|| outside(address, bytes))
}

fn matrix_at(scratch: &[u8], address: u32, bytes: usize) -> Result<&[u8], String> {
    if !address.is_multiple_of(16) {
        return Err(format!("it multiplies a matrix at {address:#x}, which is not a multiple of 16"));
    }
    scratch.get(address as usize..address as usize + bytes).ok_or_else(|| outside(address, bytes))
}

impl Lanes {
    pub fn new(manifest: &Manifest) -> Lanes {
        let decoded = manifest.programs.iter().map(dispatch::decode).collect();
        let scratch = vec![0; manifest.image.scratch_end as usize + 64];
        let origin = scratch.as_ptr().addr().wrapping_neg() % 64;
        let (file, scalars) = (Box::new(File([[0; 32]; VECTORS])), Box::new([0; SCALARS]));
        Lanes { decoded, file, scalars, scratch, origin, digits: DigitProduct::default() }
    }

    pub fn fill(&mut self, word: u32) {
        self.file.0.fill([word; 32]);
        self.scratch[self.origin..].as_chunks_mut().0.fill(word.to_le_bytes());
    }

    #[inline(always)]
    pub fn prepare(&mut self, program: &Program) {
        self.scalars[REGISTERS.into()..][..program.scalars.len()].copy_from_slice(&program.scalars);
        for (vector, word) in self.file.0[FIRST_CONSTANT.into()..].iter_mut().zip(&program.vectors) {
            *vector = [*word; 32];
        }
    }

    #[inline(always)]
    pub fn run(
        &mut self,
        backend: impl Backend,
        program: usize,
        operands: &[Access],
        memory: &Memory,
        item: u32,
    ) -> Result<(), String> {
        let (decoded, program) = (&self.decoded[program][..], &memory.manifest().programs[program]);
        let (file, scalars) = (&mut self.file.0, &mut *self.scalars);
        let scratch = &mut self.scratch[self.origin..][..program.scratch_end as usize];
        scalars[0] = item;
        let (mut code, mut travel) = (decoded.iter(), 0);
        while let Some(&Decoded { ref inst, group, index }) = code.next() {
            if group & VECTOR != 0 {
                let Inst::Vector { op, to, a, b, c } = inst else { continue };
                with_constant!(VECTOR_OPS[index], [16 8 4 2 1], |kind| {
                    vectors::apply(backend, kind, op, file, [v(*to), v(*a), v(*b), v(*c)])
                });
            } else if group & SCALAR != 0 {
                let Inst::Scalar { to, a, b, .. } = *inst else { continue };
                let (a, b) = (scalars[s(a)], scalars[s(b)]);
                scalars[s(to)] = with_constant!(SCALAR_OPS[index], [8 4 2 1], |op| op.apply(a, b));
            } else if group & BRANCH != 0 {
                let Inst::Branch { test, a, b, target } = *inst else { continue };
                if test.holds(scalars[s(a)], scalars[s(b)]) {
                    travel += (decoded.len() - code.len()).abs_diff(target as usize);
                    code = decoded[target as usize..].iter();
                    if travel > MAX_TRAVEL {
                        return Err("its program does not end".into());
                    }
                }
            } else if group & TRANSFER != 0 {
                let (Inst::Read(transfer) | Inst::Write(transfer)) = *inst else { continue };
                let Transfer { operand, record, offset, bytes, scratch: local } = transfer;
                let local = range(scratch, scalars[s(local)], scalars[s(bytes)] as usize)?;
                let (access, record, offset) =
                    (&operands[usize::from(operand)], scalars[s(record)], scalars[s(offset)] as usize);
                match inst {
                    Inst::Read(_) => memory.read(access, record, offset, local)?,
                    _ => memory.write(access, record, offset, local)?,
                }
            } else if group & SHUFFLE != 0 {
                match *inst {
                    Inst::Transpose { to, from } => transpose(file, to, from),
                    Inst::Splat { to, value } => file[v(to)] = [scalars[s(value)]; 32],
                    _ => {}
                }
            } else if group & CELLS != 0 {
                let (Inst::Fetch { cell, rows, address } | Inst::Flush { cell, rows, address, .. }) = *inst else {
                    continue;
                };
                let (cells, address, rows) = (&mut file[v(cell)..], scalars[s(address)], usize::from(rows));
                match inst {
                    Inst::Flush { packing, .. } => {
                        let bytes = range(scratch, address, packing.row_bytes() * rows)?;
                        match packing {
                            Packing::Words => flush(backend, cells, bytes),
                            Packing::Bf16 => flush_halves(cells, bytes),
                            Packing::Bytes => flush_signs_and_magnitudes(cells, bytes),
                            Packing::Bfp8 => flush_bytes(cells, bytes.split_at_mut(rows)),
                        }
                    }
                    _ => fetch(backend, cells, range(scratch, address, 64 * rows)?),
                }
            } else if group & WORD != 0 {
                match *inst {
                    Inst::Load { to, address } => {
                        let bytes = range(scratch, scalars[s(address)], 4)?;
                        scalars[s(to)] = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
                    }
                    Inst::Store { value, address } => {
                        range(scratch, scalars[s(address)], 4)?.copy_from_slice(&scalars[s(value)].to_le_bytes())
                    }
                    Inst::Peek { to, operand, offset } => {
                        scalars[s(to)] = memory.peek(&operands[usize::from(operand)], scalars[s(offset)])?
                    }
                    _ => {}
                }
            } else if group & MATRIX != 0 {
                let Inst::DigitProduct { cell, shape, left, right } = *inst else { continue };
                let [left_bytes, right_bytes] = shape.faces().map(|faces| faces * DigitShape::FACE_BYTES);
                let left = matrix_at(scratch, scalars[s(left)], left_bytes)?;
                let right = matrix_at(scratch, scalars[s(right)], right_bytes)?;
                self.digits.multiply(backend, &mut file[v(cell)..], shape, left, right);
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn transpose(file: &mut [Vector; VECTORS], to: [V; 4], from: [V; 4]) {
    let from = [file[v(from[0])], file[v(from[1])], file[v(from[2])], file[v(from[3])]];
    for (row, to) in to.into_iter().enumerate() {
        for (target, from) in file[v(to)].as_chunks_mut::<8>().0.iter_mut().zip(&from) {
            *target = from.as_chunks().0[row];
        }
    }
}

#[inline(always)]
fn fetch(backend: impl Backend, cells: &mut [Vector], bytes: &[u8]) {
    for ([even, odd], rows) in cells.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks::<64>().0.chunks(4)) {
        for ((even, odd), row) in even.as_chunks_mut().0.iter_mut().zip(odd.as_chunks_mut().0).zip(rows) {
            [*even, *odd] = backend.split(row);
        }
    }
}

#[inline(always)]
fn flush(backend: impl Backend, cells: &[Vector], bytes: &mut [u8]) {
    for ([even, odd], rows) in cells.as_chunks().0.iter().zip(bytes.as_chunks_mut::<256>().0) {
        for (index, row) in rows.as_chunks_mut::<64>().0.iter_mut().enumerate() {
            *row = transmute!(backend.interleave(even.as_chunks().0[index], odd.as_chunks().0[index]));
        }
    }
}

/// Stores the upper half of each word.
#[inline(always)]
fn flush_halves(cells: &[Vector], bytes: &mut [u8]) {
    for ([even, odd], rows) in cells.as_chunks().0.iter().zip(bytes.as_chunks_mut::<128>().0) {
        *rows = transmute!(lanes!(32, |i| even[i] >> 16 | odd[i] & 0xFFFF_0000) as Vector);
    }
}

#[inline(always)]
pub fn exponent(word: u32) -> u32 {
    word >> 23 & 0xFF
}

/// A word's byte in a row of BFP8 whose largest exponent is `top`.
#[inline(always)]
pub fn bfp8_code(word: u32, top: u32) -> u32 {
    let code = if exponent(word) == 0 { 0 } else { (word >> 17 & 0x3F | 0x40) >> (top - exponent(word)).min(7) };
    code | if code == 0 { 0 } else { word >> 31 << 7 }
}

#[inline(always)]
fn flush_bytes(cells: &[Vector], (exponents, codes): (&mut [u8], &mut [u8])) {
    let fours = exponents.as_chunks_mut::<4>().0.iter_mut().zip(codes.as_chunks_mut::<64>().0);
    for ([even, odd], (shared, codes)) in cells.as_chunks().0.iter().zip(fours) {
        let larger: Vector = lanes!(32, |i| exponent(even[i]).max(exponent(odd[i])));
        let tops: [u32; 4] = lanes!(4, |row| larger.as_chunks::<8>().0[row].into_iter().fold(0, u32::max));
        let tops_by_lane: Vector = transmute!(lanes!(4, |row| [tops[row]; 8]) as [[u32; 8]; 4]);
        *shared = lanes!(4, |row| tops[row] as u8);
        let pairs: [u16; 32] =
            lanes!(32, |i| (bfp8_code(even[i], tops_by_lane[i]) | bfp8_code(odd[i], tops_by_lane[i]) << 8) as u16);
        *codes = transmute!(pairs);
    }
}

#[inline(always)]
fn flush_signs_and_magnitudes(cells: &[Vector], bytes: &mut [u8]) {
    let byte = |word: u32| (word >> 24 & 0x80 | word & 0x7F) as u16;
    for ([even, odd], rows) in cells.as_chunks().0.iter().zip(bytes.as_chunks_mut::<64>().0) {
        *rows = transmute!(lanes!(32, |i| byte(even[i]) | byte(odd[i]) << 8) as [u16; 32]);
    }
}
