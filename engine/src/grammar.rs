//! Compiles demands on a reply to the masks of a model's tokens, with llguidance.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;
use vttc_runtime::{Grammar, Masker};
use vttc_text::{Demands, Dialect, Tokenizer};

/// What to tell a user of [`vttc_runtime::Finish::GrammarFailed`].
pub const GRAMMAR_FAILED: &str =
    "the answer could not be held to its schema any further; simplify the schema's patterns, limits or choices";
/// llguidance's trie may not hold a longer token.
const LONGEST_TOKEN: usize = 1000;
/// llguidance recurses along references and properties, so a schema's size must be bounded, and the stack sized by it.
const MAX_PARTS: usize = 10_000;
const STACK_BYTES: usize = 8 << 20;
const STACK_BYTES_PER_PART: usize = 64 << 10;
/// Of the reason for a refusal, which may quote a schema.
const SHOWN_CHARACTERS: usize = 300;

/// What all grammars for one model share. It takes a moment to build.
pub struct Grammars {
    factory: ParserFactory,
    /// The control tokens that are some dialect's tags, and so count as their text.
    tags: Vec<u32>,
    end_tokens: Vec<u32>,
}

impl Grammars {
    /// The model's head has `size` tokens, which may be more or fewer than its tokenizer's.
    pub fn new(tokenizer: &Tokenizer, size: u32, dialect: &Dialect) -> Result<Grammars, String> {
        let end_tokens: Vec<_> = tokenizer.end_tokens().iter().copied().filter(|&id| id < size).collect();
        let first_end = *end_tokens.first().ok_or("the model has no end token, so it could never finish an answer")?;
        let names = dialect.grammar_tags(true);
        let is_tag = |id: &u32| names.iter().any(|tag| tag.as_bytes() == tokenizer.piece(*id));
        let tags: Vec<_> = (0..size).filter(|&id| tokenizer.is_control(id)).filter(is_tag).collect();
        // A token without bytes is in no mask. No text has the byte that marks llguidance's special tokens.
        let bytes = |id: u32| match tokenizer.piece(id) {
            piece if end_tokens.contains(&id) => [&[TokTrie::SPECIAL_TOKEN_MARKER], piece].concat(),
            piece if piece.len() > LONGEST_TOKEN || piece.contains(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
            _ if tokenizer.is_control(id) && !tags.contains(&id) => Vec::new(),
            piece => piece.to_vec(),
        };
        let trie = || TokTrie::from(&TokRxInfo::new(size, first_end), &Vec::from_iter((0..size).map(bytes)));
        let trie = catch_unwind(AssertUnwindSafe(trie)).map_err(|_| "the model's tokens do not fit in a trie")?;
        // With a tokenizer that is only approximate, llguidance forces no tokens.
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&end_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        // Its default limits bound the work of compiling, and that of each mask.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Grammars { factory, tags, end_tokens })
    }

    /// For the reply to this prompt. The error says what cannot be enforced.
    pub fn compile(
        &self,
        demands: &Demands,
        dialect: &Dialect,
        tokenizer: &Tokenizer,
        prompt: &[u32],
    ) -> Result<Arc<dyn Grammar>, String> {
        let schemas = demands.format.iter().chain(demands.tools.iter().filter_map(|tool| tool.schema.as_ref()));
        let parts = schemas.map(parts).max().unwrap_or(0);
        if parts > MAX_PARTS {
            return Err(format!("it has {parts} keywords, properties and items, and the limit is {MAX_PARTS}"));
        }
        let lark = TopLevelGrammar::from_lark(demands.grammar(dialect, tokenizer, prompt)?);
        let start = || {
            let mut matcher = Matcher::new(Ok(self.factory.create_parser(lark)?));
            matcher.compute_mask_or_eos().map(|_| matcher)
        };
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES + parts * STACK_BYTES_PER_PART);
        let started = std::thread::scope(|scope| thread.spawn_scoped(scope, start).expect("a thread can start").join());
        let matcher = started.map_err(|_| "it is malformed")?.map_err(|error| reason(&error.to_string()))?;
        let shown = dialect.grammar_tags(!demands.tools.is_empty());
        let is_shown = |id: u32| shown.iter().any(|tag| tag.as_bytes() == tokenizer.piece(id));
        let hidden = self.tags.iter().copied().filter(|&id| !is_shown(id)).collect();
        let start = Answer { matcher, hidden, end_tokens: self.end_tokens.clone(), has_ended: false };
        Ok(Arc::new(Compiled(Mutex::new(start))))
    }

