//! The plan file: a header, four small sections, and the page-aligned constants.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use memmap2::{Advice, Mmap};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::{Buffer, Manifest, abi, v1};

pub const VERSION: u32 = 2;
const MAGIC: [u8; 8] = *b"VTTCPLAN";
const PAGE: u64 = 4096;
const HUGE_PAGE: usize = 2 << 20;
const SECTION_NAMES: [&str; 5] = ["manifest", "code", "vocabulary", "notes", "data"];
const DATA: usize = 4;
/// Far above the 2 MB of a 27B model, and low enough that decoding a hostile one stays cheap.
const MAX_MANIFEST_BYTES: usize = 16 << 20;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    section_count: U32,
    sections: [Section; 5],
    /// Of the bytes before it.
    checksum: U64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Section {
    offset: U64,
    bytes: U64,
    checksum: U64,
}

impl Header {
    fn own_checksum(&self) -> u64 {
        xxh3_64(&self.as_bytes()[..std::mem::offset_of!(Header, checksum)])
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("this is not a vttc plan; make one with `vttc compile`")]
    NotAPlan,
    #[error(
        "the plan has format version {0}, and this vttc, release {release}, reads versions up to {VERSION}; \
         install a newer vttc",
        release = env!("CARGO_PKG_VERSION")
    )]
    Newer(u32),
    #[error("the plan is cut off: it has {found} bytes of {expected}; copy or compile it again")]
    CutOff { found: u64, expected: u64 },
    #[error("the plan is damaged in its {}; copy or compile it again", .0.join(" and its "))]
    Damaged(Vec<String>),
    #[error("the plan's manifest cannot be decoded ({0}); compile it again")]
    Malformed(String),
}

/// All of a plan but its constants.
#[derive(Clone, Debug)]
pub struct Sections {
    pub manifest: Manifest,
    /// What every core's L1 holds from `Image::base` on.
    pub code: Vec<u8>,
    /// The tokenizer and the chat template, as JSON.
    pub vocabulary: Vec<u8>,
    /// The graph and the compiler's decisions, as JSON. Replay does not need them.
    pub notes: Vec<u8>,
}

pub struct Plan {
    pub sections: Sections,
    version: u32,
    data: Option<(Mmap, Section)>,
}

/// Whether a file starts as a plan does.
pub fn is_plan(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = |file: File| file.take(MAGIC.len() as u64).read_to_end(&mut start);
    path.is_file() && File::open(path).and_then(read).is_ok() && starts_as_plan(&start)
}

/// Also if it is cut off inside the magic.
fn starts_as_plan(bytes: &[u8]) -> bool {
    !bytes.is_empty() && bytes.iter().zip(&MAGIC).all(|(found, wanted)| found == wanted)
}

impl Plan {
    /// Maps a plan and verifies all but its constants, which [`crate::check`] reads.
    pub fn open(path: &Path) -> Result<Plan, Error> {
        // Asked first, because opening a pipe would wait for a writer.
        if !path.metadata()?.is_file() {
            return Err(Error::NotAPlan);
        }
        Plan::map(&File::open(path)?)
    }

    pub fn map(file: &File) -> Result<Plan, Error> {
        // SAFETY: the map is only read. Plans are replaced by renaming, never changed in place, so it stays as it is.
        let map = unsafe { Mmap::map(file)? };
        // Only a wish: a kernel without huge pages refuses it.
        _ = map.advise(Advice::HugePage);
        let (sections, version, data) = parse(&map)?;
        Ok(Plan { sections, version, data: Some((map, data)) })
    }

    /// A plan that can be reported on and timed, but has no constants to compute with.
    pub fn without_data(sections: Sections) -> Plan {
        Plan { sections, version: VERSION, data: None }
    }

    /// The format that it was stored in.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The machine code of format 1 can hang a card, though it runs on the simulator and the emulator.
    pub fn is_safe_on_cards(&self) -> bool {
        self.version > 1
    }

    pub fn manifest(&self) -> &Manifest {
        &self.sections.manifest
    }

    pub fn data(&self) -> Option<&[u8]> {
        let (map, section) = self.data.as_ref()?;
        Some(&map[section.offset.get() as usize..][..section.bytes.get() as usize])
    }

    /// A constant's records on a chip, in order.
    pub fn contents(&self, buffer: &Buffer, chip: u32) -> Option<&[u8]> {
        self.data()?.get(usize::try_from(buffer.data_of(chip)?).ok()?..)?.get(..usize::try_from(buffer.bytes()).ok()?)
    }

    pub(crate) fn verify_data(&self) -> Result<(), Error> {
        match (self.data(), &self.data) {
            (Some(data), Some((_, section))) if xxh3_64(data) != section.checksum.get() => {
                Err(Error::Damaged(vec!["data section, which holds the weights".into()]))
            }
            _ => Ok(()),
        }
    }
}

