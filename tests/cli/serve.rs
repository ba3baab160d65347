//! `vttc serve`, each test against a server of its own on loopback.

mod answers;
pub mod client;
mod constrained;
mod lifecycle;
mod load;
pub mod models;
mod options;
mod other_apis;
mod pool;
mod refusals;
mod strain;
