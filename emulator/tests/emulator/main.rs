//! Hand-written programs, run through the `Chip` interface.

mod against_ttsim;
mod asm;
mod calibration;
mod hostile;
mod rig;
mod running;
