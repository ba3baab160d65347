//! An input is for a tokenizer or for the readers of a reply. Its first byte says what it is, and its second for which.
#![no_main]

mod replies;
mod tokenizers;

vttc_fuzz::mutate_json!("text/src");

libfuzzer_sys::fuzz_target!(init: vttc_fuzz::seed("text", tokenizers::seeds().chain(replies::seeds())), |input: &[u8]| {
    let [kind, which, rest @ ..] = input else { return };
    match (*kind, serde_json::from_slice(rest)) {
        (tokenizers::TEXT, _) => tokenizers::round_trip(*which, rest),
        (tokenizers::VOCABULARY, Ok(json)) => tokenizers::stays_in_its_vocabulary(*which, &json),
        (replies::REPLY, Ok(json)) => replies::streams_as_it_reads_whole(*which, &json),
        _ => {}
    }
});
