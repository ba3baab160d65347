//! gpt-oss's replies, in the format that OpenAI calls Harmony: messages that each go to a channel or to a function.
//!
//! A message is `<|start|>assistant HEADER <|message|> BODY <|end|>`. The header has `<|channel|>NAME`, and for a call
//! `to=functions.NAME` before or after that. An end token takes the place of the last `<|end|>`.

use serde_json::{Map, Value};

use crate::stop::possible_start;
use crate::{ReasoningTags, ReplyPart, ToolCall};

const START: &str = "<|start|>";
pub const NEXT: &str = "<|start|>assistant";
pub const CHANNEL: &str = "<|channel|>";
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
pub const END: &str = "<|end|>";
pub const TAGS: [&str; 5] = [START, CHANNEL, CONSTRAIN, MESSAGE, END];
pub const TO_FUNCTION: &str = "to=functions.";
/// A header that is longer than this is text: the model is not using the format.
const LONGEST_HEADER: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Place {
    /// Where a header may start.
    Between,
    Header,
    Reasoning,
    /// Text for the user. After the `final` channel's, nothing else comes.
    Text {
        is_final: bool,
    },
    Call(String),
}

/// Splits a streamed reply into reasoning, text and calls. What looks like a call but is none becomes text.
#[derive(Clone, Debug)]
pub struct ChannelParser {
    place: Place,
    unread: String,
    /// Whether reasoning becomes text between `<think>` tags, and whether such a tag is open.
    is_inline: bool,
    is_open: bool,
    finds_calls: bool,
    is_held: bool,
}

impl Default for ChannelParser {
    /// It keeps the reasoning in the text, and finds no calls.
    fn default() -> Self {
        let unread = String::new();
        Self { place: Place::Between, unread, is_inline: true, is_open: false, finds_calls: false, is_held: false }
    }
}

impl ChannelParser {
    pub fn separate_reasoning(&mut self) {
        self.is_inline = false;
    }

    pub fn find_calls(&mut self) {
        self.finds_calls = true;
    }

    /// Under a grammar only an end token ends an answer or a call, so a tag in one of their strings is text.
    pub fn hold(&mut self) {
        self.is_held = true;
    }

    pub fn is_reasoning(&self) -> bool {
        !self.is_inline && self.place == Place::Reasoning
    }

    /// The parts that this text decides. With `last`, the reply ends.
    pub fn push(&mut self, text: &str, last: bool) -> Vec<ReplyPart> {
        self.unread += text;
        let mut parts = Vec::new();
        while let Some(next) = self.read(last, &mut parts) {
            self.place = next;
        }
        parts
    }

    /// Takes what belongs to this place, and returns the next one if it has been reached.
    fn read(&mut self, last: bool, parts: &mut Vec<ReplyPart>) -> Option<Place> {
        match self.place.clone() {
            Place::Between => {
                let (text, starts) = (self.unread.trim_start(), [START, CHANNEL, TO_FUNCTION]);
                if starts.iter().any(|start| text.starts_with(start)) {
                    return Some(Place::Header);
                }
                let may_start = starts.iter().any(|start| start.starts_with(text));
                (!may_start || (last && !text.is_empty())).then_some(Place::Text { is_final: false })
            }
            Place::Header => self.header(last),
            Place::Call(name) => {
                let end = self.unread.find(END).filter(|_| !self.is_held);
                let body = self.take(end.or(last.then_some(self.unread.len()))?, end.map_or(0, |_| END.len()));
                match serde_json::from_str::<Map<_, _>>(if body.trim().is_empty() && end.is_some() {
                    "{}"
                } else {
                    &body
                }) {
                    Ok(arguments) => {
                        self.say(String::new(), parts);
                        parts.push(ReplyPart::Call(ToolCall { name, arguments: Value::from(arguments).to_string() }));
                    }
                    Err(_) => self.say(body, parts),
                }
                Some(Place::Between)
            }
            place => {
                let runs_on = self.is_held && place == Place::Text { is_final: true };
                let end = self.unread.find(END).filter(|_| !runs_on);
                let sure = if last || runs_on { self.unread.len() } else { possible_start(&self.unread, END) };
                let text = self.take(end.unwrap_or(sure), end.map_or(0, |_| END.len()));
                match place {
                    _ if text.is_empty() => {}
                    Place::Reasoning => self.reason(text, parts),
                    _ => self.say(text, parts),
                }
                end.map(|_| Place::Between)
            }
        }
    }

    fn header(&mut self, last: bool) -> Option<Place> {
        let Some(end) = self.unread.find(MESSAGE).filter(|&end| end <= LONGEST_HEADER) else {
            // A header that was cut short says nothing, and the prompt's part of it is not the model's.
            let is_text =
                self.unread.len() > LONGEST_HEADER + MESSAGE.len() || (last && !self.unread.contains(CHANNEL));
            let own = self.unread.trim_start().strip_prefix(NEXT).unwrap_or(&self.unread);
            self.unread = if is_text { own.into() } else { return None };
            return Some(Place::Text { is_final: false });
        };
        let header = self.take(end, MESSAGE.len());
        let after = |tag| header.split_once(tag)?.1.split(|next: char| next == '<' || next.is_whitespace()).next();
        Some(match (after(TO_FUNCTION).filter(|_| self.finds_calls), after(CHANNEL)) {
            (Some(name), _) => Place::Call(name.into()),
            (_, Some("analysis")) => Place::Reasoning,
            (_, channel) => Place::Text { is_final: channel == Some("final") },
        })
    }

    /// Removes so many bytes, and then a tag of this length.
    fn take(&mut self, length: usize, tag: usize) -> String {
        let text = self.unread[..length].to_owned();
        self.unread.drain(..length + tag);
        text
    }

    fn reason(&mut self, text: String, parts: &mut Vec<ReplyPart>) {
        if !self.is_inline {
            return parts.push(ReplyPart::Reasoning(text));
        }
        let tag = if std::mem::replace(&mut self.is_open, true) { "" } else { ReasoningTags::default().open };
        parts.push(ReplyPart::Text(tag.to_owned() + &text));
    }

    fn say(&mut self, text: String, parts: &mut Vec<ReplyPart>) {
        let tag = if std::mem::take(&mut self.is_open) { ReasoningTags::default().close } else { "" };
        let text = tag.to_owned() + &text;
        parts.extend((!text.is_empty()).then_some(ReplyPart::Text(text)));
    }
}
