//! Small vocabularies, grown from the beginnings of common words.

use crate::{Gguf, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tokenizer {
    SentencePiece,
    /// Gemma 4's BPE on characters.
    Characters,
    /// Byte-level BPE behind the pre-tokenizer that llama.cpp knows by this name.
    BytePairs(&'static str),
}

pub const CHAT_TEMPLATE: &str = "{% for message in messages %}\
    {{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}{% endfor %}\
    {% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

const WORDS: &str = "the of and to in is that it was for on are as with they at be this from have or by one had not \
    but what all were when we there can an your which their said if do will each about how up out them then she many \
    some so these would other into has more her two like him see time could no make than first been its who now \
    people my made over did down only way find use may water long little very after words called just where most know \
    capital city river sky blue why once upon story user assistant system number return";

// GGUF's token types.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
pub const CONTROL: i32 = 3;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

pub struct Vocabulary {
    tokenizer: Tokenizer,
    /// Each token and its type.
    pub tokens: Vec<(String, i32)>,
    pub merges: Vec<String>,
    pub bos: &'static str,
    pub eos: &'static str,
    pub add_bos: bool,
}

impl Vocabulary {
    pub fn new(tokenizer: Tokenizer, size: usize) -> Vocabulary {
        let (mut tokens, space, bos, eos) = match tokenizer {
            Tokenizer::SentencePiece | Tokenizer::Characters => (sentence_piece_base(), '▁', "<s>", "</s>"),
            Tokenizer::BytePairs(_) => (byte_symbols(), 'Ġ', "<|endoftext|>", "<|im_end|>"),
        };
        let specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
        assert!(size >= tokens.len() + specials.len(), "{size} tokens cannot hold every byte and the special ones");
        let mut merges = Vec::new();
        let spaced = WORDS.split(' ').map(|word| format!("{space}{word}"));
        for word in spaced.chain(WORDS.split(' ').map(String::from)) {
            for (at, last) in word.char_indices().skip(1) {
                let piece = format!("{}{last}", &word[..at]);
                if tokens.len() + specials.len() < size && tokens.iter().all(|(token, _)| *token != piece) {
                    merges.push(format!("{} {last}", &word[..at]));
                    tokens.push((piece, NORMAL));
                }
            }
        }
        tokens.extend(specials.map(|token| (token.into(), CONTROL)));
        tokens.extend((tokens.len()..size).map(|id| (format!("[PAD{id}]"), UNUSED)));
        let add_bos =
            matches!(tokenizer, Tokenizer::SentencePiece | Tokenizer::Characters | Tokenizer::BytePairs("llama-bpe"));
        Vocabulary { tokenizer, tokens, merges, bos, eos, add_bos }
    }

    pub fn id(&self, token: &str) -> usize {
        self.tokens.iter().position(|(other, _)| other == token).expect("a token of this vocabulary")
    }

    pub fn add_to(&self, gguf: &mut Gguf) {
        let mut set = |key: &str, value: Value| gguf.set(&format!("tokenizer.ggml.{key}"), value);
        match self.tokenizer {
            Tokenizer::SentencePiece => {
                set("model", "llama".into());
                set("pre", "default".into());
                set("scores", Value::array((0..self.tokens.len()).map(|id| -(id as f32))));
                set("unknown_token_id", self.id("<unk>").into());
                set("eot_token_id", self.id("<|im_end|>").into());
            }
            Tokenizer::Characters => {
                set("model", "gemma4".into());
                set("merges", Value::array(self.merges.iter().map(String::as_str)));
            }
            Tokenizer::BytePairs(pre) => {
                set("model", "gpt2".into());
                set("pre", pre.into());
                set("merges", Value::array(self.merges.iter().map(String::as_str)));
            }
        }
        set("tokens", Value::array(self.tokens.iter().map(|(token, _)| token.as_str())));
        set("token_type", Value::array(self.tokens.iter().map(|(_, kind)| Value::I32(*kind))));
        set("bos_token_id", self.id(self.bos).into());
        set("eos_token_id", self.id(self.eos).into());
        set("add_bos_token", self.add_bos.into());
        gguf.set("tokenizer.chat_template", CHAT_TEMPLATE);
    }
}

fn sentence_piece_base() -> Vec<(String, i32)> {
    let specials = [("<unk>".into(), UNKNOWN), ("<s>".into(), CONTROL), ("</s>".into(), CONTROL)];
    let bytes = (0..=u8::MAX).map(|byte| (format!("<0x{byte:02X}>"), BYTE));
    let letters = ('a'..='z').chain("▁.,".chars()).map(|letter| (letter.into(), NORMAL));
    specials.into_iter().chain(bytes).chain(letters).collect()
}

/// A visible character for each byte: its own in Latin-1, or else the next one from U+0100.
fn byte_symbols() -> Vec<(String, i32)> {
    let mut spare = '\u{100}'..;
    let symbol = |byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => spare.next().expect("an open range"),
    };
    (0..=u8::MAX).map(symbol).map(|symbol| (symbol.into(), NORMAL)).collect()
}
