//! An input's first byte says what the rest is: a text for a fixed tokenizer, or a vocabulary followed by a text.
#![no_main]

#[path = "../../text/tests/common/mod.rs"]
mod common;

use std::sync::LazyLock;

use vttc_text::{ChatTemplate, Conversation, Tokenizer, Vocabulary};

const STORED: u8 = 8;
const HUGGING_FACE: u8 = 9;
/// Between a vocabulary and its text.
const SEPARATOR: u8 = 0;

/// One for each way of splitting, none of which adds a space.
static FAMILIES: LazyLock<Vec<Tokenizer>> = LazyLock::new(|| {
    let base = common::byte_level("");
    let byte_level = ["default", "gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "tekken"];
    let byte_level = byte_level.map(|pre| Vocabulary { pre: pre.into(), ..base.clone() });
    let pieces = Vocabulary { add_space_prefix: Some(false), ..common::sentence_piece() };
    byte_level.into_iter().chain([pieces]).map(|vocabulary| Tokenizer::new(vocabulary).unwrap()).collect()
});

const VOCABULARIES: [(u8, &str); 4] = [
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

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let texts = (0..STORED).cycle().zip(common::texts(64)).map(|(family, text)| [&[family], &text[..]].concat());
    texts.chain(VOCABULARIES.map(|(kind, json)| {
        assert!(read(kind, json.as_bytes()).is_some(), "{json}");
        [&[kind], json.as_bytes(), &[SEPARATOR], b"<s>ab  ab a!"].concat()
    }))
}

fn read(kind: u8, json: &[u8]) -> Option<Tokenizer> {
    let vocabulary = match kind {
        STORED => serde_json::from_slice(json).ok()?,
        _ => Vocabulary::from_hugging_face(str::from_utf8(json).ok()?, None, 16).ok()?,
    };
    Tokenizer::new(Vocabulary { chat_template: Some("<s>{{ messages[0].content }}".into()), ..vocabulary }).ok()
}

fn round_trip(tokenizer: &Tokenizer, text: &[u8]) {
    let decoded = tokenizer.decode(&tokenizer.encode_bare(text, &[]).unwrap(), true);
    // SentencePiece reads its own sign for a space as a space.
    if let Some(text) = str::from_utf8(text).ok().filter(|text| !text.contains('▁')) {
        assert_eq!(decoded, text);
    }
}

fn stays_in_its_vocabulary(tokenizer: &Tokenizer, text: &[u8]) {
    let message = serde_json::json!({"role": "user", "content": String::from_utf8_lossy(text)});
    let chat = ChatTemplate::new(tokenizer).unwrap().encode(tokenizer, &Conversation::new(vec![message]));
    for ids in [tokenizer.encode(text), chat].into_iter().flatten() {
        assert!(ids.iter().all(|&id| (id as usize) < tokenizer.len()));
        tokenizer.decode(&ids, false);
    }
}

libfuzzer_sys::fuzz_target!(init: vttc_fuzz::seed("tokenizer", seeds()), |input: &[u8]| {
    let Some((&kind, rest)) = input.split_first() else { return };
    if let Some(tokenizer) = FAMILIES.get(usize::from(kind)) {
        return round_trip(tokenizer, rest);
    }
    let (json, text) = rest.split_at(rest.iter().position(|&byte| byte == SEPARATOR).unwrap_or(rest.len()));
    if let Some(tokenizer) = read(kind, json) {
        stays_in_its_vocabulary(&tokenizer, text);
    }
});
