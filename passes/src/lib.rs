//! The passes, in their order: [`fuse`], [`select_plane_types`] and [`split`] rewrite the graph, [`lower`] turns it into a
//! [`Schedule`], and [`shard`] and [`place`] return tables that say where the schedule's work and data go.

mod fuse;
mod lower;
mod pack;
mod place;
mod plane_types;
pub mod schedule;
mod shard;
mod split;

pub use fuse::{FuseError, FuseOptions, fuse};
pub use lower::{ShapeError, lower};
pub use pack::{Interval, Packing, pack};
pub use place::{Address, Lifetime, Placement, Stream, Workspace, most_alive_in_cores, place};
pub use plane_types::{PlaneDecision, PlaneOptions, select_plane_types};
pub use schedule::{Schedule, ScheduleOptions};
pub use shard::{Deal, Sharding, shard};
pub use split::{Origin, Split, split};
