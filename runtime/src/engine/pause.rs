//! A look at a device's memory in the middle of an eager run.

use vttc_plan::{BufferId, Manifest};

use crate::Error;
use crate::machine::{Machine, Spot};

/// The device between two commands.
pub struct Pause<'a> {
    /// The command that has just finished, as an index of [`Manifest::commands`].
    pub command: usize,
    pub(super) machine: &'a mut dyn Machine,
    pub(super) manifest: &'a Manifest,
}

/// Called after each command of an eager run.
pub type Inspector<'a> = dyn FnMut(&mut Pause) -> Result<(), Error> + 'a;

impl Pause<'_> {
    fn spot(&self, buffer: BufferId, record: u32) -> Result<(Spot, usize), Error> {
        let known = self.manifest.buffers.get(buffer.0 as usize).filter(|buffer| record < buffer.records);
        let known = known.ok_or_else(|| Error::BadJob(format!("buffer {} has no record {record}", buffer.0)))?;
        Ok((Spot { buffer, record, offset: 0 }, known.record_bytes as usize))
    }

    pub fn read(&mut self, buffer: BufferId, record: u32) -> Result<Vec<u8>, Error> {
        self.read_chip(0, buffer, record)
    }

    /// The same from any of the plan's chips.
    pub fn read_chip(&mut self, chip: usize, buffer: BufferId, record: u32) -> Result<Vec<u8>, Error> {
        if chip >= self.manifest.chips as usize {
            return Err(Error::BadJob(format!("the plan has no chip {chip}")));
        }
        let (spot, bytes) = self.spot(buffer, record)?;
        let mut contents = vec![0; bytes];
        self.machine.read_chip(chip, spot, &mut contents)?;
        Ok(contents)
    }

    /// Overwrites the start of a record, to plant a fault.
    pub fn write(&mut self, buffer: BufferId, record: u32, contents: &[u8]) -> Result<(), Error> {
        let (spot, bytes) = self.spot(buffer, record)?;
        self.machine.write(spot, &contents[..contents.len().min(bytes)])
    }
}
