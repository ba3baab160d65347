//! A Blackhole chip as the host reaches it. Nothing in here knows about plans.

mod card;
mod links;
mod mapping;
mod pci;
mod sim;
mod telemetry;
mod windows;

pub use card::{CardInfo, card_ports, list_cards, open_card, open_cards};
pub use links::{End, Link, Port, Wiring, links, ports};
pub use sim::{open_simulator, open_simulators, simulator_path};

/// A tile's translated NoC coordinate, the same on both NoCs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tile {
    pub x: u8,
    pub y: u8,
}

impl Tile {
    pub const PCIE: Tile = Tile { x: 19, y: 24 };

    /// The form that NoC registers and windows take.
    pub fn bits(self) -> u32 {
        u32::from(self.x) | u32::from(self.y) << 6
    }
}

/// The port of one DRAM bank for each NoC. Two NoCs on one port hang the chip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BankPorts {
    pub noc0: Tile,
    pub noc1: Tile,
}

/// The working tiles of one chip.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// The x of each Tensix column, ascending. Each has a core in each of [`Topology::ROWS`].
    pub columns: Vec<u8>,
    /// Plans run fastest if banks 0 to 3 lie in the chip's middle column of DRAM, and the rest in its left one.
    pub banks: Vec<BankPorts>,
}

impl Topology {
    pub const ROWS: std::ops::Range<u8> = 2..12;

    /// Fused-off columns and banks come last. The banks are in ttsim's order, and a card has its own.
    pub fn new(columns: usize, banks: usize) -> Topology {
        let ports = [(17, 14, 13), (17, 15, 16), (17, 18, 19), (17, 21, 22)]
            .into_iter()
            .chain([(18, 14, 13), (18, 17, 16), (18, 20, 19), (18, 23, 22)])
            .map(|(x, noc0, noc1)| BankPorts { noc0: Tile { x, y: noc0 }, noc1: Tile { x, y: noc1 } });
        Topology { columns: (1..=7).chain(10..=16).take(columns).collect(), banks: ports.take(banks).collect() }
    }

    pub fn cores(&self) -> usize {
        self.columns.len() * Topology::ROWS.len()
    }

    /// Every core, column by column.
    pub fn core_tiles(&self) -> impl Iterator<Item = Tile> {
        self.columns.iter().flat_map(|&x| Topology::ROWS.map(move |y| Tile { x, y }))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ChipError {
    /// The chip cannot be opened. The text names the cause and the way out.
    #[error("{0}")]
    Unavailable(String),
    /// The chip, or the model of it, refused what a program did. Reads may still work afterwards.
    #[error("{what}")]
    Fault { tile: Option<Tile>, what: String },
}

/// What a chip's firmware measures.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sensors {
    pub celsius: f32,
    pub clock_mhz: u32,
}

/// Bytes of host memory that every chip lets its cores read and write.
pub const HOST_MEMORY_BYTES: usize = 1 << 20;

/// The simulator, the emulator or a card.
pub trait Chip: Send {
    fn topology(&self) -> &Topology;

    /// Whether it is reached through the driver.
    fn is_card(&self) -> bool {
        false
    }

    /// Whether it is a card, and not ttsim behind the driver in a virtual machine.
    fn is_silicon(&self) -> bool {
        self.is_card()
    }

    /// Writes to a tile's memory or registers. Writes take effect in the order of the calls.
    fn write(&mut self, tile: Tile, address: u64, bytes: &[u8]) -> Result<(), ChipError>;

    fn read(&mut self, tile: Tile, address: u64, bytes: &mut [u8]) -> Result<(), ChipError>;

    /// Where cores find the host memory, as an address of [`Tile::PCIE`].
    fn host_address(&self) -> u64;

    fn read_host(&mut self, offset: usize, bytes: &mut [u8]) -> Result<(), ChipError>;

    fn write_host(&mut self, offset: usize, bytes: &[u8]) -> Result<(), ChipError>;

    /// Lets the cores run for a short while, and returns the clocks that have passed since the chip was opened.
    fn advance(&mut self) -> Result<u64, ChipError>;

    /// Raises the chip to full power with a settled clock, or parks it. Memory keeps its contents.
    fn set_busy(&mut self, _busy: bool) -> Result<(), ChipError> {
        Ok(())
    }

    /// Has this word written if the process dies.
    fn write_on_exit(&mut self, _tile: Tile, _address: u64, _word: u32) -> Result<(), ChipError> {
        Ok(())
    }

    /// The temperature and the clock, if the chip reports them.
    fn sensors(&mut self) -> Result<Option<Sensors>, ChipError> {
        Ok(None)
    }

    fn wiring(&self) -> Wiring {
        Wiring::default()
    }

    /// Zeroes [`HOST_MEMORY_BYTES`] that all the chips which were opened with this one can reach, and returns their address at
    /// this one's [`Tile::PCIE`].
    fn shared_memory(&mut self) -> Result<u64, ChipError> {
        Err(ChipError::Unavailable("this chip shares no host memory with others".into()))
    }
}
