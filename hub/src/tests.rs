//! What needs no hub. `tests/cli/hub.rs` runs the command against one.

use std::path::PathBuf;

use crate::gguf_names::{models, selector, with_tag};
use crate::name::{Choice, Name};
use crate::settings::Settings;
use crate::snapshot::shards;

#[test]
fn names_have_a_revision_and_a_choice() {
    for (text, revision, choice) in [
        ("hf:o/r/", "main", ""),
        ("hf://o/r:q4_0", "main", "tag q4_0"),
        ("hf:o/r/a@b/c:d.gguf", "main", "file a@b/c:d.gguf"),
        ("hf:o/r@v1.2:Q8_0", "v1.2", "tag Q8_0"),
        ("hf:o/r@refs/pr/7/m.gguf", "refs/pr/7", "file m.gguf"),
        ("hf:o/r@team%2Fnew", "team/new", ""),
    ] {
        let name = Name::parse(text).unwrap();
        let found = match name.choice {
            Choice::Nothing => String::new(),
            Choice::File(file) => format!("file {file}"),
            Choice::Quantisation(tag) => format!("tag {tag}"),
        };
        assert_eq!([&name.repository, &name.revision, &found], ["o/r", revision, choice]);
    }
    let paths = ["hf:", "hf:o", "hf:o/..", "hf:o/r/../m.gguf", "hf:o/r//m.gguf", "hf:a b/c"];
    for text in paths.into_iter().chain(["hf:o/r:", "hf:o/r@", "hf:o/r@..", "hf:o/r@..%2F..%2Fup"]) {
        assert!(Name::parse(text).is_err(), "{text}");
    }
}

#[test]
fn a_quantisation_is_a_whole_word_of_a_models_name() {
    let files = [
        "BF16/m-BF16-00001-of-00002.gguf",
        "BF16/m-BF16-00002-of-00002.gguf",
        "README.md",
        "big.Q4_0.gguf",
        "m-IQ4_XS.gguf",
        "m-Q2_K.gguf",
        "m-Q2_K_L.gguf",
        "m-UD-Q2_K.gguf",
        "m-f16-00001-of-00002.gguf",
        "m-f16-00002-of-00002.gguf",
        "m-f16.gguf",
        "mmproj-F16.gguf",
        "small.Q4_0.gguf",
    ]
    .map(String::from);
    let models = models(&files);
    let selectors: Vec<String> = models.iter().map(|file| selector(&models, file)).collect();
    let expected = [":BF16", "/big.Q4_0.gguf", ":IQ4_XS", ":Q2_K", ":Q2_K_L", ":UD-Q2_K", ":f16", "/small.Q4_0.gguf"];
    assert_eq!(selectors, expected);
    assert_eq!(with_tag(&models, "F16"), ["m-f16.gguf"]);
    assert_eq!(with_tag(&models, "Q4_XS"), [""; 0]);
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let order = [
        ("HF_HUB_CACHE", "/v"),
        ("HUGGINGFACE_HUB_CACHE", "/v"),
        ("HF_HOME", "/v/hub"),
        ("XDG_CACHE_HOME", "/v/huggingface/hub"),
        ("HOME", "/v/.cache/huggingface/hub"),
    ];
    for (first, (_, cache)) in order.iter().enumerate() {
        let variable = |name: &str| order[first..].iter().any(|(set, _)| *set == name).then(|| "/v".into());
        assert_eq!(Settings::read(&variable).unwrap().cache, PathBuf::from(cache));
    }
}

#[test]
fn paths_may_hold_a_tilde_and_variables() {
    let set = [("HOME", "/home/me"), ("HF_HOME", "~/${DISK}/$UNSET"), ("DISK", "big")];
    let variable = |name: &str| set.iter().find(|(own, _)| *own == name).map(|(_, value)| (*value).into());
    assert_eq!(Settings::read(&variable).unwrap().cache, PathBuf::from("/home/me/big/$UNSET/hub"));
}

#[test]
fn an_index_cannot_steer_the_terminal() {
    let error = shards(br#"{"weight_map": {"a": "\u001b[2J"}}"#).unwrap_err();
    assert_eq!(error.to_string(), "it names a file with a control character");
}
