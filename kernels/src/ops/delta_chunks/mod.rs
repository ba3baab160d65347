//! The gated delta rule in chunks of 16 positions, on the matrix unit. An item is some values of one head, for every row.
//!
//! Within a chunk the state is γS + Σ kδ: S is the state at the chunk's start, γ the decay since, and each token so far has
//! added its key k times its *change* δ, which decays too. The matrix unit gives the products of the chunk's keys and
//! queries with S and with the keys, and the SFPU then finds one change after the other. At the chunk's end they are
//! *folded* into S. Until then they are kept with γ and the keys, as the state's *tail*. Chunks start at fixed positions,
//! so a row's bits do not depend on which rows share its step.

mod arithmetic;

use vttc_ir::DeltaRule;
use vttc_isa::noc::MAX_BYTES;
use vttc_plan::lane::{self, DigitShape, Shortcut};

use self::arithmetic::Chunk;
use super::delta::{self, A, ALPHA, BETA, DT_BIAS, JOINED, STATE};
use crate::builder::{Builder, Scalar};
use crate::ops::common::limits;
use crate::ops::common::plane::Plane;
use crate::ops::common::runs::{NO_VERSION, Run, Runs};
use crate::{Cost, Items, Kernel, Operand, PromptStep, RESULT, Records, Rows, Timing};

/// What an item takes for each row of a prompt and each key dimension, and what each of its values adds to that.
const ROW_CLOCKS: [f64; 2] = [5.4, 0.083];
const CHUNK: usize = DeltaRule::CHUNK;
/// The most of an item. Each is computed by itself, so how they are split changes no bit.
const VALUES: usize = lane::DeltaChunks::VALUES;
const VALUE_BYTES: usize = 4 * VALUES;
/// The values go through the matrix unit in *groups* of 16.
const GROUPS: usize = VALUES / 16;
/// A row's α and β, each with those of the 15 heads around it.
const GATE_BYTES: usize = 128;

// The bound and the host's shortcut lie in crates that do not know each other.
const _: () = assert!(
    CHUNK == lane::DeltaChunks::CHUNK
        && DeltaRule::UNITS == lane::DeltaChunks::UNITS
        && DeltaRule::LEAST_MAXIMUM == lane::DeltaChunks::LEAST_MAXIMUM
);

