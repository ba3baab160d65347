//! Makes a schedule's buffers, and chooses the memory that each lives in.

use std::collections::HashMap;
use std::ops::Range;

use vttc_ir::{Graph, Rope, Type, ValueId};
use vttc_kernels::CacheLayout;
use vttc_kernels::layout::{Layout, Role};
use vttc_plan::tile::TILE_COLUMNS;
use vttc_plan::{Access, Buffer, BufferId, Home, Kind};

use super::{Constant, ScheduleOptions};

/// An activation goes to DRAM if it would take more than this of each core's L1.
const L1_SHARE: u32 = 48 << 10;
/// The same for those that DRAM is too slow for, and beside which little is alive: a product's terms, attention's
/// partials and the logits.
const LONE_SHARE: u32 = 272 << 10;

pub(super) struct Buffers {
    pub all: Vec<Buffer>,
    pub constants: Vec<(BufferId, Constant)>,
    /// Those that all traces share, by what they hold.
    shared: HashMap<String, BufferId>,
    options: ScheduleOptions,
}

impl Buffers {
    pub fn new(options: &ScheduleOptions) -> Buffers {
        Buffers { all: Vec::new(), constants: Vec::new(), shared: HashMap::new(), options: *options }
    }

    pub fn add(&mut self, name: &str, kind: Kind, home: Home, record_bytes: u32, records: u32) -> BufferId {
        self.all.push(Buffer {
            name: name.into(),
            kind,
            home,
            offset: 0,
            record_bytes,
            records,
            data: None,
            lifetime: None,
        });
        BufferId(self.all.len() as u32 - 1)
    }

    pub fn whole(&self, buffer: BufferId, writes: bool) -> Access {
        Access { buffer, records: self.all[buffer.0 as usize].records, writes }
    }

    /// An activation that consumers read from wherever its records are.
    pub fn spread(&mut self, name: &str, record_bytes: u32, records: u32) -> BufferId {
        self.spread_within(L1_SHARE, name, record_bytes, records)
    }

    pub fn spread_lone(&mut self, name: &str, record_bytes: u32, records: u32) -> BufferId {
        self.spread_within(LONE_SHARE, name, record_bytes, records)
    }

    fn spread_within(&mut self, most: u32, name: &str, record_bytes: u32, records: u32) -> BufferId {
        let share = u64::from(records.div_ceil(self.options.cores)) * u64::from(record_bytes);
        let home = if share <= most.into() { Home::Cores } else { Home::Banks };
        self.add(name, Kind::Activation, home, record_bytes, records)
    }

    fn once(&mut self, key: String, make: impl FnOnce(&mut Buffers) -> BufferId) -> BufferId {
        if let Some(known) = self.shared.get(&key) {
            return *known;
        }
        let buffer = make(self);
        self.shared.insert(key, buffer);
        buffer
    }

    fn constant(
        &mut self,
        name: &str,
        home: Home,
        [record_bytes, records]: [usize; 2],
        constant: Constant,
    ) -> BufferId {
        let kind = if matches!(constant, Constant::Tensor { .. }) { Kind::Weight } else { Kind::Table };
        let buffer = self.add(name, kind, home, record_bytes as u32, records as u32);
        self.constants.push((buffer, constant));
        buffer
    }

    /// A matrix starts out in the banks, and moves to the streams if a product takes it.
    pub fn tensor(&mut self, graph: &Graph, value: ValueId, role: Role) -> BufferId {
        self.part(graph, value, role, None, 1)
    }

    /// Some rows of a matrix of blocks, with a record for each band or for each tile.
    pub fn rows_of(&mut self, graph: &Graph, value: ValueId, rows: Range<usize>, by_tile: bool) -> BufferId {
        self.part(
            graph,
            value,
            Role::Matrix,
            Some(rows),
            if by_tile { graph[value].ty.width() / TILE_COLUMNS } else { 1 },
        )
    }

    fn part(&mut self, graph: &Graph, value: ValueId, role: Role, rows: Option<Range<usize>>, cuts: usize) -> BufferId {
        let Type::Matrix { encoding, rows: all, columns } = graph[value].ty else {
            unreachable!("the verifier saw a weight")
        };
        let rows = rows.unwrap_or(0..all);
        let layout = Layout::new(encoding, rows.len(), columns, role).expect("fusion admits only registered types");
        let shape = [layout.record_bytes() / cuts, layout.records() * cuts];
        self.once(format!("{value} {role:?} {rows:?}"), |buffers| {
            buffers.constant(&graph[value].name, Home::Banks, shape, Constant::Tensor { layout, first_row: rows.start })
        })
    }

    pub fn angles(&mut self, rope: Rope, divisors: Option<String>) -> BufferId {
        let constant = Constant::Angles { rope, divisors };
        let shape = [4 * rope.rotary, self.options.context as usize];
        self.once(format!("{constant:?}"), |buffers| buffers.constant("rope angles", Home::Banks, shape, constant))
    }

    pub fn page_table(&mut self) -> BufferId {
        let (slots, pages) = (self.options.slots, self.options.context.div_ceil(CacheLayout::PAGE as u32));
        let shape = [(4 * slots * pages).next_multiple_of(64) as usize, 1];
        self.once("pages".into(), |buffers| {
            buffers.constant(CacheLayout::PAGE_TABLE, Home::Everywhere, shape, Constant::Pages { slots, pages })
        })
    }

    /// What an op keeps in DRAM for each slot.
    pub fn kept(
        &mut self,
        value: ValueId,
        name: &str,
        kind: Kind,
        record_bytes: usize,
        records_per_slot: usize,
    ) -> BufferId {
        let records = u32::try_from(records_per_slot * self.options.slots as usize).unwrap_or(u32::MAX);
        self.once(format!("{value} {kind:?}"), |buffers| {
            buffers.add(name, kind, Home::Banks, record_bytes as u32, records)
        })
    }
}
