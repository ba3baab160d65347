//! Stores of 32 bytes and then a store fence, which is how others have loaded a card through write-combined windows.

use std::arch::x86_64::{__m256i, _mm_sfence};

use super::Mapping;

/// Returns false, having done nothing, if the CPU has no AVX.
pub(super) fn try_store(mapping: &Mapping, offset: usize, bytes: &[u8]) -> bool {
    let has_avx = is_x86_feature_detected!("avx");
    if has_avx {
        // SAFETY: the CPU has AVX.
        unsafe { store(mapping, offset, bytes) };
    }
    has_avx
}

#[target_feature(enable = "avx")]
fn store(mapping: &Mapping, offset: usize, bytes: &[u8]) {
    mapping.check(offset, bytes.len());
    let (head, body) = bytes.split_at((offset.wrapping_neg() % 32).min(bytes.len()));
    let (vectors, tail) = body.as_chunks::<32>();
    mapping.store_words(offset, head);
    let first = mapping.as_ptr().wrapping_add(offset + head.len()).cast::<__m256i>();
    for (index, vector) in vectors.iter().enumerate() {
        // SAFETY: the range is mapped, the mapping starts at a page, and `first` is 32-byte aligned within it.
        unsafe { first.add(index).write_volatile(vector.as_ptr().cast::<__m256i>().read_unaligned()) };
    }
    mapping.store_words(offset + bytes.len() - tail.len(), tail);
    _mm_sfence();
}
