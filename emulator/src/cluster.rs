//! Several chips with links between them, on one clock.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use vttc_runtime::chip::{Chip, ChipError, Tile, Topology, Wiring};

use crate::chip::SLICE;
use crate::fabric::{ETHERNET_TILES, Fabric};
use crate::machine::Seat;
use crate::memory::Junk;
use crate::{Emulator, Options};

/// The chips take turns to run for so many clocks. A message can seem that much early or late.
const TURN: u64 = 64;
/// The first four Ethernet tiles of a p150 have no port.
const FIRST_PORT: usize = 4;
/// As many as one cable or a p300 has.
const LINKS_IN_A_CABLE: usize = 2;

/// A handle on the chips, which still works once those are boxed.
#[derive(Clone)]
pub struct Cluster {
    chips: Arc<Mutex<Vec<Emulator>>>,
    fabric: Arc<Mutex<Fabric>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Each cable takes the next free ports of its two chips.
fn cabled(options: Options, chips: usize, cables: &[[usize; 2]]) -> (Vec<Emulator>, Arc<Mutex<Fabric>>) {
    let (mut fabric, mut next) = (Fabric::new(chips, options.hostile_seed.map(Junk)), vec![FIRST_PORT; chips]);
    for cable in cables {
        let firsts = cable.map(|chip| {
            next[chip] += LINKS_IN_A_CABLE;
            assert!(next[chip] <= ETHERNET_TILES, "a chip has four ports");
            next[chip] - LINKS_IN_A_CABLE
        });
        (0..LINKS_IN_A_CABLE).for_each(|link| fabric.link([0, 1].map(|end| [cable[end], firsts[end] + link])));
    }
    let fabric = Arc::new(Mutex::new(fabric));
    let chip = |chip: usize| {
        let hostile_seed = options.hostile_seed.map(|seed| seed ^ (chip as u64) << 32);
        let mut emulator = Emulator::new(Options { hostile_seed, ..options });
        emulator.machine.seat = Some(Seat::new(fabric.clone(), chip));
        (emulator.wiring.has_ethernet, emulator.wiring.shows_queues) = (true, true);
        emulator
    };
    ((0..chips).map(chip).collect(), fabric)
}

impl Emulator {
    /// One chip whose cable leads back to itself. All chips of a plan do the same work at the same time, so this one takes as long
    /// as they would.
    pub fn standing_for_all(options: Options) -> Emulator {
        let mut emulator = cabled(options, 1, &[[0, 0]]).0.remove(0);
        emulator.wiring.stands_for_all = true;
        emulator
    }
}

impl Cluster {
    /// A cable names the two chips that it joins.
    pub fn new(options: Options, chips: usize, cables: &[[usize; 2]]) -> Cluster {
        let (chips, fabric) = cabled(options, chips, cables);
        Cluster { chips: Arc::new(Mutex::new(chips)), fabric }
    }

    /// With one cable between neighbours. As in a QuietBox, four chips are not numbered in the order of their ring.
    pub fn ring(options: Options, chips: usize) -> Cluster {
        Cluster::new(options, chips, if chips == 4 { &[[0, 1], [1, 3], [3, 2], [2, 0]] } else { &[[0, 1]] })
    }

    pub fn chips(&self) -> Vec<Box<dyn Chip>> {
        let member = |(index, chip): (usize, &Emulator)| {
            Box::new(Member { cluster: self.clone(), index, topology: chip.topology().clone() }) as Box<dyn Chip>
        };
        lock(&self.chips).iter().enumerate().map(member).collect()
    }

    /// Takes down the links between two chips.
    pub fn unplug(&self, chips: [usize; 2]) {
        lock(&self.fabric).unplug(chips);
    }

    /// The clocks that have passed.
    pub fn clocks(&self) -> u64 {
        lock(&self.chips)[0].clocks()
    }

    /// Runs all chips, and says how one has fared.
    fn advance(&self, asker: usize) -> Result<u64, ChipError> {
        let mut chips = lock(&self.chips);
        let earliest = |chips: &[Emulator]| chips.iter().map(Emulator::earliest).fold(u64::MAX, u64::min);
        let start = earliest(&chips);
        if start == u64::MAX {
            return chips[asker].advance();
        }
        let mut has_news = false;
        while !has_news && earliest(&chips) < start + SLICE {
            let end = earliest(&chips) + TURN;
            for chip in chips.iter_mut().filter(|chip| chip.earliest() < end) {
                has_news |= chip.run_while(|machine| machine.earliest() < end);
            }
        }
        // The host's next write finds an idle chip at the others' time.
        let now = chips.iter().map(Emulator::clocks).fold(0, u64::max);
        for chip in chips.iter_mut() {
            chip.machine.now = chip.machine.now.max(now.min(chip.earliest()));
        }
        chips[asker].report();
        chips[asker].outcome(None)
    }
}

struct Member {
    cluster: Cluster,
    index: usize,
    topology: Topology,
}

impl Member {
    fn with<T>(&self, act: impl FnOnce(&mut Emulator) -> T) -> T {
        act(&mut lock(&self.cluster.chips)[self.index])
    }
}

impl Chip for Member {
    fn topology(&self) -> &Topology {
        &self.topology
    }

    fn write(&mut self, tile: Tile, address: u64, bytes: &[u8]) -> Result<(), ChipError> {
        self.with(|chip| chip.write(tile, address, bytes))
    }

    fn read(&mut self, tile: Tile, address: u64, bytes: &mut [u8]) -> Result<(), ChipError> {
        self.with(|chip| chip.read(tile, address, bytes))
    }

    fn host_address(&self) -> u64 {
        self.with(|chip| chip.host_address())
    }

    fn read_host(&mut self, offset: usize, bytes: &mut [u8]) -> Result<(), ChipError> {
        self.with(|chip| chip.read_host(offset, bytes))
    }

    fn write_host(&mut self, offset: usize, bytes: &[u8]) -> Result<(), ChipError> {
        self.with(|chip| chip.write_host(offset, bytes))
    }

    fn advance(&mut self) -> Result<u64, ChipError> {
        self.cluster.advance(self.index)
    }

    fn set_busy(&mut self, busy: bool) -> Result<(), ChipError> {
        self.with(|chip| chip.set_busy(busy))
    }

    fn wiring(&self) -> Wiring {
        self.with(|chip| chip.wiring())
    }

    fn shared_memory(&mut self) -> Result<u64, ChipError> {
        self.with(Emulator::shared_memory)
    }
}
