//! Renders a conversation with the model's own template, as `apply_chat_template` of transformers does.

mod conversation;
mod fit;
mod guard;
mod json;
mod order;
mod python;
mod system;

use serde_json::{Map, Value};

pub use conversation::Conversation;
use order::Order;
pub use order::{Renderer, render_order};

use crate::special::Specials;
use crate::{Dialect, Error, Tokenizer};

/// Put after a message that is to be continued, to find where the template has written its end.
const END_MARK: &str = "VTTC-CONTINUES-HERE";

/// A model's chat template, which is known to compile.
pub struct ChatTemplate {
    source: String,
    /// Some models have a second template, for conversations with tools.
    tool_source: Option<String>,
    globals: Vec<(String, String)>,
    renderer: Renderer,
}

impl ChatTemplate {
    /// For a template that is trusted, since it runs in this process.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, Error> {
        Self::with_renderer(tokenizer, |order| render_order(order).map_err(Error::Template))
    }

    /// Fails if the tokenizer's vocabulary has no template, or one that does not compile. Only `renderer` compiles or
    /// runs it.
    pub fn with_renderer(tokenizer: &Tokenizer, renderer: Renderer) -> Result<Self, Error> {
        let given = |source: &Option<String>| source.clone().filter(|source| !source.is_empty());
        let (source, tool_source) = (given(&tokenizer.chat_template), given(&tokenizer.tool_template));
        let text = |id| String::from_utf8_lossy(tokenizer.piece(id)).into_owned();
        let globals = [("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos)];
        let globals = globals.into_iter().filter_map(|(name, id)| Some((name.into(), text(id?)))).collect();
        let template = Self { source: source.ok_or(Error::NoTemplate)?, tool_source, globals, renderer };
        template.run(&template.source, None).map(|_| template)
    }

    /// Whether a template compiles, which needs no tokenizer.
    pub fn check(source: &str, renderer: Renderer) -> Result<(), Error> {
        Self { source: source.into(), tool_source: None, globals: Vec::new(), renderer }.run(source, None).map(drop)
    }

    pub fn dialect(&self, tokenizer: &Tokenizer) -> Dialect {
        Dialect::new(self.source(true), tokenizer)
    }

    fn source(&self, with_tools: bool) -> &str {
        self.tool_source.as_ref().filter(|_| with_tools).unwrap_or(&self.source)
    }

    /// The prompt as text. Use [`ChatTemplate::encode`] for ids: this text no longer shows who wrote what.
    pub fn render(&self, conversation: &Conversation) -> Result<String, Error> {
        Ok(self.prompt(conversation, &Specials::default())?.text)
    }

    /// The prompt as ids, with exactly one start token if the model wants one.
    ///
    /// Special-token text stays text in every message but the system's, the developer's and the assistant's.
    pub fn encode(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Vec<u32>, Error> {
        let Prompt { text, literal } = self.prompt(conversation, &tokenizer.specials)?;
        let mut ids = tokenizer.encode_bare(text.as_bytes(), &literal)?;
        if let Some(bos) = tokenizer.bos.filter(|_| tokenizer.add_bos) {
            let written = ids.iter().take_while(|&&id| id == bos).count();
            ids.splice(..written, [bos]);
        }
        Ok(ids)
    }

    /// Moves the system messages only if the template refuses or drops them where they are.
    fn prompt(&self, conversation: &Conversation, specials: &Specials) -> Result<Prompt, Error> {
        let messages = &conversation.messages;
        let rearranged = |messages| self.prompt_as_is(&Conversation { messages, ..conversation.clone() }, specials);
        let is_whole = |prompt: &Prompt| system::all_reach(messages, &prompt.text);
        let irregular = system::is_irregular(messages);
        match self.prompt_as_is(conversation, specials) {
            Ok(prompt) if irregular && !is_whole(&prompt) => {
                Ok(rearranged(system::only_first(messages)).ok().filter(is_whole).unwrap_or(prompt))
            }
            Err(error @ Error::Template(_)) if messages.iter().any(system::is_system) => irregular
                .then(|| rearranged(system::only_first(messages)).ok())
                .flatten()
                .or_else(|| rearranged(system::none(messages)).ok())
                .ok_or(error),
            result => result,
        }
    }

    fn prompt_as_is(&self, conversation: &Conversation, specials: &Specials) -> Result<Prompt, Error> {
        let source = self.source(!conversation.tools.is_empty());
        let mut context = conversation.context(source);
        let last = context["messages"].as_array_mut().and_then(|messages| messages.last_mut()?.get_mut("content"));
        if let Some(Value::String(content)) = last.filter(|_| conversation.continue_final_message) {
            *content += END_MARK;
        }
        guard::mark(&mut context, specials);
        let mut marked = self.run(source, Some(context))?;
        if conversation.continue_final_message {
            let why = || Error::Template("it leaves the last message out, so that cannot be continued".into());
            marked.truncate(marked.rfind(END_MARK).ok_or_else(why)?);
        }
        let (text, literal) = guard::unmark(&marked);
        Ok(Prompt { text, literal })
    }

    fn run(&self, source: &str, context: Option<Map<String, Value>>) -> Result<String, Error> {
        let order = Order { source: source.into(), globals: (&self.globals).into(), context };
        (self.renderer)(&serde_json::to_vec(&order).expect("an order is plain data"))
    }
}

struct Prompt {
    text: String,
    /// Where special-token text is to stay text.
    literal: Vec<std::ops::Range<usize>>,
}
