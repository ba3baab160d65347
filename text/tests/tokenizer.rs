//! Round trips, streaming and refusals.

mod common;

use common::Random;
use vttc_text::{Decoder, Tokenizer, Vocabulary};

fn id(vocabulary: &Vocabulary, token: &str) -> u32 {
    vocabulary.tokens.iter().position(|it| it == token).unwrap() as u32
}

fn bytes(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<u8> {
    ids.iter().flat_map(|&id| tokenizer.piece(id)).copied().collect()
}

/// One tokenizer for each way of splitting, none of which adds a space.
fn families() -> impl Iterator<Item = Tokenizer> {
    let base = common::byte_level("");
    ["default", "gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "tekken"]
        .map(|pre| Vocabulary { pre: pre.into(), ..base.clone() })
        .into_iter()
        .chain([Vocabulary { add_space_prefix: Some(false), ..common::sentence_piece() }])
        .map(|vocabulary| Tokenizer::new(vocabulary).unwrap())
}

#[test]
fn text_survives_a_round_trip() {
    let texts = common::texts(400);
    for tokenizer in families() {
        // SentencePiece reads its own sign for a space as a space.
        for text in texts.iter().map(|text| String::from_utf8_lossy(text).replace('▁', "_")) {
            assert_eq!(tokenizer.decode(&tokenizer.encode_bare(text.as_bytes(), &[]).unwrap(), true), text);
        }
    }
}

/// A quadratic pass would take minutes here.
#[test]
fn long_runs_survive_a_round_trip() {
    for tokenizer in families() {
        for unit in [" ", "a", "A", "7", " \n", "<", "<s>", "é"] {
            let text = unit.repeat(100_000).into_bytes();
            assert!(bytes(&tokenizer, &tokenizer.encode_bare(&text, &[]).unwrap()) == text, "{unit:?}");
        }
    }
}

#[test]
fn random_bytes_keep_their_ascii() {
    let mut random = Random(4);
    let ascii = |bytes: &[u8]| bytes.iter().copied().filter(u8::is_ascii_alphanumeric).collect::<Vec<_>>();
    for tokenizer in families() {
        for _ in 0..300 {
            let text: Vec<u8> = (0..random.below(40)).map(|_| random.below(256) as u8).collect();
            assert_eq!(ascii(&bytes(&tokenizer, &tokenizer.encode_bare(&text, &[]).unwrap())), ascii(&text));
        }
    }
}

#[test]
fn special_text_in_a_literal_span_stays_text() {
    let text = b"<s>a<s><think>b<think>";
    for tokenizer in families() {
        let ids = tokenizer.encode_bare(text, &[4..7, 13..14, 90..99]).unwrap();
        let specials: Vec<_> = ids.iter().filter(|&&id| id < 9).collect();
        assert_eq!((specials, ids[0]), (vec![&1, &5], 1));
        assert_eq!(bytes(&tokenizer, &ids), text);
    }
}

#[test]
fn streamed_text_equals_whole_text() {
    let (mut random, tokenizer) = (Random(5), Tokenizer::new(common::byte_level("qwen2")).unwrap());
    for _ in 0..2000 {
        let ids: Vec<u32> = (0..random.below(8)).map(|_| random.below(tokenizer.len() + 50) as u32).collect();
        assert_eq!(tokenizer.decode(&ids, true), String::from_utf8_lossy(&bytes(&tokenizer, &ids)));
    }
}

#[test]
fn the_decoder_holds_back_only_unfinished_characters_and_hides_only_control_tokens() {
    let vocabulary = common::sentence_piece();
    let ids = ["<s>", "<0xE2>", "<0x82>", "<0xAC>", "<think>", "<0xFF>", "<0xC3>"].map(|token| id(&vocabulary, token));
    let (tokenizer, mut decoder) = (Tokenizer::new(vocabulary).unwrap(), Decoder::new(false));
    assert_eq!(ids.map(|id| decoder.push(&tokenizer, id)), ["", "", "", "€", "<think>", "\u{FFFD}", ""]);
    assert_eq!(decoder.finish(), "\u{FFFD}");
}

#[test]
fn end_tokens_come_from_ids_and_from_names() {
    let vocabulary = Vocabulary { eos: Some(30), end_of_turn: vec![40, 30], ..common::byte_level("qwen2") };
    let expected = [id(&vocabulary, "</s>"), id(&vocabulary, "<|im_end|>"), 30, 40];
    assert_eq!(Tokenizer::new(vocabulary).unwrap().end_tokens(), expected);
}

#[test]
fn a_bad_vocabulary_is_refused_with_every_reason() {
    let vocabulary = Vocabulary {
        model: "gpt2".into(),
        pre: "viking".into(),
        tokens: vec!["a".into(), "b".repeat(5000)],
        token_types: vec![1, 9, 1],
        scores: vec![0.0, f32::NAN],
        merges: vec!["a a".into(), "aa".into()],
        eos: Some(2),
        add_bos: Some(true),
        ..Vocabulary::default()
    };
    let message = Tokenizer::new(vocabulary).err().unwrap().to_string();
    for reason in [
        "\"viking\" is not supported (supported: default, gpt-2",
        "3 token types for 2 tokens",
        "longer than 2048 bytes: 1",
        "unknown type: 1",
        "not finite: 1",
        "not two symbols: 1",
        "end token is 2",
        "start token but names none",
    ] {
        assert!(message.contains(reason), "{reason:?} is not in {message:?}");
    }
    let message = Vocabulary { model: "bert".into(), ..Vocabulary::default() }.check().unwrap_err().to_string();
    assert!(
        message.contains("\"bert\" is not supported (supported: gpt2, llama, gemma4); it has 0 tokens"),
        "{message}"
    );
}

#[test]
fn any_vocabulary_that_passes_the_check_gives_its_own_ids() {
    let (mut random, mut built) = (Random(6), 0);
    let pieces = ["", "a", "aa", " ", "▁", "Ġ", "<0x61>", "<0xé>", "<s>", "é"];
    for _ in 0..1000 {
        let count = random.below(6);
        let vocabulary = Vocabulary {
            model: random.pick(&["gpt2", "llama"]).into(),
            pre: random.pick(&["", "llama-bpe"]).into(),
            tokens: (0..count).map(|_| random.pick(&pieces).into()).collect(),
            token_types: (0..count).map(|_| random.below(7) as u8).collect(),
            scores: (0..count).map(|_| random.pick(&[0.0, -0.0, f32::MAX, f32::MIN])).collect(),
            merges: (0..4).map(|_| format!("{} {}", random.pick(&pieces[1..]), random.pick(&pieces))).collect(),
            bos: Some(random.below(3) as u32),
            ..Vocabulary::default()
        };
        if let Ok(tokenizer) = Tokenizer::new(vocabulary) {
            assert!(tokenizer.encode("aaa  é<s>a▁".as_bytes()).unwrap().iter().all(|&id| (id as usize) < count));
            built += 1;
        }
    }
    assert!(built > 500, "only {built} vocabularies were usable");
}
