//! The parts of a job that the library, the server and the chat fill in alike.

use std::hash::{BuildHasher, RandomState};

use vttc_runtime::MAX_STOP_TOKENS;
use vttc_text::Tokenizer;

/// As many of the end tokens as a device can watch for.
pub fn stop_tokens(tokenizer: &Tokenizer) -> Vec<u32> {
    tokenizer.end_tokens().iter().copied().take(MAX_STOP_TOKENS).collect()
}

/// A seed as the device takes it. Without one, each call gives another.
pub fn seed(given: Option<u64>) -> [u32; 2] {
    let seed = given.unwrap_or_else(random);
    [seed as u32, (seed >> 32) as u32]
}

/// For seeds and names, not for secrets.
pub fn random() -> u64 {
    RandomState::new().hash_one(())
}
