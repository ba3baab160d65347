//! Seeded texts and vocabularies.
#![allow(dead_code, reason = "each test program uses its own part")]

use std::collections::{BTreeSet, HashSet};

use vttc_text::Vocabulary;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Cuts a text at random, as tokens would.
    pub fn cut<'a>(&mut self, mut text: &'a str) -> Vec<&'a str> {
        let mut parts = Vec::new();
        while !text.is_empty() {
            let (part, rest) = text.split_at(text.ceil_char_boundary(self.below(6)));
            parts.push(part);
            text = rest;
        }
        parts
    }
}

pub const CONTROL: [&str; 4] = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"];
/// The last two overlap in `[a][b]]`, where the longer must win although it starts later.
pub const USER_DEFINED: [&str; 4] = ["<think>", "<tool_call>", "[a]", "][b]]"];

const WORDS: &str = "the The THE quick camelCase HTTPServer I we don x aaaaaaa ÉCOLE été Straße ǅ İ ſ ʰ привет Мир λόγος \
    你好 世界 日本語 ひらがな カタカナ 한국어 مرحبا שָׁלוֹם नमस्ते สวัสดี தமிழ் e\u{301} \u{301} \u{20E3} \u{2EBF0} \u{1C89} 😀 👩‍👩‍👧 🇩🇪 \
    ❤\u{FE0F} 0 7 42 123 1234567 3.14 1,000 ٣٤٥ ²³ Ⅷ ½ ９ 's 'S 't 're 'RE 've 'm 'll 'Ll 'd 'x ' ’s . , ... !? // /\n ( ) \
    {} _ - $ + <= ^ ~ | ` \\ \" # @ € © — 。 « ▁ \0 \x1C \x7F \u{AD} \u{200B} \u{FEFF} \u{FFFD} \u{E000} \u{10FFFF} <s> \
    <|im_start|> <|im_ <think> <tool_call> [a] [a][b]]";
const SPACES: [&str; 14] =
    [" ", " ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", "\x0B\x0C", "\u{85}", "\u{A0}", "\u{3000}\u{2028}"];
/// Stray and cut-off sequences, an overlong one, a surrogate, and one beyond Unicode.
const BROKEN: [&[u8]; 9] = [
    b"\x80",
    b"\xFF",
    b"\xC3",
    b"\xE4\xBD",
    b"\xF0\x9F\x98",
    b"\xC0\xAF",
    b"\xED\xA0\x80",
    b"\xF4\x90\x80\x80",
    b"\xF8\x88",
];

/// Scripts, emoji, digits, runs of white space and special tokens; every fourth text also has invalid UTF-8, and
/// every fiftieth a long run.
pub fn texts(count: usize) -> Vec<Vec<u8>> {
    let (mut random, words) = (Random(1), WORDS.split(' ').collect::<Vec<_>>());
    let text = |index: usize| {
        let mut text = Vec::new();
        for _ in 0..random.below(24) {
            match random.below(12) {
                0..4 => text.extend(random.pick(&SPACES).bytes()),
                4 if index % 4 == 3 => text.extend(random.pick(&BROKEN)),
                5 if index % 50 == 1 => text.extend((0..400).map(|_| random.pick(b"aaet"))),
                6 if index % 50 == 2 => text.extend([random.pick(b" \n7a!"); 300]),
                _ => text.extend(random.pick(&words).bytes()),
            }
        }
        text
    };
    (0..count).map(text).collect()
}

fn with_specials(model: &str, normal: impl IntoIterator<Item = (String, u8)>) -> Vocabulary {
    let specials = [("<unk>", 2)].into_iter().chain(CONTROL.map(|it| (it, 3))).chain(USER_DEFINED.map(|it| (it, 4)));
    let mut seen = HashSet::new();
    let entries = specials.map(|(token, kind)| (token.to_owned(), kind)).chain(normal);
    let (tokens, token_types) = entries.filter(|(token, _)| seen.insert(token.clone())).unzip();
    Vocabulary { model: model.into(), tokens, token_types, bos: Some(1), eos: Some(2), ..Vocabulary::default() }
}

