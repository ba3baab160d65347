//! Gemma 4's BPE: characters merge by rank, line by line, and what is no token falls back to bytes.

use crate::byte_level::Joins;
use crate::merge::{MAX_RUN_BYTES, Merger};
use crate::pre_tokenizer::LINES;
use crate::sentence_piece::{NO_TOKEN, character_starts, spell};
use crate::symbols::Symbols;
use crate::vocabulary::halves;

pub(crate) struct Characters {
    ids: Symbols,
    byte_ids: [Option<u32>; 256],
    joins: Joins,
}

impl Characters {
    /// Merges that do not join two tokens into a third are left out.
    pub fn new(ids: Symbols, merges: &[String]) -> Self {
        let byte_ids = std::array::from_fn(|byte| ids.get(format!("<0x{byte:02X}>").as_bytes()));
        let numbered = |(left, right): (&[u8], &[u8])| {
            Some(((ids.get(left)?, ids.get(right)?), ids.get(&[left, right].concat())?))
        };
        let joins = Joins::new(merges.iter().filter_map(|merge| numbered(halves(merge)?)).collect());
        Self { ids, byte_ids, joins }
    }

    pub fn encode(&self, text: &[u8], merger: &mut Merger, out: &mut Vec<u32>) {
        LINES.split(&spell(text, false), |line| {
            if let Some(newlines) = (line[0] == b'\n').then(|| self.ids.get(line)).flatten() {
                return out.push(newlines);
            }
            for run in line.chunks(MAX_RUN_BYTES) {
                let starts = character_starts(run);
                let character = |at: usize| &run[starts[at] as usize..starts[at + 1] as usize];
                merger.merge(
                    (0..starts.len() - 1).map(|at| self.ids.get(character(at)).unwrap_or(NO_TOKEN)),
                    |left, right, _| self.joins.get((left, right)),
                    |id, at| match id {
                        NO_TOKEN => out.extend(character(at).iter().filter_map(|&byte| self.byte_ids[byte as usize])),
                        _ => out.push(id),
                    },
                );
            }
        });
    }
}
