//! The arithmetic of RV32IM, Zba and Zbb. `None` means that there is no such instruction.

use crate::field;

#[inline(always)]
pub(super) fn with_immediate(function: u32, a: u32, immediate: u32) -> Option<u32> {
    let amount = immediate & 31;
    Some(match (function, immediate & 0xFFF) {
        (0, _) => a.wrapping_add(immediate),
        (2, _) => ((a as i32) < immediate as i32).into(),
        (3, _) => (a < immediate).into(),
        (4, _) => a ^ immediate,
        (6, _) => a | immediate,
        (7, _) => a & immediate,
        (1, 0..=31) => a << amount,
        (1, 0x600) => a.leading_zeros(),
        (1, 0x601) => a.trailing_zeros(),
        (1, 0x602) => a.count_ones(),
        (1, 0x604) => a as i8 as u32,
        (1, 0x605) => a as i16 as u32,
        (5, 0..=31) => a >> amount,
        (5, 0x400..=0x41F) => (a as i32 >> amount) as u32,
        (5, 0x600..=0x61F) => a.rotate_right(amount),
        (5, 0x287) => u32::from_le_bytes(a.to_le_bytes().map(|byte| if byte == 0 { 0 } else { 0xFF })),
        (5, 0x698) => a.swap_bytes(),
        _ => return None,
    })
}

#[inline(always)]
pub(super) fn with_registers(group: u32, function: u32, a: u32, b: u32, b_register: u32) -> Option<u32> {
    let (signed_a, signed_b) = (a as i32, b as i32);
    Some(match (group, function) {
        (0, 0) => a.wrapping_add(b),
        (0, 1) => a << (b & 31),
        (0, 2) => (signed_a < signed_b).into(),
        (0, 3) => (a < b).into(),
        (0, 4) => a ^ b,
        (0, 5) => a >> (b & 31),
        (0, 6) => a | b,
        (0, 7) => a & b,
        (1, 0) => a.wrapping_mul(b),
        (1, 1) => ((i64::from(signed_a) * i64::from(signed_b)) >> 32) as u32,
        (1, 2) => ((i64::from(signed_a) * i64::from(b)) >> 32) as u32,
        (1, 3) => ((u64::from(a) * u64::from(b)) >> 32) as u32,
        (1, 4 | 5) if b == 0 => u32::MAX,
        (1, 6 | 7) if b == 0 => a,
        (1, 4) => signed_a.wrapping_div(signed_b) as u32,
        (1, 5) => a / b,
        (1, 6) => signed_a.wrapping_rem(signed_b) as u32,
        (1, 7) => a % b,
        (0x04, 4) if b_register == 0 => a & 0xFFFF,
        (0x05, 4) => signed_a.min(signed_b) as u32,
        (0x05, 5) => a.min(b),
        (0x05, 6) => signed_a.max(signed_b) as u32,
        (0x05, 7) => a.max(b),
        (0x10, 2 | 4 | 6) => (a << (function / 2)).wrapping_add(b),
        (0x20, 0) => a.wrapping_sub(b),
        (0x20, 4) => !(a ^ b),
        (0x20, 5) => (signed_a >> (b & 31)) as u32,
        (0x20, 6) => a | !b,
        (0x20, 7) => a & !b,
        (0x30, 1) => a.rotate_left(b & 31),
        (0x30, 5) => a.rotate_right(b & 31),
        _ => return None,
    })
}

#[inline(always)]
pub(super) fn compare(function: u32, a: u32, b: u32) -> Option<bool> {
    let holds = match function >> 1 {
        0 => a == b,
        2 => (a as i32) < b as i32,
        3 => a < b,
        _ => return None,
    };
    Some(holds != (function & 1 == 1))
}

pub(super) fn branch_offset(word: u32) -> u32 {
    ((word as i32 >> 31) as u32) << 12 | field(word, 7, 1) << 11 | field(word, 25, 6) << 5 | field(word, 8, 4) << 1
}

pub(super) fn jump_offset(word: u32) -> u32 {
    ((word as i32 >> 31) as u32) << 20 | word & 0xFF000 | field(word, 20, 1) << 11 | field(word, 21, 10) << 1
}
