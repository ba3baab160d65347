//! The product with experts of a block format. Its arithmetic is that of [`Product`].
//!
//! The work comes in *pieces*, each a band of one group's expert. Each core has one item, which takes a run of its
//! [`Team`]'s pieces, so that it needs few groups' activations. It reads the weights itself, in [`Chunks`].
//! A wide trace goes by [bunches](super::bunches) where it can.

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::activations::{MAX_TOKENS, OCTET};
use vttc_plan::experts::{BUNCH_GROUPS, ExpertProduct, Mixture};
use vttc_plan::tile::{BAND_ROWS, TILE_COLUMNS};

use super::chunks::Chunks;
use super::steering::{Members, Steering};
use super::teams::Team;
use super::{BIASES, Layer};
use crate::builder::{Builder, IntoScalar, Scalar, Statement};
use crate::ops::common::limits;
use crate::ops::product::{Addend, Product, WEIGHTS, band};
use crate::{Cost, Items, Kernel, Operand, PromptStep, RESULT, Records, Timing, X};

/// Of a band's outputs for one choice.
pub(super) const BAND_BYTES: u32 = 4 * BAND_ROWS as u32;
pub(super) const BANDS_IN_RECORD: usize = TILE_COLUMNS / BAND_ROWS;
/// The words of the routine that are outside its loop over tiles.
const FRAME_WORDS: f64 = 200.0;
/// In a prompt, fetching activations and waiting for the slowest core add this much to the products' time.
const WITH_WAITS: f64 = 1.07;
/// All cores ask for their first chunks at once, which takes as long as so many single reads.
const FIRST_CHUNK_WAITS: f64 = 2.5;
/// Roughly what a tile takes for a lone row, without its pre-pass (emulated).
const LONE_TILE_CLOCKS: u32 = 700;
/// Cores that can take so many bytes in a clock always have a request waiting at their bank, which gives 47.
const BUSY_BANK_BYTES: u32 = 60;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockExperts {
    pub layer: Layer,
    /// Of one group and one expert. Its addend is a vector if the experts have biases.
    pub product: Product,
    /// See [`ExpertProduct::starts_early`].
    pub starts_early: bool,
    /// All groups have the same activations.
    pub has_one_input: bool,
    /// Its odd pieces go to other cores than those of the product before it, in the same stage.
    pub is_staggered: bool,
    pub cores: u32,
    pub banks: u32,
}

/// The groups or the bunches of a step.
pub(super) struct Load<'b> {
    pub count: Scalar<'b>,
    pub most: u32,
    /// How long a band of each of the first so many takes, in any unit.
    pub time_before: Box<dyn Fn(Scalar<'b>) -> Scalar<'b> + 'b>,
}

impl Kernel for BlockExperts {
    fn name(&self) -> String {
        format!("experts' {}", self.product.name())
    }

    fn operands(&self) -> Vec<Operand> {
        let (layer, Product { format, outputs, columns, precision, .. }) = (self.layer, self.product);
        let weights = Records::list(format.band_bytes(columns), layer.mixture.experts as usize * self.bands() as usize);
        let mut operands = vec![
            Operand::step(),
            WEIGHTS.read(weights).looked_up(),
            X.read(layer.for_each_group(columns, precision)),
            RESULT.written(layer.for_each_choice(outputs)),
            layer.groups_operand(),
        ];
        operands.extend(self.is_biased().then(|| layer.biases(outputs)));
        operands
    }

    fn items(&self) -> Items {
        Items::per_step(self.cores as usize)
    }

    fn limits(&self) -> Result<(), String> {
        limits::whole_vectors(self.product.outputs)
    }

    fn cost(&self, timing: Timing) -> Cost {
        let most_pieces = f64::from((self.layer.mixture.chosen * self.bands()).div_ceil(self.cores));
        let tiles = f64::from(self.tiles()) * self.product.lone_tile_clocks(timing, FRAME_WORDS);
        Cost::each_item(
            most_pieces * (tiles + FRAME_WORDS * timing.clocks_per_word) + FIRST_CHUNK_WAITS * timing.dram_wait,
        )
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        let [bunches, groups, octets] = self.likely_parts(step.rows);
        let band = match self.relay_for_bunches().map(|relay| self.piece_clocks(relay).map(f64::from)) {
            Some([of_bunch, of_group, of_octet]) => bunches * of_bunch + groups * of_group + octets * of_octet,
            None => groups * f64::from(self.tiles()) * self.product.tile_clocks((octets / groups) as u32 * OCTET + 1),
        };
        step.shared(WITH_WAITS * band * f64::from(self.bands()), self.cores)
    }

