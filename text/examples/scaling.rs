//! Times every tokenizer on 1 MB and on 10 MB of each kind of text. Linear time gives a ratio near 1.

#[path = "../tests/common/mod.rs"]
mod common;

use std::hint::black_box;
use std::time::Instant;

use vttc_text::Tokenizer;

fn nanoseconds_per_byte(tokenizer: &Tokenizer, pattern: &[u8], bytes: usize) -> f64 {
    let text: Vec<u8> = pattern.iter().copied().cycle().take(bytes).collect();
    let start = Instant::now();
    black_box(tokenizer.encode(&text).unwrap());
    start.elapsed().as_secs_f64() * 1e9 / bytes as f64
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let varied = common::texts(1200).concat();
    let kinds: [(&str, &[u8]); 5] =
        [("varied", &varied), ("one word", b"aaet"), ("spaces", b" "), ("digits", b"123"), ("near-specials", b"<|im_")];
    for (name, vocabulary) in common::each_byte_level().chain([("sentencepiece", common::sentence_piece())]) {
        let tokenizer = Tokenizer::new(vocabulary)?;
        for (kind, pattern) in kinds {
            let [short, long] = [1_000_000, 10_000_000].map(|bytes| nanoseconds_per_byte(&tokenizer, pattern, bytes));
            println!("{name:16}{kind:14}{short:6.0} and {long:4.0} ns per byte, ratio {:.2}", long / short);
        }
    }
    Ok(())
}
