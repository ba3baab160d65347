//! Finds tool calls in a streamed reply. What looks like a call but is none stays text.

pub(crate) mod gemma;
pub(crate) mod schema;
pub(crate) mod syntax;

use std::sync::Arc;

use serde_json::Value;

pub use self::syntax::ToolSyntax;
use self::syntax::{HELD, Miss, expect, function, json_call};
use crate::ReasoningTags;
use crate::stop::possible_start;

pub(crate) const PYTHON_TAG: &str = "<|python_tag|>";

/// A model's request to run a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

/// A stretch of a reply. Text is never empty, and a call comes whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyPart {
    Text(String),
    /// Only from a [`crate::ReasoningSplitter`].
    Reasoning(String),
    Call(ToolCall),
}

/// What the unread text starts with.
enum Next {
    /// This many bytes of text.
    Text(usize),
    /// Calls that take this many bytes.
    Calls(Vec<ToolCall>, usize),
    /// Only more text can tell.
    Undecided,
}

/// Where a reply is with its reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reasoning {
    MayStart,
    Open,
    Over,
}

/// Splits a reply into text and calls. White space before a call, and after the last, is dropped.
#[derive(Clone, Debug)]
pub struct ToolCallParser {
    syntax: ToolSyntax,
    tags: ReasoningTags,
    /// The `function` object of each tool on offer.
    functions: Arc<[Value]>,
    unread: String,
    /// White space that is text unless a call follows.
    space: String,
    reasoning: Reasoning,
    seen_text: bool,
    after_call: bool,
}

