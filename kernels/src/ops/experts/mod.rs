//! A mixture of experts; [`vttc_plan::experts`] has its terms and its records.
//!
//! The experts' matrices are spread over the banks, and are in no stream. Any core can then take any part of any
//! expert, and while a router runs, DRAM goes on filling the rings with the weights that are known.

mod bunches;
mod chunks;
mod combine;
mod dense;
mod digits;
mod dispatch;
mod group;
mod heads;
mod product;
mod route;
mod sort;
mod steering;
mod teams;

use vttc_ir::Precision;
use vttc_plan::activations::{Activations, MAX_TOKENS, OCTET};
use vttc_plan::experts::{Mixture, ROUTES_IN_RECORD};
use vttc_plan::tile::TILE_COLUMNS;

pub use self::combine::{Combine, SHARED, SHARED_GATE};
pub use self::dense::DenseExperts;
pub use self::digits::RowDigits;
pub use self::dispatch::{Dispatch, SECOND};
pub use self::group::Grouping;
pub use self::heads::{Join, RouteToAll};
pub use self::product::BlockExperts;
pub use self::route::{Router, SCALES};
pub use self::sort::{SORTED, Sorting};
use crate::{Name, Operand, Records, Route, RowSet, Rows};

/// Each row's route.
pub const ROUTES: Name = Name("routes");
/// The table of groups, or in a trace of one row its route.
pub const GROUPS: Name = Name("groups");
pub const BIASES: Name = Name("biases");

/// A core holds a group's quantised activations in scratch memory, and a smaller group is taken if they exceed this.
const GROUP_BYTES: usize = 192 << 10;

/// What all the kernels of a layer know.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    pub mixture: Mixture,
    pub row_set: RowSet,
    /// How many items share work whose amount only the step knows.
    pub shares: u32,
}

/// The most choices in a group, for these widths of quantised activations.
pub fn group_size(Mixture { experts, chosen, rows, .. }: Mixture, inputs: &[(usize, Precision)]) -> u32 {
    let fits = |&tokens: &u32| {
        let bytes = |precision| Activations { tokens, digits: crate::digits(precision) }.record_bytes() as usize;
        inputs.iter().all(|&(width, precision)| width.div_ceil(TILE_COLUMNS) * bytes(precision) <= GROUP_BYTES)
    };
    // Where few experts fill more, groups have two octets, and fewer bytes move.
    let most = if rows * chosen <= experts * OCTET { 2 * OCTET } else { MAX_TOKENS };
    let mut sizes = [MAX_TOKENS, 2 * OCTET].into_iter().filter(|&size| size <= most.min(rows));
    if rows == 1 { 1 } else { sizes.find(fits).unwrap_or(OCTET) }
}

impl Layer {
    /// Into how many parts of up to `size` the choices of so many rows are cut, if each expert's last is half full.
    fn likely_parts(&self, rows: u32, size: u32) -> f64 {
        let [choices, experts] = [rows * self.mixture.chosen, self.mixture.experts].map(f64::from);
        (choices / f64::from(size) + experts / 2.0).max(experts).min(choices)
    }

    fn routes(&self) -> Records {
        Records::list(
            self.mixture.routes_record_bytes() as usize,
            self.mixture.rows.div_ceil(ROUTES_IN_RECORD) as usize,
        )
    }

    fn table(&self) -> Records {
        Records::list(self.mixture.table_bytes() as usize, 1)
    }

    fn groups_operand(&self) -> Operand {
        if self.mixture.has_table() { GROUPS.read(self.table()).by(Route::Local) } else { GROUPS.read(self.routes()) }
    }

    /// `width` f32 values for each choice.
    fn for_each_choice(&self, width: usize) -> Records {
        Records { rows: Rows::Fixed(self.mixture.choices()), ..Records::vector(width) }
    }

    fn activations(&self, precision: Precision) -> Activations {
        Activations { tokens: self.mixture.group_size, digits: crate::digits(precision) }
    }

    /// `width` quantised values for each group.
    fn for_each_group(&self, width: usize, precision: Precision) -> Records {
        let rows = Rows::Fixed(self.mixture.most_groups());
        Records::new(self.activations(precision).record_bytes() as usize, rows, width.div_ceil(TILE_COLUMNS))
    }

    /// The operand with every expert's biases.
    fn biases(&self, outputs: usize) -> Operand {
        BIASES.read(Records::vector(self.mixture.experts as usize * outputs)).looked_up()
    }
}
