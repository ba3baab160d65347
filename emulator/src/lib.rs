//! Runs Blackhole machine code with a clock and finds races.
