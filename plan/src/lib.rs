//! The contract between the compiler and the runtime.
