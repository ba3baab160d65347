//! A text for a fixed tokenizer, or a vocabulary with a text.

#[path = "../../../text/tests/common/mod.rs"]
mod common;

use std::sync::LazyLock;

use serde_json::{Value, json};
use vttc_text::{ChatTemplate, Conversation, Tokenizer, Vocabulary};

pub const TEXT: u8 = 0;
pub const VOCABULARY: u8 = 1;
const STORED: u8 = 0;
const HUGGING_FACE: u8 = 1;

/// One for each way of splitting, none of which adds a space.
static FAMILIES: LazyLock<Vec<Tokenizer>> = LazyLock::new(|| {
    let base = common::byte_level("");
    let byte_level = [
        "default",
        "gpt-2",
        "smollm",
        "llama-bpe",
        "qwen2",
        "qwen35",
        "tekken",
        "glm4",
        "gpt-4o",
        "deepseek-llm",
        "deepseek-coder",
        "deepseek-v3",
    ];
    let byte_level = byte_level.map(|pre| Vocabulary { pre: pre.into(), ..base.clone() });
    let pieces = [common::sentence_piece(), common::characters()];
    let pieces = pieces.map(|vocabulary| Vocabulary { add_space_prefix: Some(false), ..vocabulary });
    byte_level.into_iter().chain(pieces).map(|vocabulary| Tokenizer::new(vocabulary).unwrap()).collect()
});

const VOCABULARIES: [(u8, &str); 5] = [
    (
        STORED,
        r#"{"model":"gemma4","pre":"","tokens":["<unk>","<s>","<0x61>","▁","b","▁b","\n"],"merges":["▁ b"],
        "token_types":[2,3,6,1,1,1,1],"scores":[],"end_of_turn":[],"bos":1,"strips_after_specials":true}"#,
    ),
    (
        STORED,
        r#"{"model":"gpt2","pre":"llama3","tokens":["<s>","a","b","Ġ","ab","Ġab"],"token_types":[3,1,1,1,1,1],
        "scores":[],"merges":["a b","Ġ ab"],"bos":0,"eos":0,"end_of_turn":[1],"add_eos":true}"#,
    ),
    (
        STORED,
        r#"{"model":"llama","pre":"","tokens":["<unk>","<s>","</s>","<0x61>","▁","b","▁b","▁▁"],"merges":[],
        "token_types":[2,3,3,6,1,1,1,4],"scores":[0,0,0,0,-1,-2,-3,1],"end_of_turn":[],"add_space_prefix":true}"#,
    ),
    (
        HUGGING_FACE,
        r#"{"added_tokens":[{"id":4,"content":"<s>","special":true,"single_word":false,"lstrip":false,"rstrip":true,
        "normalized":false}],"normalizer":{"type":"NFC"},"pre_tokenizer":{"type":"Sequence","pretokenizers":[
        {"type":"Digits","individual_digits":true},{"type":"ByteLevel","add_prefix_space":false,"use_regex":true}]},
        "model":{"type":"BPE","vocab":{"a":0,"b":1,"Ġ":2,"Ġa":3},"merges":[["Ġ","a"]]}}"#,
    ),
    (
        HUGGING_FACE,
        r#"{"pre_tokenizer":{"type":"Metaspace","replacement":"▁","prepend_scheme":"first"},"model":{"byte_fallback":true,
        "unk_token":"<unk>","vocab":{"<unk>":0,"!":1,"▁":2,"a":3,"b":4,"▁a":5,"ab":6},"merges":["a b","▁ a"]}}"#,
    ),
];

pub fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let families = (0..FAMILIES.len() as u8).cycle();
    let texts = families.zip(common::texts(64)).map(|(family, text)| [&[TEXT, family], &text[..]].concat());
    texts.chain(VOCABULARIES.map(|(form, json)| {
        let (file, config) = (json.parse::<Value>().unwrap(), json!({"bos_token": "<s>", "add_bos_token": true}));
        let input = json!({"file": file, "config": config, "text": "<s>ab  ab a!"});
        assert!(read(form, &input).is_some(), "{json}");
        [&[VOCABULARY, form], input.to_string().as_bytes()].concat()
    }))
}

fn read(form: u8, input: &Value) -> Option<Tokenizer> {
    let [file, config] = ["file", "config"].map(|key| input[key].to_string());
    let vocabulary = match form {
        STORED => serde_json::from_str(&file).ok()?,
        _ => Vocabulary::from_hugging_face(&file, Some(&config), 16).ok()?,
    };
    Tokenizer::new(Vocabulary { chat_template: Some("<s>{{ messages[0].content }}".into()), ..vocabulary }).ok()
}

pub fn round_trip(family: u8, text: &[u8]) {
    let tokenizer = &FAMILIES[usize::from(family) % FAMILIES.len()];
    let decoded = tokenizer.decode(&tokenizer.encode_bare(text, &[]).unwrap(), true);
    // SentencePiece reads its own sign for a space as a space.
    if let Some(text) = str::from_utf8(text).ok().filter(|text| !text.contains('▁')) {
        assert_eq!(decoded, text);
    }
}

pub fn stays_in_its_vocabulary(form: u8, input: &Value) {
    let (Some(tokenizer), Some(text)) = (&read(form, input), input["text"].as_str()) else { return };
    let message = json!({"role": "user", "content": text});
    let chat = ChatTemplate::new(tokenizer).unwrap().encode(tokenizer, &Conversation::new(vec![message]));
    for ids in [tokenizer.encode(text.as_bytes()), chat].into_iter().flatten() {
        assert!(ids.iter().all(|&id| (id as usize) < tokenizer.len()));
        tokenizer.decode(&ids, false);
    }
}