    fn define(&self, b: &Builder) {
        if !self.starts_early {
            b.await_inputs();
        }
        let steering = Steering::new(b, self.layer.mixture);
        // Every team needs all the groups' activations, which for many rows are large.
        let team = Team::new(b, self.cores, self.banks, self.layer.mixture.rows <= MAX_TOKENS);
        let by_bunches = self.relay_for_bunches();
        let load =
            by_bunches.map_or_else(|| self.load_of_groups(steering), |relay| self.load_of_bunches(steering, relay));
        let [first, end] = [team.rank, team.rank + 1u32].map(|rank| self.first_piece(b, &load, team, rank));
        b.when(first.less(end), || match by_bunches {
            Some(relay) => self.pieces_of_bunches(b, relay, steering, team, [b.variable(first), end]),
            None => self.pieces(b, steering, team, [b.variable(first), end]),
        });
        b.wait();
    }

    fn routine_key(&self) -> String {
        format!("{:?}", BlockExperts { is_staggered: false, ..*self })
    }

    fn arguments(&self) -> Vec<u32> {
        vec![self.is_staggered.into()]
    }

    fn reads_experts(&self) -> Option<Mixture> {
        Some(self.layer.mixture)
    }

    fn as_expert_product(&self) -> Option<ExpertProduct> {
        let BlockExperts { layer, product, starts_early, .. } = *self;
        Some(ExpertProduct { mixture: layer.mixture, product: product.stored(), bands: self.bands(), starts_early })
    }
}

impl BlockExperts {
    pub(super) fn bands(&self) -> u32 {
        (self.product.outputs / BAND_ROWS) as u32
    }

    pub(super) fn tiles(&self) -> u32 {
        self.product.columns.div_ceil(TILE_COLUMNS) as u32
    }

    /// The bunches, the groups and the octets of so many rows.
    pub(super) fn likely_parts(&self, rows: u32) -> [f64; 3] {
        let size = self.layer.mixture.group_size;
        [BUNCH_GROUPS * size, size, OCTET].map(|size| self.layer.likely_parts(rows, size))
    }

    fn is_biased(&self) -> bool {
        self.product.addend != Addend::None
    }

