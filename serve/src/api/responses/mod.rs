//! OpenAI's `/v1/responses`, without its stored state.

mod read;
mod write;

use std::collections::HashMap;

pub use read::read;
use serde_json::Value;
pub use write::Answer;

pub struct Form {
    /// The request's settings, which the answer repeats.
    settings: Value,
    /// For each tool in a namespace, by the name that the model knows it by: the namespace, and its name there.
    namespaced: HashMap<String, (String, String)>,
}
