//! Machine code back to text.

use super::rv32::{ALU, FENCE};
use super::tensix;

/// One line for each word, the first of which is at `base`.
pub fn disassemble(base: u32, words: &[u32]) -> String {
    let line = |(index, &word): (usize, &u32)| {
        let address = base + 4 * index as u32;
        let text = if word & 3 == 3 { rv32(address, word) } else { tensix::describe(word.rotate_right(2)) };
        format!("{address:06x}  {}\n", text.unwrap_or_else(|| format!(".word {word:#010x}")))
    };
    words.iter().enumerate().map(line).collect()
}

fn rv32(address: u32, word: u32) -> Option<String> {
    let (to, a, b, funct3) = (word >> 7 & 31, word >> 15 & 31, word >> 20 & 31, word >> 12 & 7);
    let immediate = word as i32 >> 20;
    let sign = (word as i32 >> 31) as u32;
    Some(match (word & 0x7F, funct3) {
        _ if word == FENCE => "fence".into(),
        (0x37, _) => format!("lui x{to}, {:#x}", word >> 12),
        (0x03, 2) => format!("lw x{to}, {immediate}(x{a})"),
        (0x23, 2) => format!("sw x{b}, {}(x{a})", immediate & !31 | to as i32),
        (0x67, 0) => format!("jalr x{to}, {immediate}(x{a})"),
        (0x73, 2) => format!("csrrs x{to}, {immediate:#x}, x{a}"),
        (0x13, _) => {
            let name = ALU.iter().find_map(|&(_, _, known, _, name)| name.filter(|_| known == funct3))?;
            format!("{name} x{to}, x{a}, {immediate}")
        }
        (0x33, _) => format!("{} x{to}, x{a}, x{b}", ALU.iter().find(|op| (op.1, op.2) == (word >> 25, funct3))?.3),
        (0x63, _) => {
            let name = [Some("beq"), Some("bne"), None, None, Some("blt"), Some("bge"), Some("bltu"), Some("bgeu")];
            let distance = sign << 12 | (word >> 7 & 1) << 11 | (word >> 25 & 63) << 5 | (word >> 8 & 15) << 1;
            format!("{} x{a}, x{b}, {:06x}", name[funct3 as usize]?, address.wrapping_add(distance))
        }
        (0x6F, _) => {
            let distance = sign << 20 | word & 0xF_F000 | (word >> 20 & 1) << 11 | (word >> 21 & 0x3FF) << 1;
            format!("jal x{to}, {:06x}", address.wrapping_add(distance))
        }
        _ => return None,
    })
}
