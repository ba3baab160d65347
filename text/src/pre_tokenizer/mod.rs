//! Cuts text into the words that byte-level BPE merges within.
//!
//! Models define this by regular expressions with look-ahead (see llama.cpp's `llama-vocab.cpp`). Here each is a
//! function that measures the first word of a text, which cannot fail and keeps the time linear. The functions see only
//! the characters' classes.

mod classes;
mod deepseek;

use classes::*;

/// Returns the length, at least 1, of the first word of a text that is not empty.
type Stage = fn(&[u8]) -> usize;

pub(crate) struct PreTokenizer {
    names: &'static [&'static str],
    /// Each stage cuts the words of the one before.
    stages: &'static [Stage],
    /// A word that is a token skips the merges.
    pub whole_words: bool,
    /// Unless the file says otherwise, a start token comes before the text.
    pub adds_bos: bool,
}

const fn row(names: &'static [&'static str], stages: &'static [Stage]) -> PreTokenizer {
    PreTokenizer { names, stages, whole_words: false, adds_bos: false }
}

const TABLE: &[PreTokenizer] = &[
    row(&["default"], &[punctuation, gpt2, numbers, digit_triples]),
    row(&["gpt-2", "phi-2", "mpt", "olmo", "granite-docling"], &[gpt2]),
    row(&["smollm", "starcoder", "refact", "command-r"], &[single_numbers, gpt2]),
    PreTokenizer {
        whole_words: true,
        adds_bos: true,
        ..row(&["llama-bpe", "llama3", "llama-v3", "falcon3"], &[llama3])
    },
    row(&["smaug-bpe", "dbrx", "chatglm-bpe"], &[llama3]),
    PreTokenizer { whole_words: true, ..row(&["glm4"], &[llama3]) },
    row(&["qwen2", "deepseek-r1-qwen", "megrez"], &[qwen2]),
    row(&["qwen35"], &[qwen35]),
    PreTokenizer { whole_words: true, adds_bos: true, ..row(&["tekken", "pixtral"], &[tekken]) },
    row(&["gpt-4o", "llama4", "kanana2"], &[gpt_4o]),
    row(&["deepseek-llm"], deepseek::LLM),
    row(&["deepseek-coder"], deepseek::CODER),
    row(&["deepseek-v3"], deepseek::V3),
];

/// Cuts only around runs of newlines.
pub(crate) const LINES: PreTokenizer = row(&[], &[|text| run_or_gap(text, |class| class == b'\n')]);

impl PreTokenizer {
    pub fn named(name: &str) -> Option<&'static Self> {
        TABLE.iter().find(|pre| pre.names.contains(&name))
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        TABLE.iter().flat_map(|pre| pre.names).copied()
    }

    /// Visits the words in order. Each byte that is not UTF-8 has become U+FFFD.
    pub fn split(&self, text: &[u8], mut visit: impl FnMut(&[u8])) {
        let (repaired, classes) = classify(text);
        let mut rest = repaired.as_slice();
        cut(self.stages, &classes, &mut |characters| {
            let (word, after) = rest.split_at((0..characters).fold(0, |at, _| at + utf8_width(rest[at])));
            visit(word);
            rest = after;
        });
    }
}

fn cut(stages: &[Stage], mut text: &[u8], visit: &mut impl FnMut(usize)) {
    let Some((stage, later)) = stages.split_first() else { return visit(text.len()) };
    while !text.is_empty() {
        let (word, rest) = text.split_at(stage(text));
        cut(later, word, visit);
        text = rest;
    }
}

/// The length of a UTF-8 sequence, going by its first byte alone.
pub(crate) fn utf8_width(lead: u8) -> usize {
    lead.leading_ones().clamp(1, 4) as usize
}

/// `X*`
fn run(text: &[u8], is: impl Fn(u8) -> bool) -> usize {
    text.iter().take_while(|&&class| is(class)).count()
}

/// `X+` after `skip` characters.
fn run_after(skip: usize, text: &[u8], is: impl Fn(u8) -> bool) -> Option<usize> {
    Some(run(&text[skip..], is)).filter(|&length| length > 0).map(|length| skip + length)
}

/// ` ?X+`
fn spaced_run(text: &[u8], is: impl Fn(u8) -> bool) -> Option<usize> {
    run_after(usize::from(text[0] == b' '), text, is)
}

/// `'s|'t|'re|'ve|'m|'ll|'d`
fn contraction(text: &[u8], equal: impl Fn(&[u8], &[u8]) -> bool) -> Option<usize> {
    let rest = text.strip_prefix(b"'")?;
    let follows = |ending: &&str| rest.get(..ending.len()).is_some_and(|start| equal(start, ending.as_bytes()));
    ["s", "t", "re", "ve", "m", "ll", "d"].into_iter().find(follows).map(|ending| 1 + ending.len())
}