/// Every run of a few neighbours in the texts, so that a token spans nearly every place where a word might be cut.
fn runs<T: Clone + Ord>(sequences: &[Vec<T>], length: usize) -> BTreeSet<Vec<T>> {
    sequences.iter().flat_map(|sequence| sequence.windows(length)).map(<[T]>::to_vec).collect()
}

/// Byte-level BPE with merges in random order. Some tokens have no merge, which only a whole-word look-up finds.
pub fn byte_level(pre: &str) -> Vocabulary {
    let hidden: Vec<u8> = (0..=255).filter(|byte| matches!(byte, 0..=0x20 | 0x7F..=0xA0 | 0xAD)).collect();
    let symbol = |byte: &u8| hidden.binary_search(byte).map_or(u32::from(*byte), |index| 256 + index as u32);
    let spell = |bytes: &[u8]| bytes.iter().filter_map(|byte| char::from_u32(symbol(byte))).collect::<String>();
    let (mut random, corpus) = (Random(2), texts(300));
    let mut tokens: Vec<String> = (0..=255).map(|byte| spell(&[byte])).collect();
    let mut merges = Vec::new();
    for length in 2..=4 {
        for run in runs(&corpus, length) {
            tokens.push(spell(&run));
            for (left, right) in (1..length).map(|at| run.split_at(at)) {
                let rank = random.below(1 << 30);
                if length == 2 || rank % 4 != 0 {
                    merges.push((rank, format!("{} {}", spell(left), spell(right))));
                }
            }
        }
    }
    merges.sort();
    let merges = merges.into_iter().map(|(_, merge)| merge).collect();
    Vocabulary { pre: pre.into(), merges, ..with_specials("gpt2", tokens.into_iter().map(|token| (token, 1))) }
}

/// [`byte_level`] with each pre-tokenizer, and that one's name.
pub fn each_byte_level() -> impl Iterator<Item = (&'static str, Vocabulary)> {
    let bytes = byte_level("");
    Vocabulary::pre_tokenizers().map(move |pre| (pre, Vocabulary { pre: pre.into(), ..bytes.clone() }))
}

/// SentencePiece with many tied scores, and without some characters, which fall back to bytes.
pub fn sentence_piece() -> Vocabulary {
    let spelled = |text: &Vec<u8>| String::from_utf8_lossy(text).replace(' ', "▁").replace('\0', "").chars().collect();
    let (mut random, corpus) = (Random(3), texts(300).iter().map(spelled).collect::<Vec<Vec<char>>>());
    let pieces = (1..=4).flat_map(|length| runs(&corpus, length)).map(String::from_iter);
    let pieces = pieces.filter(|piece| piece == "▁" || random.below(5) != 0).map(|piece| (piece, 1));
    let mut vocabulary = with_specials("llama", (0..=255).map(|byte| (format!("<0x{byte:02X}>"), 6)).chain(pieces));
    vocabulary.scores = vocabulary.tokens.iter().map(|_| 5.0 - random.below(50) as f32).collect();
    vocabulary
}

/// The same pieces, joined by merges in random order as in Gemma 4.
pub fn characters() -> Vocabulary {
    let (mut random, pieces) = (Random(4), sentence_piece());
    let normal = pieces.tokens.iter().zip(&pieces.token_types).filter(|(_, kind)| **kind == 1);
    let normal: BTreeSet<&str> = normal.map(|(token, _)| token.as_str()).collect();
    let cuts = normal.iter().flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let cuts = cuts.filter(|(left, right)| normal.contains(left) && normal.contains(right));
    let mut merges: Vec<_> = cuts.map(|(left, right)| (random.below(1 << 30), format!("{left} {right}"))).collect();
    merges.sort();
    let merges = merges.into_iter().map(|(_, merge)| merge).collect();
    Vocabulary { model: "gemma4".into(), merges, add_bos: Some(false), ..pieces.clone() }
}
