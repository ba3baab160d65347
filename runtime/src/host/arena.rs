//! Zeroed memory that several threads copy in and out of, as a card's cores do.

use memmap2::{MmapOptions, MmapRaw};

/// It hands out no references, so a plan whose items race can garble bytes but reach nothing outside it.
pub struct Arena(MmapRaw);

impl Arena {
    /// Pages take memory only once they are touched.
    pub fn new(bytes: usize) -> std::io::Result<Arena> {
        Ok(Arena(MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?.into()))
    }

    #[inline(always)]
    fn at(&self, start: usize, bytes: usize) -> *mut u8 {
        assert!(start <= self.0.len() && bytes <= self.0.len() - start, "an access outside the device's memory");
        self.0.as_mut_ptr().wrapping_add(start)
    }

    #[inline(always)]
    pub fn read(&self, start: usize, to: &mut [u8]) {
        // SAFETY: `at` has checked the range, and `to` is a unique reference, so it is not inside the mapping.
        unsafe { std::ptr::copy_nonoverlapping(self.at(start, to.len()), to.as_mut_ptr(), to.len()) }
    }

    #[inline(always)]
    pub fn write(&self, start: usize, from: &[u8]) {
        // SAFETY: `at` has checked the range, and no reference into the mapping exists that `from` could be.
        unsafe { std::ptr::copy_nonoverlapping(from.as_ptr(), self.at(start, from.len()), from.len()) }
    }
}