    /// Starts to read the biases of the band that is this record of the weights, twice over.
    pub(super) fn read_biases<'b>(&self, b: &'b Builder, band: Scalar<'b>, to: Scalar<'b>) {
        if self.is_biased() {
            let (record, place) = band.split(BANDS_IN_RECORD);
            (0..2).for_each(|copy| b.read(BIASES, record, place * BAND_BYTES, BAND_BYTES, to + copy * BAND_BYTES));
        }
    }

    /// Starts to write the results of a group's members for a band.
    pub(super) fn write<'b>(
        &self,
        b: &'b Builder,
        steering: Steering<'b>,
        members: Members<'b>,
        band: Scalar<'b>,
        from: Scalar<'b>,
    ) {
        let ((record, place), row_records) = (band.split(BANDS_IN_RECORD), self.product.stored().row_records);
        let offset = place * BAND_BYTES;
        b.each(members.count, |row| {
            let record = steering.choice(members.first + row) * row_records + record;
            b.write(RESULT, record, offset, BAND_BYTES, row * BAND_BYTES + from);
        });
    }

    fn load_of_groups<'b>(&self, steering: Steering<'b>) -> Load<'b> {
        // A relay mostly waits for DRAM, which takes as long for any group. Otherwise the time goes by the octets.
        let [of_group, of_octet] = match band::relay(&self.product.stored(), self.product.safe_codes) {
            Some(relay) if !relay.needs_pre_pass() => [6u32, 1],
            Some(_) => [4, 1],
            None => [1, 2],
        };
        let time_before =
            Box::new(move |group: Scalar<'b>| group * of_group + steering.octets_before(group) * of_octet);
        Load { count: steering.group_count(), most: self.layer.mixture.most_groups(), time_before }
    }

    /// For a lone row: whether a bank is kept busy if only as many cores work as can have equal shares. The odd pieces of
    /// a few cores would otherwise come last, and leave it mostly idle.
    fn has_cores_to_spare(&self) -> bool {
        let (pieces, cores) =
            ((self.layer.mixture.chosen * self.bands()).div_ceil(self.banks), self.cores / self.banks);
        let working = pieces.div_ceil(pieces.div_ceil(cores.max(1)));
        let tile_clocks = LONE_TILE_CLOCKS + self.product.pre_pass_clocks();
        working * self.product.format.tile_bytes(TILE_COLUMNS) as u32 >= BUSY_BANK_BYTES * tile_clocks
    }

    /// Which of its team's pieces the core of this rank starts with, such that all take about as long.
    fn first_piece<'b>(&self, b: &'b Builder, load: &Load<'b>, team: Team<'b>, rank: Scalar<'b>) -> Scalar<'b> {
        let (bands, groups, time_before) = (self.bands(), load.count, &load.time_before);
        let part_of = |total: Scalar<'b>, shift: Scalar<'b>| {
            let (each, odd) = total.split(team.size);
            rank * each + (rank * odd + shift) / team.size
        };
        let is_staggered = b.yielding(|to| Statement::Argument { to, index: b.operand_count() });
        if !self.layer.mixture.has_table() {
            let all = team.pieces_before(groups * bands);
            return match self.has_cores_to_spare() {
                true => (rank * all.div_ceil(team.size)).min(all),
                false => part_of(all, is_staggered * (team.size / 2u32)),
            };
        }
        let start = part_of(time_before(groups) * bands, 0u32.scalar(b));
        let (group, step) = (b.variable(0u32), b.variable(1u32 << load.most.ilog2()));
        b.repeat(|| {
            let later = (group + step).min(groups - 1u32).max(0u32);
            b.when(start.at_least(time_before(later) * bands), || group.set(later));
            step.set(step / 2u32);
            step.at_least(1u32)
        });
        // The group's time is cut into the team's own pieces, since those do not lie evenly among its bands.
        let [before, after] = [group, group + 1u32].map(|group| time_before(group) * bands);
        let [first, end] = [group, group + 1u32].map(|group| team.pieces_before(group * bands));
        let within = ((start - before) * (end - first) + is_staggered * ((after - before) / 2u32)) / (after - before);
        (first + within).max(0u32).min(team.pieces_before(groups * bands))
    }

    fn pieces<'b>(&self, b: &'b Builder, steering: Steering<'b>, team: Team<'b>, [piece, end]: [Scalar<'b>; 2]) {
        let (product, safe, bands) = (self.product.stored(), self.product.safe_codes, self.bands());
        let record_of = |piece: Scalar<'b>| {
            let place @ (group, _) = team.piece(piece, bands);
            let expert = steering.expert(group);
            expert * bands + team.band(place, expert, bands)
        };
        let weights = Chunks::start(b, self.product.format, self.product.columns, record_of(piece));
        if self.starts_early {
            b.await_inputs();
        }
        let (record_bytes, tiles) = (product.activations().record_bytes(), self.product.columns.div_ceil(TILE_COLUMNS));
        let (activations_at, biases_at) =
            (b.scratch(tiles * record_bytes as usize), b.scratch(2 * BAND_BYTES as usize).scalar(b));
        let held = b.variable(-1);
        band::with_activations(b, &product, safe, || {
            b.repeat(|| {
                let (group, own) = (b.variable(team.piece(piece, bands).0), weights.record % bands);
                b.when(if self.has_one_input { held.less(0u32) } else { held.differs(group) }, || {
                    held.set(group);
                    b.each(tiles, |tile| {
                        for done in (0..record_bytes).step_by(MAX_BYTES as usize) {
                            let to = tile * record_bytes + (activations_at + done);
                            b.read(X, group * tiles + tile, done, (record_bytes - done).min(MAX_BYTES), to);
                        }
                    });
                });
                self.read_biases(b, weights.record, biases_at);
                piece.increase(1u32);
                weights.following.set(-1);
                b.when(piece.less(end), || weights.following.set(record_of(piece)));

                // Taking the first tile waits for those reads, and for the writes of the piece before.
                let members = steering.members(group);
                let source = band::Source {
                    activations_at: activations_at.scalar(b),
                    biases_at,
                    next_tile: &|bytes| weights.take(bytes),
                };
                let staged = band::multiply_from(b, &product, safe, members.count, source);
                self.write(b, steering, members, own, staged);
                piece.less(end)
            })
        });
    }
}
