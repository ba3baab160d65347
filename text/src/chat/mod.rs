//! Renders a conversation with the model's own template, as `apply_chat_template` of transformers does.

mod conversation;
mod guard;
mod json;
mod python;

use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Map, Value};

pub use conversation::Conversation;

use crate::{Error, Tokenizer, ToolSyntax};

const NAME: &str = "chat template";

/// A model's chat template, compiled.
pub struct ChatTemplate {
    environment: Environment<'static>,
    tool_syntax: Option<ToolSyntax>,
}

impl ChatTemplate {
    /// Fails if the tokenizer's vocabulary has no template, or one that does not compile.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, Error> {
        let source = tokenizer.chat_template.as_deref().filter(|source| !source.is_empty()).ok_or(Error::NoTemplate)?;
        let mut environment = python::environment().map_err(failed)?;
        for (name, id) in [("bos_token", tokenizer.bos), ("eos_token", tokenizer.eos)] {
            if let Some(id) = id {
                environment.add_global(name, String::from_utf8_lossy(tokenizer.piece(id)).into_owned());
            }
        }
        environment.add_template_owned(NAME, python::prepare(source)).map_err(failed)?;
        Ok(Self { environment, tool_syntax: ToolSyntax::of_template(source) })
    }

    /// How this template tells the model to call tools, if it is a way that [`crate::ToolCallParser`] reads.
    pub fn tool_syntax(&self) -> Option<ToolSyntax> {
        self.tool_syntax
    }

    /// The prompt as text. Use [`ChatTemplate::encode`] for ids: this text no longer shows who wrote what.
    pub fn render(&self, conversation: &Conversation) -> Result<String, Error> {
        self.render_context(conversation.context())
    }

    /// The prompt as ids, with exactly one start token if the model wants one.
    ///
    /// Special-token text stays text in every message but the system's, the developer's and the assistant's.
    pub fn encode(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Vec<u32>, Error> {
        let mut context = conversation.context();
        guard::mark(&mut context, &tokenizer.specials);
        let (text, literal) = guard::unmark(&self.render_context(context)?);
        let mut ids = tokenizer.encode_bare(text.as_bytes(), &literal);
        if let Some(bos) = tokenizer.bos.filter(|_| tokenizer.add_bos) {
            let written = ids.iter().take_while(|&&id| id == bos).count();
            ids.splice(..written, [bos]);
        }
        Ok(ids)
    }

    fn render_context(&self, context: Map<String, Value>) -> Result<String, Error> {
        self.environment.get_template(NAME).and_then(|template| template.render(Serde(context))).map_err(failed)
    }
}

fn failed(error: minijinja::Error) -> Error {
    Error::Template(error.to_string())
}
