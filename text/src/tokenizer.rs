//! Text to ids, and ids to bytes.

use std::ops::Range;

use crate::byte_level::{self, ByteLevel};
use crate::characters::Characters;
use crate::merge::Merger;
use crate::pipeline::Pipeline;
use crate::sentence_piece::{self, SentencePiece};
use crate::special::{self, Fragment, Names, Specials};
use crate::symbols::{Strings, Symbols};
use crate::vocabulary::{CHARACTERS, kind};
use crate::{Decoder, Error, SuggestedSampling, Vocabulary};

enum Model {
    ByteLevel(Box<ByteLevel>),
    SentencePiece(Box<SentencePiece>),
    Characters(Box<Characters>),
    Checkpoint(Pipeline),
}

/// A byte-level BPE or SentencePiece tokenizer. For a GGUF file's, its time is linear in the input, whatever that is.
pub struct Tokenizer {
    model: Model,
    pub(crate) specials: Specials,
    pieces: Strings,
    is_control: Vec<bool>,
    end_tokens: Vec<u32>,
    pub(crate) bos: Option<u32>,
    pub(crate) eos: Option<u32>,
    pub(crate) add_bos: bool,
    add_eos: bool,
    strips_after_specials: bool,
    pub(crate) chat_template: Option<String>,
    pub(crate) tool_template: Option<String>,
    sampling: SuggestedSampling,
}

