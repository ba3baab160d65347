//! The SFPU: which instructions it takes, when they issue, and its loads and stores. All lanes are always enabled.

use super::lanes::{self, Lanes};
use super::{Tensix, dst};
use crate::races::units::Unit;
use crate::{Parameters, Refusal, field};

pub(super) struct VectorUnit {
    registers: [Lanes; 16],
    lanes_enabled: bool,
    /// Whether the lanes' flags, once changed, would switch lanes off.
    predicated: bool,
    /// A bit for the register that the last instruction writes late, and when that is done.
    late: (u32, u64),
}

impl VectorUnit {
    pub fn new(fresh: bool, word: &mut impl FnMut() -> u32) -> VectorUnit {
        let mut registers = [[0; 32]; 16];
        let constants = [0x3F56_594B, 0, 0x3F80_0000, 0xBF80_0000, 0x3B00_0000, 0xBF2C_C4C7, 0xBEB0_8FF9];
        registers[8..].iter_mut().zip(constants).for_each(|(register, value)| register.fill(value));
        registers[15] = std::array::from_fn(|lane| 2 * lane as u32);
        if !fresh {
            (0..8).chain(11..15).for_each(|register| registers[register].fill_with(&mut *word));
        }
        VectorUnit { registers, lanes_enabled: fresh, predicated: true, late: (0, 0) }
    }
}

/// How an instruction uses the registers, with one bit for each.
#[derive(Default)]
struct Use {
    reads: u32,
    /// The reads for which the chip forgets to wait.
    unguarded: u32,
    late_write: u32,
    /// It holds the unit until it is done.
    slow: bool,
}

#[inline(always)]
fn examine(word: u32) -> Option<Use> {
    let [d, c, b, a, wide_d] = [4, 8, 12, 16, 20].map(|low| 1 << field(word, low, 4));
    let (mode, wide_mode, immediate) = (word & 15, field(word, 16, 4), field(word, 12, 12));
    let plain = |reads| Use { reads, ..Use::default() };
    let unguarded = |reads, unguarded| Use { reads: reads | unguarded, unguarded, ..Use::default() };
    let late = |reads| Use { reads, late_write: d, ..Use::default() };
    Some(match word >> 24 {
        0x70 if matches!(wide_mode, 3 | 4) && wide_d < 1 << 8 => plain(0),
        0x72 if matches!(wide_mode, 3 | 4) && wide_d < 1 << 12 => plain(wide_d),
        0x71 if matches!(wide_mode, 0..=2 | 4) && wide_d < 1 << 8 => plain(0),
        0x71 if matches!(wide_mode, 8 | 10) && wide_d < 1 << 8 => plain(wide_d),
        0x70..=0x72 => return None,
        0x91 if mode == 0 && matches!(field(word, 4, 4), 11..=14) || word & 0xFF == 0xB1 => unguarded(0, 1),
        // Puts the lanes' configuration back to its default.
        0x91 if word & 0xFF == 0xF1 => plain(0),
        0x92 if matches!(mode, 0 | 1 | 9) && d < 1 << 12 => Use { slow: true, ..unguarded(0, c | d) },
        _ if d >= 1 << 8 => return None,
        0x74 | 0x75 => late(d),
        0x84 => late(a | b | c),
        0x98 if c == 1 << 9 => late(a | b),
        0x76 if mode <= 1 && !(0x80..0xF80).contains(&immediate) => plain(c),
        0x79 if mode <= 10 && mode & 3 != 3 => unguarded(c, if mode & 1 == 0 { d } else { 0 }),
        0x7A if matches!(mode, 5 | 7) => plain(c),
        0x7A if matches!(mode, 1 | 3) => unguarded(0, d),
        0x7A if matches!(mode, 0 | 2) && immediate == 0 => unguarded(c, d),
        0x7C if mode <= 2 => plain(c),
        0x7E | 0x7F if mode == 1 => unguarded(c, b),
        0x7E | 0x7F | 0x89 | 0x8D if mode == 0 && immediate == 0 => plain(c | d),
        0x89 if mode == 1 => plain(c),
        0x80 => plain(c),
        0x82 if mode == 1 => plain(c),
        0x82 if mode == 2 && immediate == 0 => plain(c | d),
        0x8A if mode == 0 && immediate == 0 || mode == 10 && immediate != 1 => plain(0),
        0x8C => plain(0xFF),
        0x8F => plain(0),
        0x90 if matches!(mode, 0 | 3) => plain(c),
        0x94 if matches!(mode, 3 | 4) => Use { slow: true, ..unguarded(0, c) },
        0x96 | 0x97 if mode == 8 => plain(c | d),
        _ => return None,
    })
}

