//! A plan's logical cores and banks, mapped onto the tiles that this chip has.

use vttc_plan::{Manifest, Place, Target};

use crate::Error;
use crate::chip::{BankPorts, Chip, ChipError, Tile, Topology};
use crate::machine::Spot;

pub struct Map {
    pub cores: Vec<Tile>,
    pub banks: Vec<BankPorts>,
    /// How many columns the cores are in.
    width: usize,
}

impl Map {
    pub fn new(manifest: &Manifest, topology: &Topology) -> Result<Map, Error> {
        let (cores, banks) = (manifest.cores(), manifest.target.banks());
        let (card_cores, card_banks) = (topology.cores() as u32, topology.banks.len() as u32);
        if cores > card_cores || banks > card_banks {
            let target = if card_banks < Target::P150.banks() { Target::P100 } else { manifest.target }.name();
            return Err(Error::CardTooSmall {
                cores,
                banks,
                card_cores,
                card_banks,
                target,
                usable_cores: cores.min(card_cores),
            });
        }
        let width = topology.columns.len().min(Target::COLUMNS as usize).min(cores as usize);
        let tile =
            |core: usize| Tile { x: topology.columns[core % width], y: Topology::ROWS.start + (core / width) as u8 };
        Ok(Map {
            cores: (0..cores as usize).map(tile).collect(),
            banks: topology.banks[..banks as usize].to_vec(),
            width,
        })
    }

    pub fn leader(&self) -> Tile {
        self.cores[self.cores.len() - 1]
    }

    /// The corners of a NoC 1 multicast to every core, the far one first, and how many tiles it reaches.
    pub fn broadcast(&self) -> (u32, u32) {
        let far = Tile { x: self.cores[self.width - 1].x, y: self.leader().y };
        (far.bits() << 12 | self.cores[0].bits(), self.cores.len().next_multiple_of(self.width) as u32 - 1)
    }

    pub fn write(&self, chip: &mut dyn Chip, manifest: &Manifest, spot: Spot, bytes: &[u8]) -> Result<(), ChipError> {
        let (place, address) = manifest.locate(manifest.buffer(spot.buffer), spot.record);
        let address = address + spot.offset as u64;
        match place {
            Place::Bank(bank) => chip.write(self.banks[bank as usize].noc0, address, bytes),
            Place::Core(core) => chip.write(self.cores[core as usize], address, bytes),
            Place::AllCores => self.cores.iter().try_for_each(|&tile| chip.write(tile, address, bytes)),
            Place::Host => chip.write_host(address as usize, bytes),
        }
    }

    pub fn read(
        &self,
        chip: &mut dyn Chip,
        manifest: &Manifest,
        spot: Spot,
        bytes: &mut [u8],
    ) -> Result<(), ChipError> {
        let (place, address) = manifest.locate(manifest.buffer(spot.buffer), spot.record);
        let address = address + spot.offset as u64;
        match place {
            Place::Bank(bank) => chip.read(self.banks[bank as usize].noc0, address, bytes),
            Place::Core(core) => chip.read(self.cores[core as usize], address, bytes),
            Place::AllCores => chip.read(self.leader(), address, bytes),
            Place::Host => chip.read_host(address as usize, bytes),
        }
    }
}
