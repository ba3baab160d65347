//! Special tokens: those found by their text before anything is merged.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;

use crate::pre_tokenizer::utf8_width;
use crate::vocabulary::kind;

/// Tokens that end generation whatever their type says. These lists follow llama.cpp's `llama-vocab.cpp`.
const ENDS: &[&str] = &[
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|flush|>",
    "<|calls|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "</s>",
    "<eos>",
    "<turn|>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "<|ifm|im_end|>",
    // Padding and separators of fill-in-the-middle prompts.
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
];

/// The other fill-in-the-middle markers, which are control tokens whatever their type says.
const INFILL: &[&str] = &[
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
    "<fim-prefix>",
    "<fim-suffix>",
    "<fim-middle>",
    "<fim_prefix>",
    "<fim_suffix>",
    "<fim_middle>",
    "<｜fim▁begin｜>",
    "<｜fim▁hole｜>",
    "<｜fim▁end｜>",
    "<PRE>",
    "<SUF>",
    "<MID>",
    "▁<PRE>",
    "▁<SUF>",
    "▁<MID>",
    "<|code_prefix|>",
    "<|code_suffix|>",
    "<|code_middle|>",
    "<|prefix|>",
    "<|suffix|>",
    "<|middle|>",
];

/// The markers of gpt-oss's messages, which a reply must keep in order to be read.
const HARMONY: &[&str] = &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"];
/// Tokens that keep the white space after them where other special tokens drop it.
pub(crate) const NEVER_STRIP: &[&str] = &["<unk>", "<s>", "<|endoftext|>"];

/// What llama.cpp concludes from a token's text. In two cases that depends on which other tokens there are.
pub(crate) struct Names {
    /// `<|end|>` closes only one of a reply's messages.
    has_channels: bool,
    /// `</s>` is an HTML tag, as in Gemma 4.
    has_html_tags: bool,
}

impl Names {
    pub fn new(tokens: &[String]) -> Names {
        let has = |name: &str| tokens.iter().any(|token| token == name);
        let has_channels = (has("<|return|>") || has("<|flush|>")) && (has("<|call|>") || has("<|calls|>"));
        Names { has_channels, has_html_tags: has("<|tool_response>") }
    }

    pub fn ends_generation(&self, token: &str) -> bool {
        self.kind(token) == Some(kind::CONTROL) && ENDS.contains(&token)
    }

    /// The type that a token has whatever the file says.
    pub fn kind(&self, token: &str) -> Option<u8> {
        match token {
            _ if !token.ends_with(['>', ']', '[']) => None,
            "<|end|>" if self.has_channels => Some(kind::USER_DEFINED),
            "</s>" if self.has_html_tags => Some(kind::NORMAL),
            _ if HARMONY.contains(&token) => Some(kind::USER_DEFINED),
            _ => (ENDS.contains(&token) || INFILL.contains(&token)).then_some(kind::CONTROL),
        }
    }
}

pub(crate) enum Fragment {
    Text(Range<usize>),
    Token(u32),
}

/// The special tokens of one length.
struct Group {
    ids: HashMap<Vec<u8>, u32>,
    /// Which bytes start one; this spares nearly every look-up.
    starts: [bool; 256],
}

impl Group {
    fn find(&self, text: &[u8]) -> Option<u32> {
        if self.starts[text[0] as usize] { self.ids.get(text).copied() } else { None }
    }
}

#[derive(Default)]
pub(crate) struct Specials {
    by_length: BTreeMap<usize, Group>,
}

impl Specials {
    pub fn insert(&mut self, token: &[u8], id: u32) {
        let Some(&first) = token.first() else { return };
        let empty = || Group { ids: HashMap::default(), starts: [false; 256] };
        let group = self.by_length.entry(token.len()).or_insert_with(empty);
        group.starts[first as usize] = true;
        group.ids.insert(token.to_vec(), id);
    }

    /// Where, in ascending order, a special token starts in `text`, or could start if more text followed. Tokens of
    /// nothing but white space are ordinary text, and a beginning such as `t` is too common to count.
    pub fn starts(&self, text: &str) -> Vec<usize> {
        let bytes = text.as_bytes();
        // A template may trim the message, and what it writes next could then complete a token.
        let trimmed = text.trim_end().as_bytes();
        let begins = |group: &Group, length: usize, at: usize| {
            let whole = bytes.get(at..at + length);
            let tail = trimmed.get(at..).filter(|tail| tail.len() < length);
            whole.is_some_and(|whole| group.find(whole).is_some() && !whole.trim_ascii().is_empty())
                || tail.is_some_and(|tail| {
                    tail.first().is_some_and(|&first| group.starts[first as usize] && !first.is_ascii_alphanumeric())
                        && group.ids.keys().any(|token| token.starts_with(tail))
                })
        };
        (0..bytes.len()).filter(|&at| self.by_length.iter().any(|(&length, group)| begins(group, length, at))).collect()
    }

    /// The end of the first character of each special token that touches a `literal` span, in ascending order. A token
    /// of one character has no inside to break, so it is left.
    pub fn breaks(&self, text: &[u8], literal: &[Range<usize>]) -> Vec<usize> {
        if literal.is_empty() {
            return Vec::new();
        }
        let is_literal = flags(text.len(), literal);
        let inside = |at: usize| {
            let width = utf8_width(text[at]);
            let touches = |(&length, group): (&usize, &Group)| {
                let found = text.get(at..at + length).and_then(|token| group.find(token));
                found.is_some() && is_literal[at..at + length].contains(&true)
            };
            self.by_length.range(width + 1..).any(touches).then_some(at + width)
        };
        (0..text.len()).filter_map(inside).collect()
    }

    /// Cuts out the special tokens that touch no `literal` span. As in llama.cpp, the longest go first.
    pub fn partition(&self, text: &[u8], literal: &[Range<usize>]) -> Vec<Fragment> {
        let is_literal = flags(text.len(), literal);
        let text_fragment = |span: Range<usize>| (!span.is_empty()).then_some(Fragment::Text(span));
        let mut fragments = Vec::from_iter(text_fragment(0..text.len()));
        for (&length, group) in self.by_length.iter().rev() {
            for fragment in std::mem::take(&mut fragments) {
                let Fragment::Text(Range { mut start, end }) = fragment else {
                    fragments.push(fragment);
                    continue;
                };
                let mut at = start;
                while at + length <= end {
                    let span = at..at + length;
                    match group.find(&text[span.clone()]).filter(|_| !is_literal[span].contains(&true)) {
                        Some(id) => {
                            fragments.extend(text_fragment(start..at));
                            fragments.push(Fragment::Token(id));
                            at += length;
                            start = at;
                        }
                        None => at += 1,
                    }
                }
                fragments.extend(text_fragment(start..end));
            }
        }
        fragments
    }
}

/// Whether each byte lies in one of the spans.
fn flags(length: usize, spans: &[Range<usize>]) -> Vec<bool> {
    let mut flags = vec![false; length];
    for span in spans {
        flags.iter_mut().take(span.end).skip(span.start).for_each(|flag| *flag = true);
    }
    flags
}
