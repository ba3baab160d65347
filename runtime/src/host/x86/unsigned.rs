//! A format's weights as unsigned bytes, which is how x86 multiplies them with signed ones.

use vttc_plan::tile::Format;

/// A 16-bit sum holds two products of an activation and a byte up to this.
pub const ROOM: usize = i16::MAX as usize / (2 * i8::MAX as usize);

pub struct Unsigned {
    /// Bytes count up from this weight.
    pub lowest: i32,
    /// The largest byte.
    pub range: usize,
    /// For each sheet, what a code adds to the byte.
    pub tables: [[u8; 16]; 2],
}

impl Unsigned {
    pub const fn of(format: &Format) -> Unsigned {
        let (mut lowest, mut range, mut tables, mut index) = (0, 0, [[0; 16]; 2], 0);
        while index < format.sheets.len() {
            let sheet = &format.sheets[index];
            let ((least, most), mut code) = (sheet.range(), 0);
            while code < 1 << sheet.bits {
                tables[index][code] = sheet.values[code].abs_diff(least);
                code += 1;
            }
            (lowest, range, index) = (lowest + least as i32, range + most.abs_diff(least) as usize, index + 1);
        }
        Unsigned { lowest, range, tables }
    }
}