    /// Says why JSON cannot be held to a schema.
    pub fn check(&self, schema: &Value, tokenizer: &Tokenizer) -> Result<(), String> {
        let demands = Demands { format: Some(schema.clone()), ..Demands::default() };
        self.compile(&demands, &Dialect::default(), tokenizer, &[]).map(drop)
    }
}

/// The entries of a schema's objects and lists, but for the plain values of an `enum`.
fn parts(schema: &Value) -> usize {
    match schema {
        Value::Array(items) => items.iter().map(|item| 1 + parts(item)).sum(),
        Value::Object(entries) => {
            let plain = schema["enum"].as_array().map_or(0, Vec::len);
            entries.values().map(|value| 1 + parts(value)).sum::<usize>() - plain
        }
        _ => 0,
    }
}

/// llguidance's message, without its place in our own grammar and its advice about options that a user cannot set.
fn reason(message: &str) -> String {
    let line = message.lines().next().unwrap_or_default();
    let line = line.split_once("JSON schema: ").map_or(line, |(_, rest)| rest);
    let line = line.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(line, |(_, rest)| rest);
    let plain = [
        ("coerce_one_of", "`oneOf` is supported only where its choices plainly exclude each other; use `anyOf`"),
        ("'referencing' feature", "`$ref` is supported only as a path within the schema, such as #/$defs/Name"),
    ];
    match plain.into_iter().find(|(sign, _)| line.contains(sign)) {
        Some((_, words)) => words.into(),
        None if line.starts_with("Reference segment") => format!("a `$ref` leads nowhere: {line}"),
        None if line.contains("regex") => format!(
            "a `pattern` or a limit on length is not supported: {}",
            message.lines().find(|line| line.starts_with("error: ")).unwrap_or(line)
        ),
        None => line.into(),
    }
    .chars()
    .take(SHOWN_CHARACTERS)
    .collect()
}

struct Compiled(Mutex<Answer>);

impl std::fmt::Debug for Compiled {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Compiled").finish_non_exhaustive()
    }
}

impl Grammar for Compiled {
    /// Each has caches of its own, so that no answer waits for another, and the limits hit each alike.
    fn masker(&self) -> Box<dyn Masker> {
        let Answer { matcher, hidden, end_tokens, .. } = &*self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (hidden, end_tokens) = (hidden.clone(), end_tokens.clone());
        Box::new(Answer { matcher: matcher.deep_clone(), hidden, end_tokens, has_ended: false })
    }
}

/// Where one answer is in its grammar.
struct Answer {
    matcher: Matcher,
    /// Tags that this reply would drop from its text.
    hidden: Vec<u32>,
    end_tokens: Vec<u32>,
    /// A job that ignores end tokens goes on past one, and gets only more of them.
    has_ended: bool,
}

impl Masker for Answer {
    fn mask(&mut self, last: Option<u32>) -> Option<Vec<u32>> {
        self.has_ended |= last.is_some_and(|token| self.end_tokens.contains(&token));
        if self.has_ended {
            return Some(self.matcher.tok_env().ok()?.tok_trie().eos_token_set().as_slice().to_vec());
        }
        last.map_or(Ok(()), |token| self.matcher.consume_token(token)).ok()?;
        let mut mask = self.matcher.compute_mask_or_eos().ok()?;
        self.hidden.iter().for_each(|&token| mask.disallow_token(token));
        Some(mask.as_slice().to_vec())
    }
}
