//! Reads model files and traces them into a graph.
