//! A `tokenizer.json` means what the `tokenizers` library takes it to mean.

use serde_json::{Value, json};
use vttc_text::{ChatTemplate, Conversation, Tokenizer, Vocabulary};

fn added(id: u32, content: &str, special: bool) -> Value {
    json!({
        "id": id, "content": content, "special": special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

/// Bytes 0x21 to 0x7E have their own values as ids.
fn byte_level() -> Value {
    let shifted = |byte: u8| (0..byte).filter(|earlier| !is_printable(*earlier)).count() as u32 + 256;
    let spelled = |byte: u8| if is_printable(byte) { char::from(byte) } else { char::from_u32(shifted(byte)).unwrap() };
    let tokens = (0..=255).map(|byte| spelled(byte).to_string()).chain(["Ġa", "11", "</s>", "<|"].map(String::from));
    let (start, text) = (json!({"SpecialToken": {"id": "<s>"}}), json!({"Sequence": {"id": "A"}}));
    json!({
        "added_tokens": [added(260, "<s>", true), added(261, "<|end|>", true), added(262, "<think>", false)],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Digits", "individual_digits": true},
            {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
        ]},
        "post_processor": {
            "type": "TemplateProcessing", "single": [start, text], "pair": [text, text],
            "special_tokens": {"<s>": {"ids": [260]}},
        },
        "model": {
            "type": "BPE",
            "vocab": tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect::<Value>(),
            "merges": ["Ġ a", "1 1", "< |"],
        },
    })
}

fn is_printable(byte: u8) -> bool {
    matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..)
}

fn with_byte_fallback(scheme: &str) -> Value {
    let tokens = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let tokens = tokens.chain(["▁", "a", "b", "▁a", "ab", "<", "s>", "<s>", "s", ">"].map(String::from));
    json!({
        "added_tokens": [added(263, "<s>", true)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false},
        "model": {
            "byte_fallback": true,
            "vocab": tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect::<Value>(),
            "merges": ["a b", "▁ a", "s >", "< s>"],
        },
    })
}

/// By way of the JSON that a plan keeps.
fn open(file: &Value, count: usize) -> Tokenizer {
    let config = json!({"chat_template": "<s>{{ messages[0].content }}<s>"}).to_string();
    let vocabulary = Vocabulary::from_hugging_face(&file.to_string(), Some(&config), count).unwrap();
    Tokenizer::new(serde_json::from_str(&serde_json::to_string(&vocabulary).unwrap()).unwrap()).unwrap()
}

fn ids(tokenizer: &Tokenizer, text: impl AsRef<[u8]>) -> Vec<u32> {
    tokenizer.encode_bare(text.as_ref(), &[]).unwrap()
}

fn chat(tokenizer: &Tokenizer, message: &str) -> Vec<u32> {
    let conversation = Conversation::new(vec![json!({"role": "user", "content": message})]);
    ChatTemplate::new(tokenizer).unwrap().encode(tokenizer, &conversation).unwrap()
}

#[test]
fn a_file_of_either_version_is_read_and_padded() {
    let config = json!({"eos_token": {"content": "<s>"}, "chat_template": [{"name": "default", "template": "T"}]});
    let old = byte_level().to_string();
    for file in [tokenizers::canonicalize_str(&old).unwrap(), old] {
        let vocabulary = Vocabulary::from_hugging_face(&file, Some(&config.to_string()), 264).unwrap();
        assert_eq!((vocabulary.eos, vocabulary.chat_template.as_deref()), (Some(260), Some("T")));
        assert_eq!(vocabulary.token_types[259..], [1, 3, 3, 4, 5]);
        let tokenizer = Tokenizer::new(vocabulary).unwrap();
        assert_eq!(tokenizer.encode(b"a a11<think>").unwrap(), [260, 97, 256, 49, 49, 262]);
        assert_eq!(tokenizer.decode(&[260, 97, 256, 0xC3, 0xA9, 262], false), "a aé<think>");
    }
}

#[test]
fn text_is_normalised_and_may_be_any_bytes() {
    let tokenizer = open(&byte_level(), 263);
    assert_eq!(ids(&tokenizer, "e\u{301}"), [0xC3, 0xA9]);
    assert_eq!(ids(&tokenizer, b"a\xFFb"), [97, 0xEF, 0xBF, 0xBD, 98]);
    let noncharacters = "\u{FDD1}\u{FDD1}\u{FDD2}\u{FDD2}";
    assert_eq!(tokenizer.decode(&ids(&tokenizer, noncharacters), true), noncharacters);
}

#[test]
fn each_scheme_of_metaspace_puts_its_own_spaces() {
    for (scheme, expected) in [("always", " a<s> ab é"), ("first", " a<s>ab é"), ("never", "a<s>ab é")] {
        let tokenizer = open(&with_byte_fallback(scheme), 266);
        assert_eq!(tokenizer.decode(&ids(&tokenizer, "a<s>ab é"), true), expected);
    }
    assert_eq!(ids(&open(&with_byte_fallback("first"), 266), "ab a!"), [256, 260, 259, 0x21]);
}

#[test]
fn added_tokens_keep_their_flags() {
    let with = |flag: &str| {
        let mut file = byte_level();
        file["added_tokens"][0][flag] = true.into();
        open(&file, 263)
    };
    assert_eq!(ids(&with("rstrip"), "?\n<s>\n?"), [63, 10, 260, 63]);
    assert_eq!(ids(&with("lstrip"), "?\n<s>\n?"), [63, 260, 10, 63]);
    assert_eq!(ids(&with("single_word"), "b<s>"), [98, 60, 115, 62]);
}

#[test]
fn an_ordinary_token_is_ordinary_whatever_it_spells() {
    let tokenizer = open(&byte_level(), 263);
    assert_eq!(ids(&tokenizer, "</s>"), [60, 47, 115, 62]);
    assert_eq!((tokenizer.end_tokens(), tokenizer.decode(&[258], false).as_str()), (&[261][..], "</s>"));
}

#[test]
fn an_added_token_that_the_model_has_no_row_for_is_text() {
    assert_eq!(ids(&open(&byte_level(), 262), "<think><s>"), [60, 116, 104, 105, 110, 107, 62, 260]);
}

#[test]
fn special_text_in_a_message_stays_text() {
    // It is merged as any other text, which here joins its first two characters.
    let mut file = byte_level();
    assert_eq!(chat(&open(&file, 263), "<|end|>"), [260, 259, 101, 110, 100, 124, 62, 260]);
    // A token that is looked for after normalising has to be cut.
    file["added_tokens"][1]["normalized"] = true.into();
    assert_eq!(chat(&open(&file, 263), "<|end|>"), [260, 60, 124, 101, 110, 100, 124, 62, 260]);
    // No merge makes the token, and no space comes in.
    assert_eq!(chat(&open(&with_byte_fallback("first"), 266), "a<s>"), [263, 257, 261, 262, 263]);
}

#[test]
fn an_unsupported_file_is_refused_by_name() {
    for (pointer, value, reason) in [
        ("/model", json!({"type": "Unigram"}), "a `ByteLevel` pre-tokenizer needs a BPE model, found Unigram"),
        ("/model/vocab/a", json!(4_000_000_000u32), "\"a\" has no id below the model's vocab_size of 264"),
        ("/model/merges/0", json!("no such"), "`no`"),
        ("/pre_tokenizer", json!({"type": "Whitespace"}), "neither byte-level nor has byte fallback"),
        ("/post_processor/special_tokens/<s>/ids", json!([260, 261]), "more than one token before the text"),
        ("/post_processor/special_tokens/<s>/ids", json!([264]), "its start token is 264"),
        ("/model", json!(3), "tokenizer.json: `model` must be a JSON object"),
    ] {
        let mut file = byte_level();
        *file.pointer_mut(pointer).unwrap() = value;
        let message = Vocabulary::from_hugging_face(&file.to_string(), None, 264).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
}

/// As the frontend stored a checkpoint's vocabulary in plans of format 1.
#[test]
fn a_vocabulary_without_the_file_tokenizes_as_it_always_did() {
    let stored = r#"{"model": "llama", "pre": "", "tokens": ["<unk>", "<s>", "</s>", "▁", "a", "▁a"], "merges": [],
        "token_types": [3, 3, 1, 1, 1, 1], "scores": [], "end_of_turn": [], "add_eos": true, "add_space_prefix": true}"#;
    let tokenizer = Tokenizer::new(serde_json::from_str(stored).unwrap()).unwrap();
    assert_eq!(tokenizer.encode(b"a</s>a").unwrap(), [1, 5, 2, 5, 2]);
}
