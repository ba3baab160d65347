//! Writes the grammar of the replies that meet some demands, in llguidance's variant of Lark.
//!
//! A grammar is over a reply's text, with its tags, so it allows just what the parsers will read as intended. The lexer
//! looks one byte ahead and never goes back. So no terminal but a run of white space starts with white space, unless it is
//! the only one that can come next.

mod calls;
mod rules;

use serde_json::Value;

use self::rules::{Rules, literal};
use crate::channels::{CHANNEL, CONSTRAIN, END, MESSAGE, NEXT};
use crate::{Dialect, Tokenizer};

/// What a reply must be, after its reasoning.
#[derive(Clone, Debug, Default)]
pub struct Demands {
    /// The JSON Schema of an answer. Without one, an answer is any text.
    pub format: Option<Value>,
    /// Those that may be called.
    pub tools: Vec<Tool>,
    pub calls: Calls,
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// Of its arguments, if they are held to one.
    pub schema: Option<Value>,
}

/// How many calls a reply has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Calls {
    #[default]
    Any,
    AtLeastOne,
    One,
}

impl Demands {
    /// Whether any reply will do.
    pub fn is_empty(&self) -> bool {
        self.format.is_none() && self.calls == Calls::Any && self.tools.iter().all(|tool| tool.schema.is_none())
    }

    /// For the reply to this prompt. The schemas are copied into it unchecked.
    pub fn grammar(&self, dialect: &Dialect, tokenizer: &Tokenizer, prompt: &[u32]) -> Result<String, String> {
        let (mut rules, is_opened) = (Rules::default(), !dialect.opening(tokenizer, prompt).is_empty());
        let start = if dialect.has_channels() {
            self.channels(&mut rules, is_opened)?
        } else {
            let (answer, tags) = (self.answer(&mut rules, dialect)?, dialect.reasoning);
            let reasoning = rules.text_through(tags.close);
            match dialect.may_reason(tokenizer, prompt) {
                _ if is_opened => format!("{reasoning} {answer}"),
                // Free text would take the tag for its own start, unless this ends first.
                true if self.allows_text() => {
                    format!("({} {reasoning})? {answer}", rules.lazy(&format!("/\\s*/ {}", literal(tags.open))))
                }
                true => format!("(WS? {} {reasoning})? {answer}", literal(tags.open)),
                false => answer,
            }
        };
        rules.finish(&start)
    }

    fn allows_text(&self) -> bool {
        self.format.is_none() && self.calls == Calls::Any
    }

    /// The format's JSON, if the reply may be that.
    fn json(&self, rules: &mut Rules) -> Option<String> {
        let format = self.format.as_ref().filter(|_| self.calls == Calls::Any)?;
        Some(format!("WS? {} WS?", rules.json(format, format)))
    }

    fn answer(&self, rules: &mut Rules, dialect: &Dialect) -> Result<String, String> {
        let calls = match dialect.calls.filter(|_| !self.tools.is_empty()) {
            Some(syntax) => Some(calls::calls(rules, syntax, dialect.names_first, self)?),
            None => self.allows_text().then(|| "ANY".into()),
        };
        let choices: Vec<_> = self.json(rules).into_iter().chain(calls).collect();
        Ok(rules.rule(&choices.join(" | ")))
    }

    fn channels(&self, rules: &mut Rules, is_opened: bool) -> Result<String, String> {
        let [channel, constrain, message] = [CHANNEL, CONSTRAIN, MESSAGE].map(literal);
        let kinds = if self.allows_text() { r#"("analysis" | "commentary")"# } else { r#""analysis""# };
        let earlier = [rules.terminal(&format!("{channel} {kinds} {message}")), rules.text_through(END), literal(NEXT)];
        let header_end = format!(r#"(" "? {constrain}? " "? "json")? {message}"#);
        let answer = if self.allows_text() { Some("ANY".into()) } else { self.json(rules) };
        let header = rules.terminal(&format!(r#"{channel} "final" {header_end}"#));
        let mut choices = Vec::from_iter(answer.as_ref().map(|answer| format!("{header} {answer}")));
        for tool in &self.tools {
            choices.push(calls::addressed(rules, tool, &header_end)?);
        }
        let reply = format!("({})* ({})", earlier.join(" "), choices.join(" | "));
        match answer {
            _ if is_opened => Ok(reply),
            // The prompt ends inside an answer.
            Some(answer) if self.allows_text() => Ok(answer),
            _ => Ok(format!("{} {reply}", literal(NEXT))),
        }
    }
}
