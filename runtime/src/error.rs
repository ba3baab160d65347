//! What can go wrong in loading or replaying.

use crate::chip::ChipError;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Chip(#[from] ChipError),
    #[error(
        "the plan needs {cores} cores and {banks} DRAM banks, and this card has {card_cores} and {card_banks}; \
         recompile it with `vttc compile MODEL -o PLAN --target {target} --cores {usable_cores}`"
    )]
    CardTooSmall { cores: u32, banks: u32, card_cores: u32, card_banks: u32, target: &'static str, usable_cores: u32 },
    #[error("the plan has format {0}, whose machine code can hang a card; run `vttc upgrade PLAN -o PLAN` first")]
    OldFormat(u32),
    #[error("the plan {0}, which this vttc cannot run; install a newer vttc")]
    Unsupported(&'static str),
    #[error("{buffer} did not arrive intact on the card; reset the card and run `vttc devices --selftest`")]
    Corrupted { buffer: String },
    #[error(
        "this card's minus-zero codes are not the simulator's (it takes {found}); \
         recompile with `vttc compile MODEL -o PLAN --no-minus-zero`, which gives the same bits"
    )]
    MinusZero { found: String },
    #[error("the device failed in {commands}: {what}")]
    Fault { commands: String, what: String },
    #[error("{cores} stuck in {commands}; reset the card and run `vttc devices --selftest`")]
    Stuck { cores: String, commands: String },
    #[error(
        "the plan was compiled with --chips {wanted}, and the device has {given}; give it that many, as in --device \
         tt:{}, or compile the model again with --chips {given}",
        (0..*wanted).map(|index| index.to_string()).collect::<Vec<_>>().join(",")
    )]
    ChipCount { wanted: usize, given: usize },
    /// Several chips cannot work together. The text names the cause and the way out.
    #[error("{0}")]
    Chips(String),
    #[error("the host device cannot start: {0}")]
    Host(String),
    #[error("interrupted")]
    Interrupted,
    #[error(
        "this plan is too old for schemas, logit biases and a prompt's logprobs; run `vttc upgrade PLAN -o PLAN` first"
    )]
    Unsteerable,
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error(
        "the prompt has {tokens} tokens and the plan's context is {context}; shorten it, or compile with a larger --ctx"
    )]
    PromptTooLong { tokens: usize, context: u32 },
    #[error("token {token} is outside the model's vocabulary of {size}")]
    UnknownToken { token: u32, size: u32 },
    #[error("{0}")]
    BadJob(String),
    #[error("all {0} slots are in use; wait for one, or compile with a larger --batch")]
    NoFreeSlot(usize),
}
