//! Dst, seen as 32-bit words.

use std::ops::Range;

use crate::Refusal;
use crate::memory::DST_ROWS as ROWS;

pub(super) struct Dst {
    words: Box<[[u32; 16]; ROWS]>,
    /// ZEROACC only marks a row: its words come back if part of it is then written.
    cleared: [bool; ROWS],
    /// When the matrix unit can next add to each block of eight rows.
    pub block_ready: [u64; ROWS / 8],
    /// When the matrix unit, and the SFPU, last used each half.
    pub last_matrix: [u64; 2],
    pub last_vector: [u64; 2],
}

#[inline(always)]
pub(super) fn rows(first: usize, count: usize) -> Result<Range<usize>, Refusal> {
    require!(first + count <= ROWS, "{count} rows from row {first} lie outside the {ROWS} of a 32-bit Dst");
    Ok(first..first + count)
}

impl Dst {
    pub fn new(word: &mut impl FnMut() -> u32) -> Dst {
        let mut words = Box::new([[0; 16]; ROWS]);
        words.as_flattened_mut().fill_with(&mut *word);
        let cleared = std::array::from_fn(|_| word() % 8 == 1);
        Dst { words, cleared, block_ready: [0; ROWS / 8], last_matrix: [0; 2], last_vector: [0; 2] }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[u32; 16] {
        if self.cleared[row] { &[0; 16] } else { &self.words[row] }
    }

    #[inline(always)]
    pub fn row_to_write(&mut self, row: usize) -> &mut [u32; 16] {
        self.cleared[row] = false;
        &mut self.words[row]
    }

    pub fn has_cleared(&self, rows: Range<usize>) -> bool {
        self.cleared[rows].contains(&true)
    }

    pub fn clear(&mut self, rows: Range<usize>) {
        self.cleared[rows].fill(true);
    }
}
