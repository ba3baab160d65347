//! A job's tokens to text and tool calls.

use std::collections::VecDeque;

use serde_json::Value;
use vttc_runtime::{Finish, Token};
use vttc_text::{
    ChannelParser, Decoder, Demands, Dialect, ReasoningSplitter, ReplyPart, StopFilter, Tokenizer, ToolCallParser,
};

use crate::Update;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// An end token or a stop string.
    Stop,
    ToolCalls,
    MaxTokens,
    ContextFull,
    Cancelled,
    GrammarFailed,
}

/// What one token adds to a reply.
#[derive(Default)]
pub struct Piece {
    /// The first token of a prompt that is scored, which comes before `token` and has no logprob.
    pub unscored: Option<u32>,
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
    /// Of a prompt that is scored: its first token until that is sent, and the offsets of those that have yet to come.
    unscored: Option<u32>,
    given: VecDeque<usize>,
    /// Whether nothing but that prompt is wanted.
    is_mute: bool,
    decoder: Decoder,
    stops: StopFilter,
    dialect: Dialect,
    /// In place of the next two.
    channels: Option<ChannelParser>,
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
            unscored: None,
            given: VecDeque::new(),
            is_mute: false,
            decoder: Decoder::new(true),
            stops: StopFilter::new(stops),
            dialect: Dialect::default(),
            channels: None,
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

    /// For a chat: reads the reply in this dialect, and starts it with what its prompt has begun, such as `<think>`.
    pub fn after(self, dialect: Dialect, tokenizer: &Tokenizer, prompt: &[u32]) -> Reply {
        let channels = dialect.has_channels().then(ChannelParser::default);
        Reply { dialect, channels, tags: dialect.tags(false), ..self }.starting_with(dialect.opening(tokenizer, prompt))
    }

    /// Stop strings do not apply to this text.
    pub fn starting_with(self, opening: String) -> Reply {
        Reply { opening, ..self }
    }

    /// For a job that is given all but the first of these tokens, whose text the reply [starts with](Reply::starting_with).
    pub fn scoring(self, tokenizer: &Tokenizer, prompt: &[u32]) -> Reply {
        let (mut rest, mut characters) = (self.opening.as_bytes(), 0);
        let offset = |&id: &u32| {
            // The text lacks a start token, and the space that some tokenizers put first.
            let forms = [Some(tokenizer.piece(id)), tokenizer.piece(id).strip_prefix(b" ")];
            let own = forms.into_iter().flatten().find(|form| rest.starts_with(form)).unwrap_or_default();
            rest = &rest[own.len()..];
            let before = characters;
            characters += own.iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
            before
        };
        let mut given: VecDeque<_> = prompt.iter().map(offset).collect();
        given.pop_front();
        Reply { unscored: prompt.first().copied(), given, characters: self.opening.chars().count(), ..self }
    }

    /// Drops what the model adds. A job must ask for a token, even if only its prompt is wanted.
    pub fn muted(self) -> Reply {
        Reply { is_mute: true, ..self }
    }

    /// Whether the next token is the model's own.
    pub fn is_generating(&self) -> bool {
        self.given.is_empty() && !self.is_mute
    }

    /// Gives the reasoning as [`ReplyPart::Reasoning`], without its tags.
    pub fn separate_reasoning(&mut self) {
        match &mut self.channels {
            Some(channels) => channels.separate_reasoning(),
            None => self.reasoning = Some(ReasoningSplitter::new(self.dialect.reasoning)),
        }
    }

    /// Finds calls of these tools, in the dialect's syntax. Unless `parallel`, the first call ends the reply.
    pub fn find_calls(&mut self, tools: &[Value], parallel: bool) {
        let parser = |syntax| ToolCallParser::new(syntax, tools).reasoning_between(self.dialect.reasoning);
        match &mut self.channels {
            Some(channels) => channels.find_calls(),
            None => self.calls = self.dialect.calls.map(parser),
        }
        (self.tags, self.max_calls) = (self.dialect.tags(true), if parallel { usize::MAX } else { 1 });
    }

    /// For a job whose grammar was compiled from these demands. It comes after [`Reply::find_calls`].
    pub fn hold(&mut self, demands: &Demands) {
        self.tags = self.dialect.grammar_tags(!demands.tools.is_empty());
        self.calls = self.calls.take().map(|parser| parser.holding(&demands.tools));
        self.channels.iter_mut().for_each(ChannelParser::hold);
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
    pub fn push(&mut self, tokenizer: &Tokenizer, mut update: Update) -> Option<Piece> {
        if self.ending.is_some() {
            return None;
        }
        let given = self.given.pop_front().map(|offset| (update.token.take(), offset));
        update.token.take_if(|_| self.is_mute);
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
        let parts = self.split(passed, last || stopped, token.is_some());
        let parts = self.take_reasoning_out(parts, last || stopped, token.is_some());
        self.ending = match update.finish {
            _ if self.call_count == self.max_calls || (stopped && self.call_count > 0) => Some(Ending::ToolCalls),
            _ if stopped => Some(Ending::Stop),
            Some(Finish::GrammarFailed) => Some(Ending::GrammarFailed),
            None => None,
            Some(Finish::Cancelled) => Some(Ending::Cancelled),
            Some(Finish::ContextFull) => Some(Ending::ContextFull),
            Some(_) => Some(Ending::MaxTokens),
        };
        let (token, offset) = given.unwrap_or((token, offset));
        Some(Piece { unscored: self.unscored.take(), token, offset, parts })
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

    fn split(&mut self, text: String, last: bool, has_token: bool) -> Vec<ReplyPart> {
        let mut parts = match (&mut self.channels, &mut self.calls) {
            (Some(channels), _) => {
                let was_reasoning = channels.is_reasoning();
                let parts = channels.push(&text, last);
                self.reasoning_tokens += usize::from(has_token && (was_reasoning || channels.is_reasoning()));
                parts
            }
            (_, Some(parser)) => [parser.push(&text), if last { parser.finish() } else { Vec::new() }].concat(),
            _ => Vec::from_iter((!text.is_empty()).then_some(ReplyPart::Text(text))),
        };
        parts.retain(|part| {
            let wanted = self.call_count < self.max_calls;
            self.call_count += usize::from(wanted && matches!(part, ReplyPart::Call(_)));
            wanted
        });
        parts
    }
}