/// `\s+(?!\S)|\s+`: the last space is left for the next word.
fn spaces(text: &[u8]) -> usize {
    let length = run(text, is_space);
    if length == text.len() { length } else { length.max(2) - 1 }
}

/// `\s*[\r\n]+`, or else spaces.
fn lines_or_spaces(text: &[u8]) -> usize {
    let last_line_end = text[..run(text, is_space)].iter().rposition(|&class| is_line_end(class));
    last_line_end.map_or_else(|| spaces(text), |at| at + 1)
}

/// `X+`, or the gap before it.
fn run_or_gap(text: &[u8], is: impl Fn(u8) -> bool) -> usize {
    run(text, |class| is(class) == is(text[0]))
}

/// `[\p{P}$+<=>^~|]+`
fn punctuation(text: &[u8]) -> usize {
    run_or_gap(text, |class| is_wide(class, PUNCTUATION) || (class.is_ascii_punctuation() && class != b'`'))
}

/// `\p{N}+`
fn numbers(text: &[u8]) -> usize {
    run_or_gap(text, is_number)
}

/// `\p{N}`
fn single_numbers(text: &[u8]) -> usize {
    run(text, |class| !is_number(class)).max(1)
}

/// `[0-9][0-9][0-9]`
fn digit_triples(text: &[u8]) -> usize {
    match text.windows(3).position(|triple| triple.iter().all(u8::is_ascii_digit)) {
        Some(0) => 3,
        Some(gap) => gap,
        None => text.len(),
    }
}

fn gpt2(text: &[u8]) -> usize {
    contraction(text, <[u8]>::eq)
        .or_else(|| spaced_run(text, is_letter))
        .or_else(|| spaced_run(text, is_number))
        .or_else(|| spaced_run(text, is_symbol))
        .unwrap_or_else(|| spaces(text))
}

fn llama3(text: &[u8]) -> usize {
    gpt4_family(text, is_letter, 3)
}

fn qwen2(text: &[u8]) -> usize {
    gpt4_family(text, is_letter, 1)
}

fn qwen35(text: &[u8]) -> usize {
    gpt4_family(text, is_letter_or_mark, 1)
}

fn gpt4_family(text: &[u8], in_word: impl Fn(u8) -> bool, most_digits: usize) -> usize {
    contraction(text, <[u8]>::eq_ignore_ascii_case)
        .or_else(|| run_after(usize::from(may_lead(text[0]) && !in_word(text[0])), text, &in_word))
        .or_else(|| run_after(0, &text[..most_digits.min(text.len())], is_number))
        .or_else(|| {
            let end = spaced_run(text, |class| is_symbol(class) && !in_word(class))?;
            Some(end + run(&text[end..], is_line_end))
        })
        .unwrap_or_else(|| lines_or_spaces(text))
}

fn tekken(text: &[u8]) -> usize {
    cased_family(text, false, 1)
}

fn gpt_4o(text: &[u8]) -> usize {
    cased_family(text, true, 3)
}

/// A word ends before a capital that follows a small letter. As in llama.cpp, a letter outside ASCII counts as both.
fn cased_family(text: &[u8], keeps_contractions: bool, most_digits: usize) -> usize {
    let is_upper = |class: u8| is_letter_or_mark(class) && !class.is_ascii_lowercase();
    let is_lower = |class: u8| is_letter_or_mark(class) && !class.is_ascii_uppercase();
    // `upper* lower+`
    let ending_in_lower = |skip: usize| {
        let end = skip + run(&text[skip..], is_upper);
        run_after(end, text, is_lower)
            .or_else(|| text[skip..end].iter().rposition(|&class| is_lower(class)).map(|at| skip + at + 1))
    };
    let lead = usize::from(may_lead(text[0]));
    ending_in_lower(lead)
        .or_else(|| ending_in_lower(0))
        .or_else(|| run_after(lead, text, is_upper))
        .map(|end| {
            end + contraction(&text[end..], <[u8]>::eq_ignore_ascii_case).filter(|_| keeps_contractions).unwrap_or(0)
        })
        .or_else(|| run_after(0, &text[..most_digits.min(text.len())], is_number))
        .or_else(|| {
            let end = spaced_run(text, is_symbol)?;
            Some(end + run(&text[end..], |class| is_line_end(class) || class == b'/'))
        })
        .unwrap_or_else(|| lines_or_spaces(text))
}
