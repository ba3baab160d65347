//! Tests through the `vttc` command, on small models that they build.

mod check;
mod devices_agree;
mod guards;
mod support;
