//! How a model marks its reasoning and its calls, as its chat template shows.

use crate::tool_calls::PYTHON_TAG;
use crate::{ReasoningTags, Tokenizer, ToolSyntax, channels};

/// Room for a tag and some white space, even at a token for each byte.
const TAIL_TOKENS: usize = 24;

/// The default is plain text, with neither.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialect {
    pub calls: Option<ToolSyntax>,
    pub reasoning: ReasoningTags,
    /// Whether the template or the vocabulary knows those tags.
    pub(crate) reasons: bool,
    /// Where a syntax has two forms: whether the template shows the one that puts a call's name outside any JSON.
    pub(crate) names_first: bool,
}

impl Dialect {
    pub(crate) fn new(template: &str, tokenizer: &Tokenizer) -> Dialect {
        let (calls, reasoning) = (ToolSyntax::of_template(template), ReasoningTags::of_template(template));
        let is_token = |tag: &str| tokenizer.encode_bare(tag.as_bytes(), &[]).is_ok_and(|ids| ids.len() == 1);
        let reasons = [reasoning.open, reasoning.close].into_iter().any(|tag| template.contains(tag) || is_token(tag));
        let names_first = calls.is_some_and(|syntax| syntax.names_first(template));
        Dialect { calls, reasoning, reasons, names_first }
    }

    /// Whether replies need a [`crate::ChannelParser`], in place of the other two.
    pub fn has_channels(&self) -> bool {
        self.calls == Some(ToolSyntax::Harmony)
    }

    /// The tags that a reply's parsers must be shown, even where they are control tokens.
    pub fn tags(&self, with_tools: bool) -> Vec<&'static str> {
        if self.has_channels() {
            return channels::TAGS.into();
        }
        let calls = self.calls.filter(|_| with_tools).into_iter().flat_map(ToolSyntax::tags);
        self.reasoning.tokens().into_iter().chain(calls).collect()
    }

    /// Those, and the ones that only a grammar needs: without it they are dropped wherever they come.
    pub fn grammar_tags(&self, with_tools: bool) -> Vec<&'static str> {
        let python = (with_tools && self.calls == Some(ToolSyntax::Llama3)).then_some(PYTHON_TAG);
        self.tags(with_tools).into_iter().chain(python).collect()
    }

    /// The end of a prompt, if the template has begun something there for the model: its reasoning, or the header of a
    /// channel. A reply needs this in front of it to be whole.
    pub fn opening(&self, tokenizer: &Tokenizer, prompt: &[u32]) -> String {
        let (tail, tag) =
            (tail(tokenizer, prompt), if self.has_channels() { channels::NEXT } else { self.reasoning.open });
        tail.trim_end().strip_suffix(tag).map_or("", |before| &tail[before.len()..]).to_owned()
    }

    /// Whether the reply may begin with the tag that opens reasoning.
    pub(crate) fn may_reason(&self, tokenizer: &Tokenizer, prompt: &[u32]) -> bool {
        // Llama 3's calls must be the first thing in a reply.
        let is_over = tail(tokenizer, prompt).trim_end().ends_with(self.reasoning.close);
        self.reasons && !is_over && self.calls != Some(ToolSyntax::Llama3)
    }
}

fn tail(tokenizer: &Tokenizer, prompt: &[u32]) -> String {
    tokenizer.decode(&prompt[prompt.len().saturating_sub(TAIL_TOKENS)..], true)
}
