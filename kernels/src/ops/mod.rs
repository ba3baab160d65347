//! One module for each op. Each declares its [`Kernel`](crate::Kernel)s and records their programs.

pub mod attention;
pub mod chips;
pub(crate) mod common;
pub mod concat;
pub mod conv;
pub mod copy;
pub mod delta;
pub mod delta_chunks;
pub mod dense;
pub mod experts;
pub mod gather;
pub mod heads;
pub mod logits;
pub mod product;
pub mod recall;
pub mod rowwise;
pub mod sample;
pub mod scheduler;
pub mod state_space;
pub mod store;
pub mod swath;
pub mod terms;
