//! Graph to graph: fusion, plane types, scheduling and memory planning.

mod fuse;
mod pack;
mod place;
mod plane_types;
mod schedule;
mod shard;

pub use fuse::{FuseError, FuseOptions, fuse};
pub use pack::{Interval, Packing, pack};
pub use place::{Placement, Workspace, place};
pub use plane_types::{PlaneDecision, PlaneOptions, select_plane_types};
pub use schedule::{Constant, Planned, PlannedTrace, Schedule, ScheduleError, ScheduleOptions, schedule};
