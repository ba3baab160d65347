//! Graph to graph: fusion, plane types, scheduling and memory planning.

mod fuse;
mod pack;
mod plane_types;

pub use fuse::{FuseError, FuseOptions, fuse};
pub use pack::{Interval, Packing, pack};
pub use plane_types::{PlaneDecision, PlaneOptions, select_plane_types};
