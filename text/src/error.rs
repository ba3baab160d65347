//! What can go wrong with a vocabulary or a chat template.

/// A refused vocabulary, tokenizer file or conversation.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Every fault found in a vocabulary.
    #[error("the tokenizer cannot be used: {}", .0.join("; "))]
    Vocabulary(Vec<String>),
    /// A Hugging Face tokenizer file that is malformed or of an unsupported kind.
    #[error("{file}: {}", printable_lines(reason))]
    HuggingFace { file: &'static str, reason: String },
    /// The model carries no chat template.
    #[error("the model has no chat template; use an instruction-tuned model, or give it a plain prompt")]
    NoTemplate,
    /// The template does not compile, or fails on this conversation.
    #[error("the model's chat template failed: {}", printable_lines(.0))]
    Template(String),
    /// The template could not be run at all, through no fault of its own or of the conversation.
    #[error("the chat template cannot be run: {0}")]
    Renderer(String),
    /// Every fault found in a request's messages.
    #[error("{}", .0.join("; "))]
    Messages(Vec<String>),
}

/// Text from a model's files, with the characters that would steer a terminal escaped.
pub fn printable(text: &str) -> String {
    text.chars().map(|it| if it.is_control() { it.escape_default().to_string() } else { it.into() }).collect()
}

/// The same for a message whose lines stay lines.
pub fn printable_lines(message: &str) -> String {
    message.split('\n').map(printable).collect::<Vec<_>>().join("\n")
}
