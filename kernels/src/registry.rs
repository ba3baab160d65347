//! The one table of what is supported. Admission, dispatch, the docs and the tests all go by it.

use vttc_ir::Encoding;
use vttc_plan::tile::{BAND_ROWS, Format, TILE_COLUMNS};

/// How a matrix of some encoding is multiplied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// As integer planes, on the matrix unit.
    Tiles(&'static Format),
    /// As floats, on the SFPU. Fusion may have 16-bit floats [rounded](crate::layout::Role::Rounded) instead.
    Dense,
}

pub fn method(encoding: Encoding) -> Option<Method> {
    if encoding.is_dense() { Some(Method::Dense) } else { Format::by_id(encoding as u32).map(Method::Tiles) }
}

pub fn has_kernel(encoding: Encoding) -> bool {
    method(encoding).is_some()
}

pub fn supported() -> impl Iterator<Item = Encoding> {
    Encoding::all().filter(|encoding| has_kernel(*encoding))
}

/// The table of weight types in the docs.
pub fn markdown_table() -> String {
    let row = |encoding: Encoding| {
        let file = (8 * encoding.block_bytes()) as f64 / encoding.block_weights() as f64;
        let (stored, unit) = match Format::by_id(encoding as u32) {
            Some(format) => {
                ((8 * format.band_bytes(TILE_COLUMNS)) as f64 / (BAND_ROWS * TILE_COLUMNS) as f64, "matrix unit")
            }
            None => (file, "SFPU"),
        };
        format!("| {encoding} | {file:.2} | {stored:.2} | {:.3} | {unit} |\n", stored / file)
    };
    let head = "| Type | Bits per weight in the file | In the plan | Ratio | Runs on |\n|---|--:|--:|--:|---|\n";
    supported().map(row).fold(head.into(), |table: String, row| table + &row)
}
