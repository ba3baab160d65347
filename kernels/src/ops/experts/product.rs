//! The product with experts of a block format. Its arithmetic is that of [`Product`].
//!
//! The work comes in *pieces*, each a band of one group's expert. Each core has one item, which takes a run of its
//! [`Team`]'s pieces, so that it needs few groups' activations. It reads the weights itself, in [`Chunks`].

use vttc_isa::noc::MAX_BYTES;
use vttc_plan::activations::MAX_TOKENS;
use vttc_plan::experts::{ExpertProduct, Mixture};
use vttc_plan::tile::{BAND_ROWS, TILE_COLUMNS};

use super::chunks::Chunks;
use super::steering::Steering;
use super::teams::Team;
use super::{BIASES, Layer};
use crate::builder::{Builder, Scalar, Statement};
use crate::ops::common::limits;
use crate::ops::product::{Addend, Product, WEIGHTS, band};
use crate::{Cost, Items, Kernel, Operand, PromptStep, RESULT, Records, Timing, X};

/// Of a band's outputs for one choice.
const BAND_BYTES: u32 = 4 * BAND_ROWS as u32;
const BANDS_IN_RECORD: usize = TILE_COLUMNS / BAND_ROWS;
/// The words of the routine that are outside its loop over tiles.
const FRAME_WORDS: f64 = 200.0;
/// In a prompt, fetching activations and writing results add half to the products' time.
const WITH_TRANSFERS: f64 = 1.5;
/// Each of a layer's three products bears a third of the time to group and dispatch the choices.
const CLOCKS_PER_CHOICE: f64 = 40.0;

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
        let (columns, Timing { words, clocks_per_word, .. }) = (self.product.columns, timing);
        let pieces = f64::from(self.layer.mixture.chosen * self.bands()) / f64::from(self.cores);
        let copies = if columns > TILE_COLUMNS && !columns.is_multiple_of(TILE_COLUMNS) { 2.0 } else { 1.0 };
        let band = (words - FRAME_WORDS) / copies * columns.div_ceil(TILE_COLUMNS) as f64 + FRAME_WORDS;
        Cost::each_item(pieces.max(1.0) * band * clocks_per_word)
    }

    fn prompt_clocks(&self, step: PromptStep) -> f64 {
        let Mixture { experts, chosen, group_size, .. } = self.layer.mixture;
        let (choices, tiles) = (step.rows * chosen, self.bands() * self.product.columns.div_ceil(TILE_COLUMNS) as u32);
        // On average, each expert's last group is half full.
        let groups = (choices / group_size + experts / 2).min(choices);
        let products = f64::from(groups * tiles) * self.product.tile_clocks(choices.div_ceil(groups) + 4);
        step.shared(WITH_TRANSFERS * products, self.cores) + CLOCKS_PER_CHOICE * f64::from(choices)
    }

    fn define(&self, b: &Builder) {
        if !self.starts_early {
            b.await_inputs();
        }
        let steering = Steering::new(b, self.layer.mixture);
        // Every team needs all the groups' activations, which for many rows are large.
        let team = Team::new(b, self.cores, self.banks, self.layer.mixture.rows <= MAX_TOKENS);
        let [first, end] = [team.rank, team.rank + 1u32].map(|rank| self.first_piece(b, steering, team, rank));
        b.when(first.less(end), || self.pieces(b, steering, team, [b.variable(first), end]));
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
    fn bands(&self) -> u32 {
        (self.product.outputs / BAND_ROWS) as u32
    }

    fn is_biased(&self) -> bool {
        self.product.addend != Addend::None
    }

    /// Which of its team's pieces the core of this rank starts with, such that all take about as long.
    fn first_piece<'b>(&self, b: &'b Builder, steering: Steering<'b>, team: Team<'b>, rank: Scalar<'b>) -> Scalar<'b> {
        let (bands, groups) = (self.bands(), steering.group_count());
        let part_of = |total: Scalar<'b>| {
            let is_staggered = b.yielding(|to| Statement::Argument { to, index: b.operand_count() });
            let (each, odd) = total.split(team.size);
            rank * each + (rank * odd + is_staggered * (team.size / 2u32)) / team.size
        };
        if !self.layer.mixture.has_table() {
            return part_of(team.pieces_before(groups * bands));
        }
        // A relay mostly waits for DRAM, which takes as long for any group. Otherwise the time goes by the octets.
        let [of_group, of_octet] = match band::relay(&self.product.stored(), self.product.safe_codes) {
            Some(relay) if !relay.goes_by_tile() => [6u32, 1],
            Some(_) => [4, 1],
            None => [1, 2],
        };
        let time_before = |group: Scalar<'b>| group * of_group + steering.octets_before(group) * of_octet;
        let start = part_of(time_before(groups) * bands);
        let (group, step) = (b.variable(0u32), b.variable(1u32 << self.layer.mixture.most_groups().ilog2()));
        b.repeat(|| {
            let later = (group + step).min(groups - 1u32).max(0u32);
            b.when(start.at_least(time_before(later) * bands), || group.set(later));
            step.set(step / 2u32);
            step.at_least(1u32)
        });
        let before = time_before(group);
        let band = (start - before * bands) / (time_before(group + 1u32) - before);
        team.pieces_before((group * bands + band).max(0u32).min(groups * bands))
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
            (b.scratch(tiles * record_bytes as usize), b.scratch(2 * BAND_BYTES as usize));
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
                if self.is_biased() {
                    let (record, place) = weights.record.split(BANDS_IN_RECORD);
                    (0..2).for_each(|copy| {
                        b.read(BIASES, record, place * BAND_BYTES, BAND_BYTES, biases_at + copy * BAND_BYTES)
                    });
                }
                piece.increase(1u32);
                weights.following.set(-1);
                b.when(piece.less(end), || weights.following.set(record_of(piece)));

                // Taking the first tile waits for those reads, and for the writes of the piece before.
                let members = steering.members(group);
                let source = band::Source { activations_at, biases_at, next_tile: &|bytes| weights.take(bytes) };
                let staged = band::multiply_from(b, &product, safe, members.count, source);
                let (record, place) = own.split(BANDS_IN_RECORD);
                let offset = place * BAND_BYTES;
                b.each(members.count, |row| {
                    let record = steering.choice(members.first + row) * product.row_records + record;
                    b.write(RESULT, record, offset, BAND_BYTES, row * BAND_BYTES + staged);
                });
                piece.less(end)
            })
        });
    }
}