/// What a key's squared length is raised to, so that its root has a reciprocal.
fn least_square(rule: DeltaRule) -> f32 {
    (rule.epsilon * rule.epsilon).max(2.0 * f32::MIN_POSITIVE)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaChunks {
    rule: DeltaRule,
    /// Of an item.
    values: usize,
}

/// The addresses of an item's scratch memory. What is by token has each one at its place in the chunk.
struct Scratch {
    /// For each group, a row of 16 f32 for each key dimension.
    state: u32,
    state_digits: u32,
    /// γ, and then the changes by token.
    tail: u32,
    /// The keys by token, and then the queries. So are their digits.
    keys: u32,
    key_digits: u32,
    /// Each token's α and β, and what a token's change and result are made with.
    gathered: u32,
    coefficients: u32,
    values: u32,
    results: u32,
    gates: u32,
    /// The rates, and then the biases.
    constants: u32,
    identity: u32,
}

impl DeltaChunks {
    /// Items are smaller if each then has a core to itself.
    pub fn new(rule: DeltaRule, cores: usize) -> DeltaChunks {
        let has_room = rule.value_heads * rule.head_dim <= cores * VALUES / 2;
        DeltaChunks { rule, values: if has_room { VALUES / 2 } else { VALUES } }
    }

    fn item_count(&self) -> usize {
        self.rule.value_heads * self.rule.head_dim / self.values
    }

    fn state_bytes(&self) -> usize {
        4 * self.values * self.rule.head_dim
    }

    fn key_bytes(&self) -> usize {
        4 * self.rule.head_dim
    }

    /// Where a record has γ and the changes, where it has the keys, and its end. A tail is never a whole chunk.
    fn offsets(&self) -> [usize; 3] {
        let keys = self.state_bytes() + CHUNK * VALUE_BYTES;
        [self.state_bytes(), keys, keys + (CHUNK - 1) * self.key_bytes()]
    }

    fn scratch(&self, b: &Builder) -> Scratch {
        let (keys, values) = (CHUNK * self.key_bytes(), CHUNK * VALUE_BYTES);
        Scratch {
            state: b.scratch(self.state_bytes()),
            state_digits: b.scratch(self.state_bytes()),
            tail: b.scratch(VALUE_BYTES + values),
            keys: b.scratch(2 * keys),
            key_digits: b.scratch(2 * keys),
            gathered: b.scratch(CHUNK * 8),
            coefficients: b.scratch(4 * CHUNK * (CHUNK + 4)),
            values: b.scratch(values),
            results: b.scratch(values),
            gates: b.scratch(CHUNK * GATE_BYTES),
            constants: b.scratch(GATE_BYTES),
            identity: b.scratch(DigitShape::FACE_BYTES),
        }
    }
}

impl Kernel for DeltaChunks {
    fn name(&self) -> String {
        "delta chunks".into()
    }

    fn operands(&self) -> Vec<Operand> {
        delta::operands(self.rule, Records::new(self.offsets()[2], Rows::Versions, self.item_count()))
    }

    fn items(&self) -> Items {
        Items::per_step(self.item_count())
    }

    fn limits(&self) -> Result<(), String> {
        limits::require(self.rule.fits_chunks(), || {
            format!("chunks take heads of 64 or 128, not {}", self.rule.head_dim)
        })
    }

    fn cost(&self, timing: Timing) -> Cost {
        Cost::each_item(timing.one_pass() * 0.7 + 3.0 * timing.dram_wait)
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        let each = (ROW_CLOCKS[0] + ROW_CLOCKS[1] * self.values as f64) * self.rule.head_dim as f64;
        each * f64::from(step.rows * self.items().count.div_ceil(step.cores))
    }

    fn define(&self, b: &Builder) {
        let sizes =
            [self.rule.key_heads, self.rule.value_heads, self.rule.run(), self.rule.head_dim].map(u16::try_from);
        if let [Ok(key_heads), Ok(value_heads), Ok(run), Ok(head_dim)] = sizes {
            let (least_square, values) = (least_square(self.rule).to_bits(), self.values as u16);
            b.offer(Shortcut::DeltaChunks(lane::DeltaChunks {
                key_heads,
                value_heads,
                run,
                head_dim,
                values,
                least_square,
            }));
        }
        let at = self.scratch(b);
        let head = b.item() / (self.rule.head_dim / self.values);
        let chunk = Chunk::new(b, *self, &at, head);
        Item { b, kernel: self, at: &at, chunk, head, home: b.variable(NO_VERSION) }.define();
    }
}

/// Moves an item's data.
struct Item<'a, 'b> {
    b: &'b Builder,
    kernel: &'a DeltaChunks,
    at: &'a Scratch,
    chunk: Chunk<'a, 'b>,
    head: Scalar<'b>,
    /// The version that is known to hold the state of this chunk's start.
    home: Scalar<'b>,
}

type Transfer<'b> = fn(&'b Builder, [Scalar<'b>; 2], usize, u32);

fn read<'b>(b: &'b Builder, [record, bytes]: [Scalar<'b>; 2], offset: usize, at: u32) {
    b.read(STATE, record, offset, bytes, at);
}

fn write<'b>(b: &'b Builder, [record, bytes]: [Scalar<'b>; 2], offset: usize, at: u32) {
    b.write(STATE, record, offset, bytes, at);
}

impl<'b> Item<'_, 'b> {
    fn define(&self) {
        let Item { b, at, head, .. } = *self;
        let DeltaRule { key_heads, value_heads, head_dim, .. } = self.kernel.rule;
        let joined = Plane { operand: JOINED, width: (2 * key_heads + value_heads) * head_dim };
        let gate = |operand| Plane { operand, width: value_heads };
        for (operand, to) in [(A, at.constants), (DT_BIAS, at.constants + 64)] {
            gate(operand).read(b, 0u32, head & !15u32, 16, to);
        }
        self.chunk.prepare();
        b.await_inputs();
        let query = head / self.kernel.rule.run() % key_heads * head_dim;
        let runs = Runs {
            period: CHUNK as u32,
            read_row: &|[row, _, place]| {
                let key_at = place * self.kernel.key_bytes() + at.keys;
                joined.read(b, row, query + key_heads * head_dim, head_dim, key_at);
                joined.read(b, row, query, head_dim, key_at + CHUNK * self.kernel.key_bytes());
                joined.read(
                    b,
                    row,
                    b.item() * self.kernel.values + 2 * key_heads * head_dim,
                    self.kernel.values,
                    place * VALUE_BYTES + at.values,
                );
                for (operand, to) in [(ALPHA, at.gates), (BETA, at.gates + 64)] {
                    gate(operand).read(b, row, head & !15u32, 16, place * GATE_BYTES + to);
                }
            },
            load: &|version, place| self.load(version, place),
            work: &|run, read_next| self.work(run, read_next),
        };
        runs.define(b);
    }

    fn record(&self, version: Scalar<'b>) -> Scalar<'b> {
        version * self.kernel.item_count() + self.b.item()
    }

    fn move_state(&self, transfer: Transfer<'b>, version: Scalar<'b>) {
        let bytes = self.b.variable(self.kernel.state_bytes().min(MAX_BYTES as usize));
        let record = self.record(version);
        for done in (0..self.kernel.state_bytes()).step_by(MAX_BYTES as usize) {
            transfer(self.b, [record, bytes], done, self.at.state + done as u32);
        }
    }

    fn move_tail(&self, transfer: Transfer<'b>, version: Scalar<'b>, tokens: Scalar<'b>) {
        let (record, [changes, keys, _]) = (self.record(version), self.kernel.offsets());
        transfer(self.b, [record, (tokens + 1u32) * VALUE_BYTES], changes, self.at.tail);
        transfer(self.b, [record, tokens * self.kernel.key_bytes()], keys, self.at.keys);
    }

    fn load(&self, version: Scalar<'b>, place: Scalar<'b>) {
        let b = self.b;
        self.home.set(version);
        b.when(version.equals(NO_VERSION), || self.chunk.clear_state());
        b.when(version.differs(NO_VERSION), || self.move_state(read, version));
        b.when(place.differs(0u32), || self.move_tail(read, version, place));
        b.wait();
        self.chunk.take_up_state();
    }

    /// Sees to it that a version holds the state of the chunk's start, and waits.
    fn keep_state(&self, version: Scalar<'b>) {
        self.b.when(self.home.differs(version), || self.move_state(write, version));
        self.home.set(version);
        self.b.wait();
    }

    fn work(&self, Run { first_row, rows, place, kept_in }: Run<'b>, read_next: &dyn Fn()) {
        let (b, end) = (self.b, place + rows);
        let result = Plane { operand: RESULT, width: self.kernel.item_count() * self.kernel.values };
        b.wait();
        self.chunk.advance(place, end);
        b.errand(|| {
            b.each(rows, |index| {
                result.write(
                    b,
                    first_row + index,
                    b.item() * self.kernel.values,
                    self.kernel.values,
                    (place + index) * VALUE_BYTES + self.at.results,
                );
            })
        });
        b.when(end.less(CHUNK), || {
            b.when(kept_in.differs(NO_VERSION), || {
                self.chunk.flush_tail();
                self.move_tail(write, kept_in, end);
                self.keep_state(kept_in);
            });
        });
        read_next();
        b.when(end.equals(CHUNK), || {
            self.chunk.fold();
            self.home.set(NO_VERSION);
            b.when(kept_in.differs(NO_VERSION), || self.keep_state(kept_in));
        });
    }
}
