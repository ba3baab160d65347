//! The parent's side of the simulator's process.
//!
//! ttsim is one per process, and on a fault prints to standard output and exits. So each simulator is a child process,
//! whose output becomes the error.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Seek, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, memfd_create};
use zerocopy::IntoBytes;

use super::child::{ACCESSED_TILE, CLOCK, COMMON_MEMORY, Child, MOST_BYTES, READ, Request, Ttsim, WRITE};
use super::unusable;
use crate::chip::mapping::{Mapping, Words};
use crate::chip::{ChipError, HOST_MEMORY_BYTES, Tile};

/// ttsim stops its clock while a tile issues Tensix instructions, so a core that never stops doing so hangs it.
const SILENCE_LIMIT: Duration = Duration::from_secs(120);

pub(super) struct Simulator {
    child: Child,
    /// Writes get no answer, so they queue up here until something needs one.
    link: BufWriter<UnixStream>,
    output: File,
    shared: Mapping,
    fault: Option<(Option<Tile>, String)>,
}

impl Simulator {
    /// Also returns each chip's host memory, which outlives the process.
    pub(super) fn start(path: &Path, chips: usize) -> Result<(Simulator, Vec<Mapping>), ChipError> {
        let unusable = |path: &Path, why: String| unusable(path, chips, why);
        if !path.is_file() {
            return Err(unusable(path, "there is no such file".into()));
        }
        let ttsim = Ttsim::load(path).map_err(|why| unusable(path, why))?;
        let (mut simulator, host) = Simulator::spawn(&ttsim, chips)
            .map_err(|error| ChipError::Unavailable(format!("cannot start the simulator's process: {error}")))?;
        let mut ids = [0; 4];
        simulator.exchange(|link| link.get_mut().read_exact(&mut ids)).map_err(|fault| {
            ChipError::Unavailable(format!("{fault} (while starting; it needs {} GiB of address space)", 32 * chips))
        })?;
        match u32::from_ne_bytes(ids) {
            0xB140_1E52 => Ok((simulator, host)),
            u32::MAX => Err(unusable(path, format!("it simulates fewer than {chips} chips"))),
            other => Err(unusable(path, format!("it simulates device {:04x}, not a Blackhole", other >> 16))),
        }
    }

    fn spawn(ttsim: &Ttsim, chips: usize) -> io::Result<(Simulator, Vec<Mapping>)> {
        let memory = File::from(memfd_create("vttc-host-memory", MemfdFlags::CLOEXEC)?);
        memory.set_len(ACCESSED_TILE as u64 + 4)?;
        let shared = Mapping::memory(MmapRaw::map_raw(&memory)?);
        let own = |chip: usize| MmapOptions::new().offset((chip * HOST_MEMORY_BYTES) as u64).map_raw(&memory);
        let host = (0..chips).map(|chip| own(chip).map(Mapping::memory)).collect::<io::Result<_>>()?;
        let output = File::from(memfd_create("vttc-simulator-output", MemfdFlags::CLOEXEC)?);
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(SILENCE_LIMIT))?;
        ours.set_write_timeout(Some(SILENCE_LIMIT))?;
        let child = Child::fork(ttsim, chips as u32, theirs, &output, &shared)?;
        let link = BufWriter::with_capacity(64 << 10, ours);
        Ok((Simulator { child, link, output, shared, fault: None }, host))
    }

    /// `tile` is the one to blame if ttsim refuses the access. A later call reports that.
    pub(super) fn write(&mut self, tile: Option<Tile>, address: u64, bytes: &[u8]) -> Result<(), ChipError> {
        self.exchange(|link| {
            bytes.chunks(MOST_BYTES).zip((address..).step_by(MOST_BYTES)).try_for_each(|(piece, address)| {
                link.write_all(request(WRITE, tile, address, piece.len() as u32).as_bytes())?;
                link.write_all(piece)
            })
        })
    }

    pub(super) fn read(&mut self, tile: Option<Tile>, address: u64, bytes: &mut [u8]) -> Result<(), ChipError> {
        let mut pieces = bytes.chunks_mut(MOST_BYTES).zip((address..).step_by(MOST_BYTES));
        pieces.try_for_each(|(piece, address)| self.ask(request(READ, tile, address, piece.len() as u32), piece))
    }

    pub(super) fn clear_common_memory(&self) {
        self.shared.write(COMMON_MEMORY, &vec![0; HOST_MEMORY_BYTES]);
    }

    pub(super) fn clock(&mut self, clocks: u32) -> Result<(), ChipError> {
        self.ask(request(CLOCK, None, 0, clocks), &mut [0])
    }

    fn ask(&mut self, request: Request, answer: &mut [u8]) -> Result<(), ChipError> {
        self.exchange(|link| {
            link.write_all(request.as_bytes())?;
            link.flush()?;
            link.get_mut().read_exact(answer)
        })
    }

    /// Once the process has ended, every exchange gives the same fault.
    fn exchange(&mut self, talk: impl FnOnce(&mut BufWriter<UnixStream>) -> io::Result<()>) -> Result<(), ChipError> {
        if self.fault.is_none() {
            self.fault = talk(&mut self.link).err().map(|error| self.last_words(&error));
        }
        self.fault.clone().map_or(Ok(()), |(tile, what)| Err(ChipError::Fault { tile, what }))
    }

    fn last_words(&mut self, error: &io::Error) -> (Option<Tile>, String) {
        let ending = self.child.stop();
        let mut printed = Vec::new();
        // Without its output, the way that the process ended still says something.
        let _ = self.output.rewind().and_then(|()| self.output.read_to_end(&mut printed));
        let printed = String::from_utf8_lossy(&printed);
        let what = match printed.lines().rev().find_map(|line| line.split_once("ERROR: ")) {
            Some((_clock, message)) => format!("the simulator stopped: {}", message.trim()),
            None if error.kind() == ErrorKind::WouldBlock => format!(
                "the simulator was silent for {} s: a core may be issuing Tensix instructions without end",
                SILENCE_LIMIT.as_secs()
            ),
            None => format!("the simulator's process ended without a message ({ending}); it may be out of memory"),
        };
        let mut word = [0; 4];
        self.shared.load(ACCESSED_TILE, &mut word);
        let bits = u32::from_ne_bytes(word);
        ((bits != 0).then_some(Tile { x: bits as u8 & 63, y: (bits >> 6) as u8 }), what)
    }
}

impl Drop for Simulator {
    /// Ends the process first, so that flushing the link cannot wait for it.
    fn drop(&mut self) {
        self.child.stop();
    }
}

fn request(kind: u16, tile: Option<Tile>, address: u64, count: u32) -> Request {
    Request { address, count, kind, tile: tile.map_or(0, Tile::bits) as u16 }
}