impl Tensix {
    #[inline(always)]
    pub(super) fn vector_instruction(
        &mut self,
        index: usize,
        word: u32,
        parameters: &Parameters,
    ) -> Result<(), Refusal> {
        let Some(uses) = examine(word) else {
            refuse!("this form of the SFPU instruction {word:#010x} is not modelled")
        };
        let opcode = word >> 24;
        let mut earliest = if uses.reads & self.vector.late.0 != 0 { self.vector.late.1 } else { 0 };
        if opcode == 0x8A {
            self.vector.lanes_enabled = true;
            self.vector.predicated = if word & 15 == 10 { word & 0x1000 != 0 } else { self.vector.predicated };
        } else if opcode == 0x79 && word & 12 != 4 {
            require!(!self.vector.predicated, "this SFPIADD would switch lanes off, which is not modelled; use mode 4");
        }
        if let Some(hazards) = &self.hazards {
            require!(self.vector.lanes_enabled, "the SFPU's lanes were never enabled with SFPENCC");
            let written_late = examine(hazards.previous[index]).map_or(0, |previous| previous.late_write);
            require!(
                uses.unguarded & written_late == 0,
                "race: the chip does not wait for the MAD before this; add an SFPNOP"
            );
        }
        let mut half = None;
        if opcode == 0x70 || opcode == 0x72 {
            let which = self.move_vector(index, word)?;
            earliest = earliest.max(self.dst.last_matrix[which] + parameters.dst_turnaround);
            half = Some(which);
        } else if self.arithmetic {
            let uniform = || self.vector.registers[0].iter().all(|&lane| lane == self.vector.registers[0][0]);
            require!(
                opcode != 0x91 || word & 1 != 0 || uniform(),
                "SFPCONFIG needs the same value in all lanes of LReg 0"
            );
            lanes::compute(&mut self.vector.registers, word);
        }
        let start = self.enter(index, Unit::Vector, earliest);
        let done = start + parameters.vector_latency;
        self.occupy(index, Unit::Vector, if uses.slow { done } else { start + 1 }, done);
        self.vector.late = (uses.late_write, done);
        if let Some(half) = half {
            self.dst.last_vector[half] = start;
        }
        Ok(())
    }

    /// SFPLOAD and SFPSTORE move the even or the odd columns of four rows. Returns the half of Dst that they are in.
    fn move_vector(&mut self, index: usize, word: u32) -> Result<usize, Refusal> {
        let (address, stores) = (self.threads[index].dst_row(word)?, word >> 24 == 0x72);
        require!(address % 2 == 0, "the SFPU's Dst address {address} is odd");
        let (rows, odd) = (dst::rows(address & !3, 4)?, address >> 1 & 1);
        if let Some(hazards) = &mut self.hazards {
            require!(
                self.held_pack.is_none_or(|held| held.1 != address / 256),
                "the SFPU uses a half of Dst in the middle of the packer's run; pack after the last store"
            );
            require!(
                !(self.arithmetic && self.dst.has_cleared(rows.clone())),
                "the SFPU uses rows of Dst from {} on, which are undefined from a ZEROACC until another unit writes them",
                rows.start
            );
            let issued = hazards.issue(index, Unit::Vector);
            hazards.use_dst(issued, rows.clone(), stores)?;
        }
        if self.arithmetic {
            let flushes = field(word, 16, 4) == 3;
            let register = &mut self.vector.registers[field(word, 20, 4) as usize];
            for (row, lanes) in rows.zip(register.as_chunks_mut::<8>().0) {
                if stores {
                    for (pair, &lane) in self.dst.row_to_write(row).as_chunks_mut::<2>().0.iter_mut().zip(&*lanes) {
                        pair[odd] = if flushes && field(lane, 23, 8) == 0 { lane & 1 << 31 } else { lane };
                    }
                } else {
                    lanes
                        .iter_mut()
                        .zip(self.dst.row(row).as_chunks::<2>().0)
                        .for_each(|(lane, pair)| *lane = pair[odd]);
                }
            }
        }
        self.threads[index].apply_address_mode(field(word, 13, 3), false)?;
        Ok(address / 256)
    }
}
