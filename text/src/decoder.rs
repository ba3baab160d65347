//! Ids to text, a token at a time.

use crate::Tokenizer;

/// Streams text. A character that spans tokens is held back until it is whole, and bytes that are not UTF-8 become
/// U+FFFD, so the parts add up to the text of all the ids at once.
#[derive(Clone, Debug)]
pub struct Decoder {
    show_control: bool,
    held: Vec<u8>,
}

impl Decoder {
    /// Control tokens such as `<|im_end|>` show only on request. User-defined ones such as `<think>` always show.
    pub fn new(show_control: bool) -> Self {
        Self { show_control, held: Vec::new() }
    }

    /// The text that this token completes; it may be empty.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> String {
        if self.show_control || !tokenizer.is_control(id) {
            self.held.extend_from_slice(tokenizer.piece(id));
        }
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.held.len() - if may_complete { tail.len() } else { 0 };
        String::from_utf8_lossy(self.held.drain(..ready).as_slice()).into_owned()
    }

    /// Ends the text: U+FFFD if it stopped inside a character, and otherwise nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.held)).into_owned()
    }
}
