//! One rendering as plain data, so that another process can do it.

use std::borrow::Cow;

use minijinja::value::Serde;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::python;
use crate::Error;

const NAME: &str = "chat template";
/// A prompt may have this many bytes, and this many more for each byte of its order. Tokenizing takes memory too.
const PROMPT_BYTES: (usize, usize) = (1 << 20, 4);
const MAX_MESSAGE_CHARACTERS: usize = 1000;

#[derive(Serialize, Deserialize)]
pub(super) struct Order<'a> {
    pub source: Cow<'a, str>,
    pub globals: Cow<'a, [(String, String)]>,
    /// Without one, the template is only compiled.
    pub context: Option<Map<String, Value>>,
}

/// Gives what [`render_order`] gives for these bytes, in whatever process it likes. A refusal of that function's is an
/// [`Error::Template`], and the renderer's own failure an [`Error::Renderer`].
pub type Renderer = fn(&[u8]) -> Result<String, Error>;

/// Runs a template in this process. That bounds its instructions and the size of its result, but not its memory or stack.
pub fn render_order(order: &[u8]) -> Result<String, String> {
    let most = PROMPT_BYTES.0 + PROMPT_BYTES.1 * order.len();
    let order = serde_json::from_slice(order).map_err(|error| format!("its input cannot be read: {error}"))?;
    match render(order) {
        Ok(prompt) if prompt.len() <= most => Ok(prompt),
        Ok(prompt) => Err(format!("it wrote {} bytes, and the limit for this conversation is {most}", prompt.len())),
        Err(error) => Err(error.to_string().chars().take(MAX_MESSAGE_CHARACTERS).collect()),
    }
}

fn render(order: Order) -> Result<String, minijinja::Error> {
    let mut environment = python::environment()?;
    for (name, value) in order.globals.into_owned() {
        environment.add_global(name, value);
    }
    environment.add_template_owned(NAME, python::prepare(&order.source))?;
    order.context.map_or(Ok(String::new()), |context| environment.get_template(NAME)?.render(Serde(context)))
}