impl ToolCallParser {
    /// `tools` are the request's definitions. They give the types of arguments that are not JSON, and tell a Llama 3 call from
    /// an answer that happens to be JSON.
    pub fn new(syntax: ToolSyntax, tools: &[Value]) -> Self {
        let functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool).clone()).collect();
        Self {
            syntax,
            tags: ReasoningTags::default(),
            functions,
            unread: String::new(),
            space: String::new(),
            reasoning: Reasoning::MayStart,
            seen_text: false,
            after_call: false,
        }
    }

    /// For a model whose reasoning does not stand between `<think>` tags.
    pub fn reasoning_between(self, tags: ReasoningTags) -> Self {
        Self { tags, ..self }
    }

    /// Says which functions' arguments a grammar holds to their schemas, and so how those are written.
    pub fn holding(self, tools: &[crate::Tool]) -> Self {
        let held = tools.iter().filter_map(|tool| Some((&tool.name, tool.schema.as_ref()?)));
        let held = held.map(|(name, schema)| serde_json::json!({"name": name, "parameters": schema, HELD: true}));
        Self { functions: held.chain(self.functions.iter().cloned()).collect(), ..self }
    }

    /// The parts that this text decides.
    pub fn push(&mut self, text: &str) -> Vec<ReplyPart> {
        self.unread += text;
        self.read(false)
    }

    /// Ends the reply. A call that was cut short comes out as text.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        let mut parts = self.read(true);
        let space = std::mem::take(&mut self.space);
        parts.extend((!self.after_call && !space.is_empty()).then_some(ReplyPart::Text(space)));
        parts
    }

    fn read(&mut self, ended: bool) -> Vec<ReplyPart> {
        let (mut parts, mut at, unread) = (Vec::new(), 0, std::mem::take(&mut self.unread));
        while at < unread.len() {
            let rest = &unread[at..];
            let next = match self.syntax.open() {
                Some(open) => self.think(rest, open, ended).unwrap_or_else(|| self.tagged(rest, open, ended)),
                None => self.llama3(rest),
            };
            let text = match next {
                Next::Calls(calls, length) => {
                    parts.extend(calls.into_iter().map(ReplyPart::Call));
                    self.space.clear();
                    self.after_call = true;
                    at += length;
                    continue;
                }
                Next::Text(length) => &rest[..length],
                Next::Undecided if ended => rest,
                Next::Undecided => break,
            };
            let (visible, space) = text.split_at(text.trim_end().len());
            if !visible.is_empty() {
                parts.push(ReplyPart::Text(std::mem::take(&mut self.space) + visible));
                (self.seen_text, self.after_call) = (true, false);
            }
            self.space += space;
            at += text.len();
        }
        self.unread = unread[at..].into();
        parts
    }

    /// Passes the reasoning on as text, with any call that the model only considers. `None` once it is over.
    fn think(&mut self, text: &str, open: &str, ended: bool) -> Option<Next> {
        if self.reasoning == Reasoning::MayStart {
            self.reasoning = match expect(text.trim_start(), self.tags.open) {
                Ok(_) => Reasoning::Open,
                Err(Miss::NoCall) => Reasoning::Over,
                Err(Miss::CutShort) => return Some(Next::Undecided),
            };
        }
        if self.reasoning == Reasoning::Over {
            return None;
        }
        match before(text, open).min(before(text, self.tags.close)) {
            0 if text.starts_with(self.tags.close) => {}
            // A model that ends its turn with calls means them, even if it forgot to close the block.
            0 if text.starts_with(open) => match self.only_calls(text, open, ended) {
                Ok(()) => {}
                Err(Miss::NoCall) => return Some(Next::Text(open.len())),
                Err(Miss::CutShort) => return Some(Next::Undecided),
            },
            0 => return Some(Next::Undecided),
            length => return Some(Next::Text(length)),
        }
        self.reasoning = Reasoning::Over;
        None
    }

    /// Whether the reply has nothing but calls from here to its end.
    fn only_calls(&self, mut text: &str, open: &str, ended: bool) -> Result<(), Miss> {
        while !text.is_empty() {
            match self.tagged(text, open, ended) {
                Next::Calls(_, length) => text = text[length..].trim_start(),
                Next::Text(_) => return Err(Miss::NoCall),
                Next::Undecided => return Err(Miss::CutShort),
            }
        }
        if ended { Ok(()) } else { Err(Miss::CutShort) }
    }

    /// For the syntaxes whose calls start with a tag.
    fn tagged(&self, text: &str, open: &str, ended: bool) -> Next {
        let Some(body) = text.strip_prefix(open).map(str::trim_start) else {
            let length = before(text, open);
            return if length == 0 { Next::Undecided } else { Next::Text(length) };
        };
        let close = |after| self.syntax.close().map_or(Ok(after), |tag| expect(str::trim_start(after), tag));
        match self.syntax.body(body, &self.functions).map(|(calls, after)| (calls, close(after))) {
            Ok((calls, Ok(after))) => Next::Calls(calls, text.len() - after.len()),
            // Models sometimes end their turn without the closing tag.
            Ok((calls, Err(Miss::CutShort))) if ended => Next::Calls(calls, text.len()),
            Ok((_, Err(Miss::CutShort))) | Err(Miss::CutShort) if !ended => Next::Undecided,
            _ => Next::Text(open.len()),
        }
    }

    fn llama3(&self, text: &str) -> Next {
        if self.seen_text {
            return Next::Text(text.len());
        }
        let body = text.trim_start_matches(|next: char| next.is_whitespace() || (self.after_call && next == ';'));
        let parsed = match expect(body, PYTHON_TAG) {
            Ok(after) => json_call(after.trim_start()),
            Err(Miss::NoCall) => json_call(body),
            Err(miss) => Err(miss),
        };
        match parsed {
            Ok((call, after)) if function(&self.functions, &call.name).is_some() => {
                Next::Calls(vec![call], text.len() - after.len())
            }
            Err(Miss::CutShort) => Next::Undecided,
            _ => Next::Text(text.len()),
        }
    }
}

/// The length of the text before a tag, or before what may become one.
fn before(text: &str, tag: &str) -> usize {
    text.find(tag).unwrap_or_else(|| possible_start(text, tag))
}
