//! Graph to graph: fusion, plane types, scheduling and memory planning.
