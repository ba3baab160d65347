//! Renders a conversation with the model's own template, as `apply_chat_template` of transformers does.

mod conversation;
mod guard;
mod json;
mod order;
mod python;

use serde_json::{Map, Value};

pub use conversation::Conversation;
use order::Order;
pub use order::{Renderer, render_order};

use crate::{Error, Tokenizer, ToolSyntax};

/// A model's chat template, which is known to compile.
pub struct ChatTemplate {
    source: String,
    globals: Vec<(String, String)>,
    renderer: Renderer,
    tool_syntax: Option<ToolSyntax>,
}

impl ChatTemplate {
    /// For a template that is trusted, since it runs in this process.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, Error> {
        Self::with_renderer(tokenizer, render_order)
    }

    /// Fails if the tokenizer's vocabulary has no template, or one that does not compile. Only `renderer` compiles or
    /// runs it.
    pub fn with_renderer(tokenizer: &Tokenizer, renderer: Renderer) -> Result<Self, Error> {
        let source = tokenizer.chat_template.clone().filter(|source| !source.is_empty()).ok_or(Error::NoTemplate)?;
        let text = |id| String::from_utf8_lossy(tokenizer.piece(id)).into_owned();
        let globals = [("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos)];
        let globals = globals.into_iter().filter_map(|(name, id)| Some((name.into(), text(id?)))).collect();
        let template = Self { tool_syntax: ToolSyntax::of_template(&source), source, globals, renderer };
        template.run(None).map(|_| template)
    }

    /// How this template tells the model to call tools, if it is a way that [`crate::ToolCallParser`] reads.
    pub fn tool_syntax(&self) -> Option<ToolSyntax> {
        self.tool_syntax
    }

    /// The prompt as text. Use [`ChatTemplate::encode`] for ids: this text no longer shows who wrote what.
    pub fn render(&self, conversation: &Conversation) -> Result<String, Error> {
        self.run(Some(conversation.context(&self.source)))
    }

    /// The prompt as ids, with exactly one start token if the model wants one.
    ///
    /// Special-token text stays text in every message but the system's, the developer's and the assistant's.
    pub fn encode(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Vec<u32>, Error> {
        let mut context = conversation.context(&self.source);
        guard::mark(&mut context, &tokenizer.specials);
        let (text, literal) = guard::unmark(&self.run(Some(context))?);
        let mut ids = tokenizer.encode_bare(text.as_bytes(), &literal);
        if let Some(bos) = tokenizer.bos.filter(|_| tokenizer.add_bos) {
            let written = ids.iter().take_while(|&&id| id == bos).count();
            ids.splice(..written, [bos]);
        }
        Ok(ids)
    }

    fn run(&self, context: Option<Map<String, Value>>) -> Result<String, Error> {
        let order = Order { source: (&self.source).into(), globals: (&self.globals).into(), context };
        (self.renderer)(&serde_json::to_vec(&order).expect("an order is plain data")).map_err(Error::Template)
    }
}
