//! Tests through the `vttc` command, on small models that they build.

mod devices_agree;
mod support;
