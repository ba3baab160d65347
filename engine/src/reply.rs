//! A job's tokens to text and tool calls.

use vttc_runtime::{Finish, Token};
use vttc_text::{Decoder, ReasoningSplitter, ReplyPart, StopFilter, Tokenizer, ToolCallParser, opened_reasoning};

use crate::Update;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// An end token or a stop string.
    Stop,
    ToolCalls,
    MaxTokens,
    ContextFull,
    Cancelled,
}

/// What one token adds to a reply.
#[derive(Default)]
pub struct Piece {
    /// Absent for an end token.
    pub token: Option<Token>,
    /// How many characters the tokens before it had completed.
    pub offset: usize,
    pub parts: Vec<ReplyPart>,
}

#[derive(Clone)]
pub struct Reply {
    /// Text that the reply starts with though the model did not write it, until it is sent.
    opening: String,
    decoder: Decoder,
    stops: StopFilter,
    calls: Option<ToolCallParser>,
    reasoning: Option<ReasoningSplitter>,
    /// Control tokens that stay in the text, since they give it its structure.
    tags: Vec<&'static str>,
    ignore_eos: bool,
    max_calls: usize,
    call_count: usize,
    characters: usize,
    tokens: usize,
    reasoning_tokens: usize,
    ending: Option<Ending>,
}

impl Reply {
    pub fn new(stops: Vec<String>, ignore_eos: bool) -> Reply {
        Reply {
            opening: String::new(),
            decoder: Decoder::new(true),
            stops: StopFilter::new(stops),
            calls: None,
            reasoning: None,
            tags: Vec::new(),
            ignore_eos,
            max_calls: usize::MAX,
            call_count: 0,
            characters: 0,
            tokens: 0,
            reasoning_tokens: 0,
            ending: None,
        }
    }

    /// For a chat: starts the reply with `<think>` if its prompt ends so.
    pub fn after(self, tokenizer: &Tokenizer, prompt: &[u32]) -> Reply {
        Reply { tags: ReasoningSplitter::TAGS.into(), ..self }.starting_with(opened_reasoning(tokenizer, prompt))
    }

    /// Stop strings do not apply to this text.
    pub fn starting_with(self, opening: String) -> Reply {
        Reply { opening, ..self }
    }

    /// Gives the reasoning as [`ReplyPart::Reasoning`], without its tags.
    pub fn separate_reasoning(&mut self) {
        self.reasoning = Some(ReasoningSplitter::default());
    }

    /// Unless `parallel`, the first call ends the reply.
    pub fn find_calls(&mut self, parser: ToolCallParser, parallel: bool) {
        self.tags.extend(parser.syntax().tags());
        (self.calls, self.max_calls) = (Some(parser), if parallel { usize::MAX } else { 1 });
    }

    /// Set by the job's last update at the latest. If it is set earlier, the job should be cancelled.
    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    /// The tokens up to the ending. How far the device ran on past it does not show.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Those of them that were separated as reasoning.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    /// The one that the reply has met, if any.
    pub fn stop_string(&self) -> Option<&str> {
        self.stops.met()
    }

    /// `None` once the reply has ended.
    pub fn push(&mut self, tokenizer: &Tokenizer, update: Update) -> Option<Piece> {
        if self.ending.is_some() {
            return None;
        }
        self.tokens += usize::from(update.token.is_some());
        let is_end = |token: &Token| !self.ignore_eos && tokenizer.end_tokens().contains(&token.id);
        let at_end_token = update.token.as_ref().is_some_and(is_end);
        let token = update.token.filter(|_| !at_end_token);
        let last = at_end_token || update.finish.is_some();

        let is_hidden =
            |id: u32| tokenizer.is_control(id) && !self.tags.iter().any(|tag| tag.as_bytes() == tokenizer.piece(id));
        let (mut text, mut passed) = (String::new(), std::mem::take(&mut self.opening));
        match &token {
            Some(token) if is_hidden(token.id) => {
                passed += &self.stops.push_control(&tokenizer.decode(&[token.id], true))
            }
            Some(token) => text = self.decoder.push(tokenizer, token.id),
            None => {}
        }
        if last {
            text += &self.decoder.finish();
        }
        let offset = self.characters;
        self.characters += text.chars().count();
        passed += &self.stops.push(&text);
        if last {
            passed += &self.stops.finish();
        }
        let stopped = at_end_token || self.stops.stopped();
        let parts = self.split(passed, last || stopped);
        let parts = self.take_reasoning_out(parts, last || stopped, token.is_some());
        self.ending = match update.finish {
            _ if self.call_count == self.max_calls || (stopped && self.call_count > 0) => Some(Ending::ToolCalls),
            _ if stopped => Some(Ending::Stop),
            None => None,
            Some(Finish::Cancelled) => Some(Ending::Cancelled),
            Some(Finish::ContextFull) => Some(Ending::ContextFull),
            Some(_) => Some(Ending::MaxTokens),
        };
        Some(Piece { token, offset, parts })
    }

    fn take_reasoning_out(&mut self, parts: Vec<ReplyPart>, last: bool, has_token: bool) -> Vec<ReplyPart> {
        let Some(splitter) = &mut self.reasoning else { return parts };
        let was_reasoning = splitter.is_reasoning();
        let mut parts: Vec<_> = parts.into_iter().flat_map(|part| splitter.push(part)).collect();
        self.reasoning_tokens += usize::from(has_token && (was_reasoning || splitter.is_reasoning()));
        if last {
            parts.extend(splitter.finish());
        }
        parts
    }

    fn split(&mut self, text: String, last: bool) -> Vec<ReplyPart> {
        let Some(parser) = &mut self.calls else {
            return Vec::from_iter((!text.is_empty()).then_some(ReplyPart::Text(text)));
        };
        let mut parts = parser.push(&text);
        if last {
            parts.extend(parser.finish());
        }
        parts.retain(|part| {
            let wanted = self.call_count < self.max_calls;
            self.call_count += usize::from(wanted && matches!(part, ReplyPart::Call(_)));
            wanted
        });
        parts
    }
}
