//! What the engine needs of a device that holds a plan.

use vttc_plan::mailbox::port;
use vttc_plan::{BufferId, Manifest};

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Running,
    /// In an eager run, waiting after this one of [`Manifest::commands`].
    Held(usize),
    /// Out of work.
    Halted,
}

/// A range within one record of a buffer.
#[derive(Clone, Copy)]
pub struct Spot {
    pub buffer: BufferId,
    pub record: u32,
    pub offset: usize,
}

pub trait Machine: Send {
    fn write(&mut self, spot: Spot, bytes: &[u8]) -> Result<(), Error>;
    /// From chip 0.
    fn read(&mut self, spot: Spot, bytes: &mut [u8]) -> Result<(), Error>;
    fn read_chip(&mut self, _chip: usize, spot: Spot, bytes: &mut [u8]) -> Result<(), Error> {
        self.read(spot, bytes)
    }
    /// Repeats a word over every core's scratch memory.
    fn fill_scratch(&mut self, word: u32) -> Result<(), Error>;
    /// Starts a halted machine at the scheduler.
    fn start(&mut self, eager: bool) -> Result<(), Error>;
    /// Lets it run for a moment, past the command that it is held at if any.
    fn advance(&mut self) -> Result<Status, Error>;
    /// The same while a mask is being worked out. A machine that runs only when it is called returns before the sampler.
    fn advance_to_head(&mut self) -> Result<Status, Error> {
        self.advance()
    }
    /// Lowers a halted machine's power.
    fn park(&mut self) -> Result<(), Error>;
}

/// How many chips, from the first on, get what the host writes to a buffer. Of the ports, the others use only the page table.
pub fn chips_that_need(manifest: &Manifest, buffer: BufferId) -> usize {
    let is_the_firsts = manifest.ports.iter().any(|(name, &id)| id == buffer && name != port::PAGES);
    if is_the_firsts { 1 } else { manifest.chips as usize }
}

/// Names the commands of the stage that goes on from this one.
pub fn stage_name(manifest: &Manifest, first: usize) -> String {
    let mut names = Vec::new();
    for command in manifest.commands().skip(first) {
        names.push(format!("`{}`", command.name));
        if command.barrier {
            break;
        }
    }
    match names.len() {
        0 => "an unknown command".into(),
        1 => format!("command {first}, {}", names[0]),
        count => format!("commands {first} to {}, {}", first + count - 1, names.join(", ")),
    }
}
