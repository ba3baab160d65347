//! Memory that something other than this program reads and writes: a card's window, or memory that cores reach.

#[cfg(target_arch = "x86_64")]
mod x86;

use memmap2::MmapRaw;

/// Mapped memory, accessed in whole aligned words.
pub(super) trait Words: Send {
    fn load(&self, offset: usize, bytes: &mut [u8]);

    fn store(&self, offset: usize, bytes: &[u8]);

    /// Reads at any offset and of any length.
    fn read(&self, offset: usize, bytes: &mut [u8]) {
        let (head, body) = ragged_ends(offset, bytes.len());
        let (first, rest) = bytes.split_at_mut(head);
        let (middle, last) = rest.split_at_mut(body);
        if !middle.is_empty() {
            self.load(offset + head, middle);
        }
        for (at, part) in [(offset, first), (offset + head + body, last)] {
            if !part.is_empty() {
                let mut word = [0; 4];
                self.load(at & !3, &mut word);
                part.copy_from_slice(&word[at % 4..][..part.len()]);
            }
        }
    }

    /// Writes at any offset and of any length. The rest of a word that is covered in part is read and written back.
    fn write(&self, offset: usize, bytes: &[u8]) {
        let (head, body) = ragged_ends(offset, bytes.len());
        for (at, part) in [(offset, &bytes[..head]), (offset + head + body, &bytes[head + body..])] {
            if !part.is_empty() {
                let mut word = [0; 4];
                self.load(at & !3, &mut word);
                word[at % 4..][..part.len()].copy_from_slice(part);
                self.store(at & !3, &word);
            }
        }
        self.store(offset + head, &bytes[head..][..body]);
    }
}

/// The bytes of a range before its first whole word, and those in whole words.
fn ragged_ends(offset: usize, length: usize) -> (usize, usize) {
    let head = (offset.wrapping_neg() % 4).min(length);
    (head, (length - head) & !3)
}

/// A mapping that is only touched by volatile accesses.
pub(super) struct Mapping {
    map: MmapRaw,
    wide: bool,
}

impl Mapping {
    /// Where the alignment allows it, read 8 bytes at a time, and written 32 if the CPU can.
    pub(super) fn memory(map: MmapRaw) -> Mapping {
        Mapping { map, wide: true }
    }

    /// Accessed 32 bits at a time.
    pub(super) fn registers(map: MmapRaw) -> Mapping {
        Mapping { map, wide: false }
    }

    pub(super) fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    fn check(&self, offset: usize, length: usize) {
        assert!(length == 0 || (offset | length).is_multiple_of(4), "a mapping is accessed in whole words");
        assert!(offset <= self.map.len() && length <= self.map.len() - offset, "an access stays in its mapping");
    }

    /// Calls `access` with the pointer, the position in the range and the width of each access that covers a range.
    fn walk(&self, offset: usize, length: usize, mut access: impl FnMut(*mut u8, usize, usize)) {
        self.check(offset, length);
        let mut done = 0;
        while done < length {
            let width = if self.wide && (offset + done).is_multiple_of(8) && length - done >= 8 { 8 } else { 4 };
            access(self.as_ptr().wrapping_add(offset + done), done, width);
            done += width;
        }
    }
}

impl Words for Mapping {
    fn load(&self, offset: usize, bytes: &mut [u8]) {
        self.walk(offset, bytes.len(), |from, at, width| {
            let to = bytes[at..at + width].as_mut_ptr();
            // SAFETY: `walk` gives an aligned pointer to `width` mapped bytes, and `to` has as many.
            unsafe {
                match width {
                    8 => to.cast::<u64>().write_unaligned(from.cast::<u64>().read_volatile()),
                    _ => to.cast::<u32>().write_unaligned(from.cast::<u32>().read_volatile()),
                }
            }
        });
    }

    fn store(&self, offset: usize, bytes: &[u8]) {
        #[cfg(target_arch = "x86_64")]
        if self.wide && x86::try_store(self, offset, bytes) {
            return;
        }
        self.store_words(offset, bytes);
    }
}

impl Mapping {
    fn store_words(&self, offset: usize, bytes: &[u8]) {
        self.walk(offset, bytes.len(), |to, at, width| {
            let from = bytes[at..at + width].as_ptr();
            // SAFETY: `walk` gives an aligned pointer to `width` mapped bytes, and `from` has as many.
            unsafe {
                match width {
                    8 => to.cast::<u64>().write_volatile(from.cast::<u64>().read_unaligned()),
                    _ => to.cast::<u32>().write_volatile(from.cast::<u32>().read_unaligned()),
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_of_any_alignment_and_length_changes_only_its_own_bytes() {
        let mapping = Mapping::memory(memmap2::MmapOptions::new().len(160).map_anon().unwrap().into());
        let text: Vec<u8> = (0..110).collect();
        for (start, length) in (0..=50).flat_map(|start| (0..=110).map(move |length| (start, length))) {
            let (mut expected, mut found) = ([0xEE; 160], [0; 160]);
            mapping.write(0, &expected);
            mapping.write(start, &text[..length]);
            expected[start..start + length].copy_from_slice(&text[..length]);
            mapping.read(0, &mut found);
            assert_eq!(found, expected, "{length} bytes at {start}");
        }
    }
}
