//! Loads programs onto a chip and runs them to their end.

use vttc_emulator::{Emulator, Options, RiscV};
use vttc_runtime::chip::{Chip, ChipError, Tile};

use crate::asm::Asm;

/// Words of L1 that start at zero, for flags and results.
pub const FLAGS: u32 = 0x8_0000;
const DONE: u32 = FLAGS + 0x200;
/// The first byte that is free for data.
pub const DATA: u32 = 0x9_0000;

pub fn tile(x: u8, y: u8) -> Tile {
    Tile { x, y }
}

pub struct Rig {
    pub chip: Box<dyn Chip>,
    cores: Vec<(Tile, RiscV)>,
}

impl Rig {
    pub fn new(mut chip: Box<dyn Chip>) -> Rig {
        chip.set_busy(true).unwrap();
        Rig { chip, cores: Vec::new() }
    }

    pub fn emulated(options: Options) -> Rig {
        Rig::new(Box::new(Emulator::new(options)))
    }

    pub fn write(&mut self, tile: Tile, address: u32, words: &[u32]) {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.chip.write(tile, address.into(), &bytes).unwrap();
    }

    pub fn read(&mut self, tile: Tile, address: u32, count: usize) -> Vec<u32> {
        let mut bytes = vec![0; 4 * count];
        self.chip.read(tile, address.into(), &mut bytes).unwrap();
        bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect()
    }

    pub fn load(&mut self, tile: Tile, riscv: RiscV, program: &Asm) {
        let (start, mut program) = (0x1_8000 * riscv as u32, program.clone());
        program.set(DONE + 16 * riscv as u32, 1).word(0x6F);
        assert!(program.here() <= 0x6000);
        self.write(tile, FLAGS, &[0; 0x100]);
        self.write(tile, start, &program.0);
        self.cores.push((tile, riscv));
    }

    pub fn start(&mut self) {
        let mut resets = std::collections::BTreeMap::new();
        for &(tile, riscv) in &self.cores {
            *resets.entry(tile).or_insert(0x47800) &= !(1 << [11, 12, 13, 14, 18][riscv as usize]);
        }
        for (tile, reset) in resets {
            for (index, value) in (0..).zip([0x1_8000, 0x3_0000, 0x4_8000, 7, 0x6_0000, 1]) {
                self.write(tile, 0xFFB1_2228 + 4 * index, &[value]);
            }
            self.write(tile, 0xFFB1_21B0, &[reset]);
        }
    }

    pub fn finish(&mut self) -> Result<(), ChipError> {
        for (tile, riscv) in std::mem::take(&mut self.cores) {
            let mut calls = 0;
            while self.read(tile, DONE + 16 * riscv as u32, 1) == [0] {
                self.chip.advance()?;
                calls += 1;
                assert!(calls < 100_000, "the program does not end");
            }
        }
        Ok(())
    }

    pub fn run(&mut self) -> Result<(), ChipError> {
        self.start();
        self.finish()
    }
}
