//! The crate's tests, as one program.

mod blocks;
mod bounds;
mod elementwise;
mod experts;
mod module;
mod reference;
mod rounding;
mod support;
mod text;
