//! Evaluates lane programs. Every address that a program computes is checked here.

use vttc_plan::Access;
use vttc_plan::lane::{FIRST_CONSTANT, Inst, Program, REGISTERS, S, SCALARS, Transfer, V, VECTORS};
use zerocopy::transmute;

use super::backend::Backend;
use super::memory::Memory;
use super::vectors::{self, Vector, lanes};

/// An item whose branches have spanned more instructions than this will never end.
const MAX_TRAVEL: usize = 1 << 29;

#[repr(align(64))]
struct File([Vector; VECTORS]);

pub struct Lanes {
    file: Box<File>,
    scalars: Box<[u32; SCALARS]>,
    /// Starts with the bytes before `origin`, which align it.
    scratch: Vec<u8>,
    origin: usize,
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

impl Lanes {
    pub fn new(scratch_end: u32) -> Lanes {
        let scratch = vec![0; scratch_end as usize + 64];
        let origin = scratch.as_ptr().addr().wrapping_neg() % 64;
        Lanes { file: Box::new(File([[0; 32]; VECTORS])), scalars: Box::new([0; SCALARS]), scratch, origin }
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
        program: &Program,
        operands: &[Access],
        memory: &Memory,
        item: u32,
    ) -> Result<(), String> {
        let (file, scalars) = (&mut self.file.0, &mut *self.scalars);
        let scratch = &mut self.scratch[self.origin..][..program.scratch_end as usize];
        scalars[0] = item;
        let (mut code, mut travel) = (program.code.iter(), 0);
        while let Some(inst) = code.next() {
            if let Inst::Vector { op, to, a, b, c } = *inst {
                vectors::apply(backend, op, file, [v(to), v(a), v(b), v(c)]);
                continue;
            }
            match *inst {
                Inst::Scalar { op, to, a, b } => scalars[s(to)] = op.apply(scalars[s(a)], scalars[s(b)]),
                Inst::Branch { test, a, b, target } if test.holds(scalars[s(a)], scalars[s(b)]) => {
                    travel += (program.code.len() - code.len()).abs_diff(target as usize);
                    code = program.code[target as usize..].iter();
                    if travel > MAX_TRAVEL {
                        return Err("its program does not end".into());
                    }
                }
                Inst::Transpose { to, from } => {
                    let from = [file[v(from[0])], file[v(from[1])], file[v(from[2])], file[v(from[3])]];
                    for (row, to) in to.into_iter().enumerate() {
                        for (target, from) in file[v(to)].as_chunks_mut::<8>().0.iter_mut().zip(&from) {
                            *target = from.as_chunks().0[row];
                        }
                    }
                }
                Inst::Splat { to, value } => file[v(to)] = [scalars[s(value)]; 32],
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
                Inst::Read(transfer) | Inst::Write(transfer) => {
                    let Transfer { operand, record, offset, bytes, scratch: local } = transfer;
                    let local = range(scratch, scalars[s(local)], scalars[s(bytes)] as usize)?;
                    let (access, record, offset) =
                        (&operands[usize::from(operand)], scalars[s(record)], scalars[s(offset)] as usize);
                    match inst {
                        Inst::Read(_) => memory.read(access, record, offset, local)?,
                        _ => memory.write(access, record, offset, local)?,
                    }
                }
                Inst::Fetch { slot, rows, address } => {
                    fetch(&mut file[v(slot)..], range(scratch, scalars[s(address)], 64 * usize::from(rows))?)
                }
                Inst::Flush { slot, rows, address, bf16: false } => {
                    flush(backend, &file[v(slot)..], range(scratch, scalars[s(address)], 64 * usize::from(rows))?);
                }
                Inst::Flush { slot, rows, address, bf16: true } => {
                    flush_halves(&file[v(slot)..], range(scratch, scalars[s(address)], 32 * usize::from(rows))?);
                }
                Inst::Vector { .. } | Inst::Branch { .. } | Inst::Wait | Inst::AwaitInputs => {}
            }
        }
        Ok(())
    }
}

/// The even and the odd words of a row.
#[inline(always)]
pub fn split_row(row: &[u8; 64]) -> [[u32; 8]; 2] {
    let words = row.as_chunks::<4>().0;
    [lanes!(8, |i| u32::from_le_bytes(words[2 * i])), lanes!(8, |i| u32::from_le_bytes(words[2 * i + 1]))]
}

#[inline(always)]
fn fetch(slots: &mut [Vector], bytes: &[u8]) {
    for ([even, odd], rows) in slots.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks::<64>().0.chunks(4)) {
        for ((even, odd), row) in even.as_chunks_mut().0.iter_mut().zip(odd.as_chunks_mut().0).zip(rows) {
            [*even, *odd] = split_row(row);
        }
    }
}

#[inline(always)]
fn flush(backend: impl Backend, slots: &[Vector], bytes: &mut [u8]) {
    for ([even, odd], rows) in slots.as_chunks().0.iter().zip(bytes.as_chunks_mut::<256>().0) {
        for (index, row) in rows.as_chunks_mut::<64>().0.iter_mut().enumerate() {
            *row = transmute!(backend.interleave(even.as_chunks().0[index], odd.as_chunks().0[index]));
        }
    }
}

/// Stores the upper half of each word.
#[inline(always)]
fn flush_halves(slots: &[Vector], bytes: &mut [u8]) {
    for ([even, odd], rows) in slots.as_chunks().0.iter().zip(bytes.as_chunks_mut::<128>().0) {
        *rows = transmute!(lanes!(32, |i| even[i] >> 16 | odd[i] & 0xFFFF_0000) as Vector);
    }
}
