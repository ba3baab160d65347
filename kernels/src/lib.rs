//! What a Blackhole core executes.
