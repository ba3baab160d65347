//! How the host steers a slot's choice of tokens: with a mask for each, with biases, or by giving the first ones.
//!
//! A slot's record of the [steering port](crate::mailbox::port::STEERING) holds its mask, and then its [`Bias`]es.
//!
//! The host works out a mask while the step that needs it runs. It writes the mask, and then [`Steering::mask_for`]. If the
//! sampler comes before that, the row gets no token, the slot waits, and its position is fed again once the mask is there.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const MAX_BIASES: usize = 1024;
/// A mask has 64 words for each so many tokens. Bit j of word w allows token `64 * j + w` of them, so that one shift gives
/// a vector's lanes their bits.
pub const MASK_TOKENS: usize = 2048;

/// In a slot's record of the requests, at [`Steering::OFFSET`].
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Steering {
    /// Up to this length, the history has its tokens already, and the sampler only reports their logprobs.
    pub given_end: u32,
    pub biases: u32,
    /// Keeps the next word, which changes while the device runs, out of these words' line of the cache.
    pub unused: [u32; 2],
    /// The mask is for the token that follows a history of this length.
    pub mask_for: u32,
}

impl Steering {
    pub const OFFSET: usize = 160;
}

const _: () = assert!(size_of::<crate::mailbox::Request>() <= Steering::OFFSET);
const _: () = assert!(Steering::OFFSET + size_of::<Steering>() <= crate::mailbox::Lease::OFFSET);

/// Added to a token's logit.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Bias {
    pub token: u32,
    pub amount: f32,
}

pub fn mask_bytes(vocabulary: usize) -> usize {
    vocabulary.div_ceil(MASK_TOKENS) * (MASK_TOKENS / 8)
}

pub fn record_bytes(vocabulary: usize) -> usize {
    mask_bytes(vocabulary) + MAX_BIASES * size_of::<Bias>()
}