/// Also returns the format's version, and where the constants are.
fn parse(bytes: &[u8]) -> Result<(Sections, u32, Section), Error> {
    let found = bytes.len() as u64;
    if !starts_as_plan(bytes) {
        return Err(Error::NotAPlan);
    }
    let (header, _) =
        Header::ref_from_prefix(bytes).map_err(|_| Error::CutOff { found, expected: size_of::<Header>() as u64 })?;
    if header.version.get() > VERSION {
        return Err(Error::Newer(header.version.get()));
    }
    if header.version.get() == 0 || header.checksum.get() != header.own_checksum() {
        return Err(Error::Damaged(vec!["header".into()]));
    }
    let ends = header.sections.iter().map(|section| section.offset.get().saturating_add(section.bytes.get()));
    let expected = ends.max().unwrap_or(0);
    if found < expected {
        return Err(Error::CutOff { found, expected });
    }
    let slices = header.sections.map(|section| &bytes[section.offset.get() as usize..][..section.bytes.get() as usize]);
    let damaged: Vec<String> = (0..DATA)
        .filter(|&index| xxh3_64(slices[index]) != header.sections[index].checksum.get())
        .map(|index| format!("{} section", SECTION_NAMES[index]))
        .collect();
    if !damaged.is_empty() {
        return Err(Error::Damaged(damaged));
    }
    let [manifest, code, vocabulary, notes, _] = slices;
    if manifest.len() > MAX_MANIFEST_BYTES {
        return Err(Error::Malformed(format!("it has over {MAX_MANIFEST_BYTES} bytes")));
    }
    let version = header.version.get();
    let manifest = if version == 1 { v1::decode(manifest) } else { postcard::from_bytes(manifest) };
    let manifest: Manifest = manifest.map_err(|error| Error::Malformed(error.to_string()))?;
    if version > 1 && (manifest.pool_pages.is_none() || manifest.image.released != abi::RELEASED) {
        return Err(Error::Malformed("it has settings that only format 1 can have".into()));
    }
    let sections = Sections { manifest, code: code.to_vec(), vocabulary: vocabulary.to_vec(), notes: notes.to_vec() };
    Ok((sections, version, header.sections[DATA]))
}

/// Writes a plan front to back. The constants go in through [`Write`], at the offsets that their buffers name.
pub struct PlanWriter<W: Write> {
    out: BufWriter<W>,
    header: Header,
    hasher: Xxh3Default,
}

impl<W: Write + Seek> PlanWriter<W> {
    pub fn new(mut out: W, sections: &Sections) -> io::Result<PlanWriter<W>> {
        let manifest =
            postcard::to_allocvec(&sections.manifest).map_err(|error| io::Error::other(error.to_string()))?;
        if manifest.len() > MAX_MANIFEST_BYTES {
            return Err(io::Error::other(format!("the manifest would have over {MAX_MANIFEST_BYTES} bytes")));
        }
        let mut header = Header::new_zeroed();
        // The header stays blank until `finish`, so that an unfinished file is never taken for a plan.
        out.write_all(header.as_bytes())?;
        let mut offset = size_of::<Header>() as u64;
        let small = [&manifest, &sections.code, &sections.vocabulary, &sections.notes];
        for (entry, bytes) in header.sections.iter_mut().zip(small) {
            out.write_all(bytes)?;
            *entry =
                Section { offset: offset.into(), bytes: (bytes.len() as u64).into(), checksum: xxh3_64(bytes).into() };
            offset += bytes.len() as u64;
        }
        let data = offset.next_multiple_of(PAGE);
        out.write_all(&vec![0; (data - offset) as usize])?;
        header.sections[DATA].offset = data.into();
        Ok(PlanWriter { out: BufWriter::with_capacity(HUGE_PAGE, out), header, hasher: Xxh3Default::new() })
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.header.magic = MAGIC;
        self.header.version = VERSION.into();
        self.header.section_count = (SECTION_NAMES.len() as u32).into();
        self.header.sections[DATA].checksum = self.hasher.digest().into();
        self.header.checksum = self.header.own_checksum().into();
        self.out.seek(SeekFrom::Start(0))?;
        self.out.write_all(self.header.as_bytes())?;
        self.out.flush()?;
        Ok(self.out.into_inner()?)
    }
}

impl<W: Write> Write for PlanWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Linux keeps what is written in whole huge pages as such, and the host then reads it a sixth faster.
        let Section { offset, bytes: so_far, .. } = self.header.sections[DATA];
        let within = ((offset.get() + so_far.get()) % HUGE_PAGE as u64) as usize;
        if within == 0 {
            self.out.flush()?;
        }
        let written = self.out.write(&bytes[..bytes.len().min(HUGE_PAGE - within)])?;
        self.hasher.update(&bytes[..written]);
        self.header.sections[DATA].bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
