//! Lowers a placed graph to a plan.
