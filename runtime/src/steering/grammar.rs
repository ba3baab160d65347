//! Works out a job's masks on a thread of its own, so that a slow one holds up no other job.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use vttc_plan::steering::mask_bytes;

use crate::Error;

/// Grammars come from clients, and an overflow would end the process.
const STACK_BYTES: usize = 64 << 20;

/// Says which answers a job may give.
pub trait Grammar: std::fmt::Debug + Send + Sync {
    /// For one answer, from its start.
    fn masker(&self) -> Box<dyn Masker>;
}

pub trait Masker {
    /// The tokens that may come next, given the last one if there was any. Bit `t % 32` of word `t / 32` allows token t, and
    /// missing words allow none. `None` if they cannot be worked out.
    fn mask(&mut self, last: Option<u32>) -> Option<Vec<u32>>;
}

pub struct Mask {
    pub job: u64,
    /// As the device takes them. `None` if the grammar has failed.
    pub words: Option<Vec<u32>>,
}

/// Sends the first mask, and another for each token that it is sent. It ends when the returned sender is dropped.
pub fn follow(
    grammar: Arc<dyn Grammar>,
    vocabulary: usize,
    job: u64,
    masks: Sender<Mask>,
) -> Result<Sender<u32>, Error> {
    let (sender, tokens) = mpsc::channel();
    let work = move || {
        let each_mask = || {
            let mut masker = grammar.masker();
            [None].into_iter().chain(tokens.iter().map(Some)).try_for_each(|last| {
                let words = Some(arrange(masker.mask(last)?, vocabulary)?);
                masks.send(Mask { job, words }).ok()
            })
        };
        if !matches!(catch_unwind(AssertUnwindSafe(each_mask)), Ok(Some(()))) {
            _ = masks.send(Mask { job, words: None });
        }
    };
    let spawned = std::thread::Builder::new().name("masks".into()).stack_size(STACK_BYTES).spawn(work);
    spawned.map(|_| sender).map_err(|error| Error::Host(format!("no thread for a grammar: {error}")))
}

/// Puts a mask in the order of [`vttc_plan::steering::MASK_TOKENS`]. `None` if it allows no token.
fn arrange(mut words: Vec<u32>, vocabulary: usize) -> Option<Vec<u32>> {
    words.resize(vocabulary.div_ceil(32), 0);
    *words.last_mut()? &= u32::MAX >> (vocabulary.wrapping_neg() % 32);
    words.iter().find(|&&word| word != 0)?;
    words.resize(mask_bytes(vocabulary) / 4, 0);
    for chunk in words.as_chunks_mut::<64>().0 {
        let halves = [0, 1].map(|half| transposed(std::array::from_fn(|row| chunk[2 * row + half])));
        chunk.copy_from_slice(halves.as_flattened());
    }
    Some(words)
}

/// Bit j of word i becomes bit i of word j, by swapping ever smaller blocks across the diagonal.
fn transposed(mut words: [u32; 32]) -> [u32; 32] {
    for (size, low) in [(16, 0x0000_FFFF), (8, 0x00FF_00FF), (4, 0x0F0F_0F0F), (2, 0x3333_3333), (1, 0x5555_5555)] {
        for row in (0..32).filter(|row| row & size == 0) {
            let difference = ((words[row] >> size) ^ words[row + size]) & low;
            words[row] ^= difference << size;
            words[row + size] ^= difference;
        }
    }
    words
}
