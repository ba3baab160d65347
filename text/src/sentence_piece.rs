//! SentencePiece's BPE: characters merge by the score of the result, and what is no token falls back to bytes.

use std::iter::successors;

use crate::merge::{Join, MAX_RUN_BYTES, Merger};
use crate::pre_tokenizer::utf8_width;
use crate::symbols::Symbols;

/// How tokens spell a space.
pub(crate) const SPACE: &str = "\u{2581}";

pub(crate) const NO_TOKEN: u32 = u32::MAX;

/// The byte that a token such as `<0x0A>` stands for.
pub(crate) fn byte_of(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// The text with its spaces as tokens spell them.
pub(crate) fn spell(text: &[u8], space_prefix: bool) -> Vec<u8> {
    let mut spelled = Vec::with_capacity(text.len());
    for &byte in space_prefix.then_some(&b' ').into_iter().chain(text) {
        match byte {
            b' ' => spelled.extend_from_slice(SPACE.as_bytes()),
            _ => spelled.push(byte),
        }
    }
    spelled
}

/// Where each character starts, and then the end. As in llama.cpp, a character's first byte gives its length, even if
/// the bytes after it are not valid.
pub(crate) fn character_starts(run: &[u8]) -> Vec<u32> {
    let after = |&at: &u32| run.get(at as usize).map(|&lead| (at as usize + utf8_width(lead)).min(run.len()) as u32);
    successors(Some(0), after).collect()
}

pub(crate) struct SentencePiece {
    ids: Symbols,
    scores: Vec<f32>,
    byte_ids: [Option<u32>; 256],
    space_prefix: bool,
}

impl SentencePiece {
    pub fn new(ids: Symbols, scores: Vec<f32>, unknown: Option<u32>, space_prefix: bool) -> Self {
        let byte_ids = std::array::from_fn(|byte| {
            let token = ids.get(format!("<0x{byte:02X}>").as_bytes()).or_else(|| ids.get(&[byte as u8]));
            token.or(unknown)
        });
        Self { ids, scores, byte_ids, space_prefix }
    }

    /// An integer that falls as the score rises.
    fn rank(&self, id: u32) -> u32 {
        const SIGN: u32 = 1 << 31;
        let score = self.scores.get(id as usize).copied().unwrap_or(0.0);
        let magnitude = score.abs().to_bits();
        if score < 0.0 { SIGN + magnitude } else { SIGN - magnitude }
    }

    pub fn encode(&self, text: &[u8], merger: &mut Merger, out: &mut Vec<u32>) {
        for run in spell(text, self.space_prefix).chunks(MAX_RUN_BYTES) {
            let starts = character_starts(run);
            let bytes = |from: usize, to: usize| &run[starts[from] as usize..starts[to] as usize];
            merger.merge(
                (1..starts.len()).map(|end| self.ids.get(bytes(end - 1, end)).unwrap_or(NO_TOKEN)),
                |_, _, span| self.ids.get(bytes(span.start, span.end)).map(|id| Join { rank: self.rank(id), id }),
                |id, at| match id {
                    NO_TOKEN => out.extend(bytes(at, at + 1).iter().filter_map(|&byte| self.byte_ids[byte as usize])),
                    _ => out.push(id),
                },
            );
        }
    }
}
