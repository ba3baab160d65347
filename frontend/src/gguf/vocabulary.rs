//! The `tokenizer.*` keys.

use vttc_text::Vocabulary;

use crate::limits;
use crate::metadata::Value;
use crate::settings::Settings;

/// llama.cpp also stops at the padding and the separators of fill-in-the-middle prompts.
const END_KEYS: [&str; 5] = [
    "ggml.eot_token_id",
    "ggml.eom_token_id",
    "ggml.fim_pad_token_id",
    "ggml.fim_rep_token_id",
    "ggml.fim_sep_token_id",
];

/// Reads the keys under `tokenizer.`, which is the prefix of `keys`.
pub fn read(keys: &Settings) -> Vocabulary {
    keys.require("ggml.model");
    keys.require("ggml.tokens");
    let tokens = keys.list("ggml.tokens", "strings", 1..=limits::TOKENS, |token| token.text()).unwrap_or_default();
    let each_token = tokens.len()..=tokens.len();
    let token_types = keys.list("ggml.token_type", "token types", each_token.clone(), |kind| kind.integer());
    let scores = keys.list("ggml.scores", "numbers", each_token, |score| score.number());
    let id = |key| {
        let token = |value: &Value| match value.integer::<i64>()? {
            // Some converters write -1 for "none", with either signedness.
            -1 | 0xffff_ffff => Some(None),
            id => u32::try_from(id).ok().filter(|id| tokens.is_empty() || (*id as usize) < tokens.len()).map(Some),
        };
        keys.read(key, format_args!("one of the {} tokens", tokens.len()), token).flatten()
    };
    // llama.cpp reads this key for byte-level BPE alone.
    const SCHEME: &str = "ggml.metaspace.prepend_scheme";
    let model = keys.text("ggml.model").unwrap_or_default();
    if model == "gpt2" && keys.text(SCHEME).is_some_and(|scheme| scheme != "never") {
        keys.refuse(SCHEME, "a space before the text is not supported with byte-level BPE");
    }
    Vocabulary {
        model,
        pre: keys.text("ggml.pre").unwrap_or_default(),
        token_types: token_types.unwrap_or_default(),
        scores: scores.unwrap_or_default(),
        merges: keys.list("ggml.merges", "strings", 0..=limits::TOKENS, |merge| merge.text()).unwrap_or_default(),
        bos: id("ggml.bos_token_id"),
        eos: id("ggml.eos_token_id"),
        unknown: id("ggml.unknown_token_id"),
        end_of_turn: END_KEYS.into_iter().filter_map(id).collect(),
        add_bos: keys.flag("ggml.add_bos_token"),
        // `add_eos_token` is a setting of training: a prompt that is closed with the end token cannot be continued.
        add_eos: None,
        add_space_prefix: keys.flag("ggml.add_space_prefix"),
        chat_template: keys.text("chat_template"),
        tool_template: keys.get("chat_template.tool_use").and_then(Value::text),
        sampling: Default::default(),
        tokenizer_json: None,
        strips_after_specials: false,
        tokens,
    }
}

pub fn doubt(vocabulary: &Vocabulary) -> Option<String> {
    let warning = "the file names no pre-tokenizer (`tokenizer.ggml.pre`), so text is split as `default`, which may give \
                   worse answers; use a newer conversion of the model";
    (vocabulary.model == "gpt2" && vocabulary.pre.is_empty()).then(|| warning.into())
}
