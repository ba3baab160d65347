//! DeepSeek's patterns. They leave gaps between their matches, and each gap is a word too.

use super::classes::*;
use super::{Stage, lines_or_spaces, numbers, run, run_after, run_or_gap, single_numbers, spaced_run};

pub const LLM: &[Stage] = &[
    line_ends,
    |text| after_any_space(text, |class| class.is_ascii_alphabetic() || has_flag(class, CASED)),
    |text| after_any_space(text, |class| matches!(class, b'!'..=b'/' | b':'..=b'~') || has_flag(class, WIDE_SIGN)),
    last_spaces,
    asian,
    numbers,
];

pub const CODER: &[Stage] = &[
    line_ends,
    |text| after_any_space(text, is_letter),
    |text| after_any_space(text, |class| is_sign(class) && !is_wide(class, SYMBOL) && !b"$+<=>^`|~".contains(&class)),
    asian,
    single_numbers,
];

pub const V3: &[Stage] = &[
    |text| match_or_gap(text, |text| run_after(0, &text[..text.len().min(3)], is_number)),
    |text| run_or_gap(text, |class| has_flag(class, HAN_OR_KANA)),
    |text| match_or_gap(text, v3_word),
];

/// The match at the start, or else the gap before the first one.
fn match_or_gap(text: &[u8], matches: impl Fn(&[u8]) -> Option<usize>) -> usize {
    matches(text).unwrap_or_else(|| (1..text.len()).find(|&at| matches(&text[at..]).is_some()).unwrap_or(text.len()))
}

/// `[\p{P}\p{S}]`
fn is_sign(class: u8) -> bool {
    class.is_ascii_punctuation() || is_wide(class, PUNCTUATION) || is_wide(class, SYMBOL)
}

/// `[\r\n]`
fn line_ends(text: &[u8]) -> usize {
    run(text, |class| !is_line_end(class)).max(1)
}

/// `\s?X+`
fn after_any_space(text: &[u8], is: impl Fn(u8) -> bool) -> usize {
    match_or_gap(text, |text| run_after(usize::from(is_space(text[0])), text, &is))
}

/// `\s+$`
fn last_spaces(text: &[u8]) -> usize {
    text.iter().rposition(|&class| !is_space(class)).map_or(text.len(), |last| last + 1)
}

fn asian(text: &[u8]) -> usize {
    run_or_gap(text, |class| has_flag(class, ASIAN))
}

fn v3_word(text: &[u8]) -> Option<usize> {
    let first = text[0];
    let leads = !(is_line_end(first) || is_letter_or_mark(first) || is_sign(first));
    (first.is_ascii_punctuation().then(|| run_after(1, text, |class| class.is_ascii_alphabetic())).flatten())
        .or_else(|| run_after(usize::from(leads), text, is_letter_or_mark))
        .or_else(|| spaced_run(text, is_sign).map(|end| end + run(&text[end..], is_line_end)))
        .or_else(|| is_space(first).then(|| lines_or_spaces(text)))
}