impl Tokenizer {
    /// Fails if [`Vocabulary::check`] does, or the vocabulary has a `tokenizer.json` that cannot be loaded.
    pub fn new(vocabulary: Vocabulary) -> Result<Self, Error> {
        vocabulary.check()?;
        let (pre, add_bos) = (vocabulary.pre_tokenizer(), vocabulary.adds_bos());
        let (bos, eos, unknown) = (vocabulary.bos_id(), vocabulary.eos_id(), vocabulary.unknown_id());
        let count = vocabulary.tokens.len();
        let (mut ids, mut specials) = (Symbols::with_capacity(count), Specials::default());
        let (mut pieces, mut is_control) = (Strings::new(), Vec::with_capacity(count));
        let mut end_tokens = vocabulary.end_of_turn;
        end_tokens.extend(eos);
        let names = Names::new(&vocabulary.tokens);
        for (token, id) in vocabulary.tokens.iter().zip(0u32..) {
            let stated = vocabulary.token_types.get(id as usize).copied().unwrap_or(kind::NORMAL);
            // llama.cpp goes by a token's name. In a `tokenizer.json`, an ordinary token is ordinary whatever it spells.
            let goes_by_name = vocabulary.tokenizer_json.is_none() || stated != kind::NORMAL;
            let kind = names.kind(token).filter(|_| goes_by_name).unwrap_or(stated);
            let is_special = matches!(kind, kind::UNKNOWN | kind::CONTROL | kind::USER_DEFINED);
            pieces.push_with(|bytes| match kind {
                _ if is_special => bytes.extend_from_slice(token.as_bytes()),
                kind::NORMAL if pre.is_some() => byte_level::unspell(token, bytes),
                kind::NORMAL => bytes.extend_from_slice(token.replace(sentence_piece::SPACE, " ").as_bytes()),
                kind::BYTE => bytes.extend(sentence_piece::byte_of(token)),
                _ => {}
            });
            is_control.push(matches!(kind, kind::UNKNOWN | kind::CONTROL));
            end_tokens.extend((goes_by_name && names.ends_generation(token)).then_some(id));
            if is_special {
                specials.insert(token.as_bytes(), id);
            }
            // Merges must not rebuild a special token from literal text. Tokens that are not ASCII stay reachable,
            // because other text maps to them: two spaces must still give a user-defined `▁▁`.
            if is_special && token.is_ascii() && token.len() > 1 {
                ids.skip();
            } else {
                ids.push(token.as_bytes());
            }
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let model = match (&vocabulary.tokenizer_json, pre) {
            (Some(json), _) => Model::Checkpoint(Pipeline::new(json, count)?),
            (None, Some(pre)) => Model::ByteLevel(Box::new(ByteLevel::new(pre, ids, count as u32, &vocabulary.merges))),
            (None, None) if vocabulary.model == CHARACTERS => {
                Model::Characters(Box::new(Characters::new(ids, &vocabulary.merges)))
            }
            (None, None) => {
                let space_prefix = vocabulary.add_space_prefix.unwrap_or(true);
                Model::SentencePiece(Box::new(SentencePiece::new(ids, vocabulary.scores, unknown, space_prefix)))
            }
        };
        let (add_eos, chat_template) = (vocabulary.add_eos.unwrap_or(false), vocabulary.chat_template);
        let (tool_template, sampling) = (vocabulary.tool_template, vocabulary.sampling);
        Ok(Self {
            model,
            specials,
            pieces,
            is_control,
            end_tokens,
            bos,
            eos,
            add_bos,
            add_eos,
            strips_after_specials: vocabulary.strips_after_specials,
            chat_template,
            tool_template,
            sampling,
        })
    }

    /// The ids of a prompt: the start and end tokens that the model asks for are added, and the text of a special
    /// token becomes that token. Any bytes will do. It fails only if a pattern of a `tokenizer.json` gives up on them.
    pub fn encode(&self, text: &[u8]) -> Result<Vec<u32>, Error> {
        Ok(self.enclose(self.encode_bare(text, &[])?))
    }

    /// Like [`Tokenizer::encode`], but adds no token, and special-token text that touches one of the `literal` byte
    /// ranges stays text. The ranges have no other effect: words merge across their edges.
    pub fn encode_bare(&self, text: &[u8], literal: &[Range<usize>]) -> Result<Vec<u32>, Error> {
        let mut merger = Merger::default();
        Ok(match &self.model {
            Model::ByteLevel(model) => {
                self.around_specials(text, literal, |text, ids| model.encode(text, &mut merger, ids))
            }
            Model::SentencePiece(model) => {
                self.around_specials(text, literal, |text, ids| model.encode(text, &mut merger, ids))
            }
            Model::Characters(model) => {
                self.around_specials(text, literal, |text, ids| model.encode(text, &mut merger, ids))
            }
            Model::Checkpoint(pipeline) => pipeline.encode(text, &self.specials.breaks(text, literal))?,
        })
    }

    /// The ids of the special tokens, and between them those that `encode` adds for the rest of the text.
    fn around_specials(
        &self,
        text: &[u8],
        literal: &[Range<usize>],
        mut encode: impl FnMut(&[u8], &mut Vec<u32>),
    ) -> Vec<u32> {
        let (mut ids, mut strips) = (Vec::new(), false);
        for fragment in self.specials.partition(text, literal) {
            match fragment {
                Fragment::Token(id) => {
                    ids.push(id);
                    let keeps = |name: &&str| name.as_bytes() == self.piece(id);
                    strips = self.strips_after_specials && !special::NEVER_STRIP.iter().any(keeps);
                }
                Fragment::Text(span) => {
                    let is_dropped = |byte: &u8| strips && matches!(byte, b'\t'..=b'\r' | b' ');
                    if let Some(start) = span.clone().find(|&at| !is_dropped(&text[at])) {
                        encode(&text[start..span.end], &mut ids);
                    }
                }
            }
        }
        ids
    }

    /// Adds the start and end tokens that the model asks for.
    pub fn enclose(&self, ids: Vec<u32>) -> Vec<u32> {
        self.bos.filter(|_| self.add_bos).into_iter().chain(ids).chain(self.eos.filter(|_| self.add_eos)).collect()
    }

    /// The token that the model wants at the start of a prompt, if any.
    pub fn start_token(&self) -> Option<u32> {
        self.bos.filter(|_| self.add_bos)
    }

    /// The bytes of a token, which need not be whole characters. Unused tokens and unknown ids have none.
    pub fn piece(&self, id: u32) -> &[u8] {
        self.pieces.get(id)
    }

    /// The text of some ids: what a [`Decoder`] streams for them.
    pub fn decode(&self, ids: &[u32], show_control: bool) -> String {
        let mut decoder = Decoder::new(show_control);
        let text: String = ids.iter().map(|&id| decoder.push(self, id)).collect();
        text + &decoder.finish()
    }

    /// The tokens that end generation, in ascending order.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The number of tokens.
    #[expect(clippy::len_without_is_empty, reason = "an empty vocabulary is refused")]
    pub fn len(&self) -> usize {
        self.is_control.len()
    }

    pub fn suggested_sampling(&self) -> SuggestedSampling {
        self.sampling
    }

    /// Whether a token is left out of text unless it is asked for.
    pub fn is_control(&self, id: u32) -> bool {
        self.is_control.get(id as usize) == Some(&true)
    }
}
