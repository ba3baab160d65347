//! Builds small models for the tests.
