//! Every contiguous range of the card's memory that a plan uses.

use serde::{Serialize, Serializer};
use vttc_plan::{Buffer, Kind, Overlays, Place, Sections};

#[derive(Clone, Copy, Serialize)]
pub struct Range<'a> {
    pub name: &'a str,
    pub kind: Use,
    pub space: Space,
    pub offset: u64,
    pub size: u64,
    /// None if it lasts through all traces.
    pub trace: Option<&'a str>,
    /// Inclusive commands of the trace.
    pub first: u32,
    pub last: u32,
    /// Its index among the manifest's buffers, or past them for the parts of L1 that are not buffers.
    #[serde(skip)]
    pub owner: usize,
}

impl Range<'_> {
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.size)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Use {
    Weight,
    Table,
    KvCache,
    State,
    Activation,
    Control,
    Scratch,
    Ring,
    Code,
}

impl From<&vttc_plan::Buffer> for Use {
    fn from(buffer: &vttc_plan::Buffer) -> Use {
        match buffer.kind {
            Kind::Weight => Use::Weight,
            Kind::Table | Kind::PageTable => Use::Table,
            Kind::KvCache => Use::KvCache,
            Kind::State | Kind::History => Use::State,
            Kind::Activation => Use::Activation,
            Kind::Control if buffer.home == vttc_plan::Home::Banks => Use::State,
            Kind::Control => Use::Control,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Space {
    Bank(u32),
    /// The same range on every core.
    L1,
}

impl Serialize for Space {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Space::Bank(bank) => serializer.collect_str(&format_args!("dram:{bank}")),
            Space::L1 => serializer.serialize_str("l1"),
        }
    }
}

pub fn list(sections: &Sections) -> Vec<Range<'_>> {
    let (manifest, image) = (&sections.manifest, sections.manifest.image);
    let last = manifest.traces.iter().map(|trace| trace.commands().count() as u32).max().unwrap_or(0).saturating_sub(1);
    let lasting = |owner, name, kind| Range {
        name,
        kind,
        space: Space::L1,
        offset: 0,
        size: 0,
        trace: None,
        first: 0,
        last,
        owner,
    };
    let mut ranges = Vec::new();
    for (owner, buffer @ Buffer { name, kind, .. }) in manifest.buffers.iter().enumerate() {
        let mut range = lasting(owner, name.as_str(), Use::from(buffer));
        if let Some(life) = buffer.lifetime.filter(|_| *kind == Kind::Activation) {
            range.trace = manifest.traces.get(life.trace as usize).map(|trace| trace.name.as_str());
            (range.first, range.last) = (life.first, life.last);
        }
        for (turn, (place, offset, size)) in manifest.ranges(buffer).enumerate() {
            match place {
                Place::Bank(bank) => ranges.push(Range { space: Space::Bank(bank), offset, size, ..range }),
                // The first core's share is the longest, and every core reserves as much.
                Place::Core(_) | Place::AllCores if turn == 0 => ranges.push(Range { offset, size, ..range }),
                _ => {}
            }
        }
    }
    // Some stages have more scratch memory, where others have activations or their ring.
    let in_l1 = ranges.iter().filter(|range| range.space == Space::L1).map(|range| range.offset);
    let rings = manifest.traces.iter().skip(1).map(|trace| trace.ring.into());
    let fixed = [
        ("scratch", Use::Scratch, 0, in_l1.chain(rings).fold(image.scratch_end.into(), u64::min)),
        ("code", Use::Code, image.base, image.l1_bytes(sections.code.len())),
    ];
    for (owner, (name, kind, offset, size)) in (manifest.buffers.len()..).zip(fixed) {
        ranges.push(Range { offset: offset.into(), size, ..lasting(owner, name, kind) });
    }
    if let Some(Overlays { bank, offset, .. }) = image.overlays {
        let code = *ranges.last().expect("the code in L1 was listed");
        ranges.push(Range { space: Space::Bank(bank), offset, size: sections.code.len() as u64, ..code });
    }
    for (owner, trace) in (manifest.buffers.len() + fixed.len()..).zip(manifest.traces.iter().skip(1)) {
        let (offset, size) = (trace.ring.into(), image.ring_end.saturating_sub(trace.ring).into());
        let (trace, last) = (Some(trace.name.as_str()), trace.commands().count().saturating_sub(1) as u32);
        ranges.push(Range { offset, size, trace, last, ..lasting(owner, "weight ring", Use::Ring) });
    }
    ranges
}
