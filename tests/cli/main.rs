//! Tests through the `vttc` command, on small models that they build.

mod answers;
mod bad_input;
mod batching;
mod chat;
mod check;
mod composed;
mod converter;
mod devices;
mod devices_agree;
mod emulated;
mod files;
mod fine_tunes;
mod guards;
mod hub;
mod interfaces;
mod library;
mod odd_input;
mod pinned;
mod plans;
mod report;
mod safeguards;
mod sampling;
mod serve;
mod support;
mod types;
