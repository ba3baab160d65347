//! The public types. None shows a type of an internal crate or of a dependency, so those stay free to change.

mod device;
mod error;
mod options;
mod plan;
mod request;
mod session;

pub use device::Device;
pub use error::{Error, ErrorKind};
pub use options::{CompileOptions, Context, Draft, KvType, Precision, Target};
pub use plan::Plan;
pub use request::{Prompt, Request, Sampling};
pub use session::{Alternative, Completion, Finish, Session, Token};
