//! Puts chips in a ring, and chooses the route by which each sends to the next.

use std::time::{Duration, Instant};

use vttc_isa::ethernet;
use vttc_plan::Target;
use vttc_plan::abi::courier;
use vttc_plan::exchange::{BOX_BYTES, CREW, FLAG_BYTES, MAX_LINKS, MESSAGE_BYTES};

use crate::Error;
use crate::chip::{self, Chip, Link, Port, Tile};

/// How long to wait for links that are still being trained.
const TRAINING_PATIENCE: Duration = Duration::from_secs(3);

/// How messages travel between chips.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// Ethernet where links join the chips in a ring, and otherwise host memory.
    #[default]
    Auto,
    Ethernet,
    Host,
}

/// The chips of one plan, each with a name for messages. It displays as its route.
pub struct Ring {
    /// In the order of the ring. The first that was given stays first.
    pub(super) chips: Vec<(String, Box<dyn Chip>)>,
    /// For each, equally many links to the next. Empty if messages go through host memory.
    pub(super) links: Vec<Vec<Link>>,
    why_not_ethernet: Option<String>,
}

/// Where a chip's messages go to and come from: for each link, a tile and the address of the first box.
pub(super) struct Way {
    out: Vec<(Tile, u64)>,
    from: Vec<(Tile, u64)>,
    /// Of each courier.
    boxes: u32,
    counts_writes: bool,
}

fn trained_ports(chips: &mut [(String, Box<dyn Chip>)]) -> Result<Vec<Vec<Port>>, Error> {
    let start = Instant::now();
    loop {
        let ports: Vec<Vec<Port>> =
            chips.iter_mut().map(|(_, chip)| chip::ports(&mut **chip)).collect::<Result<_, _>>()?;
        if !ports.iter().flatten().any(|port| port.is_training) || start.elapsed() > TRAINING_PATIENCE {
            return Ok(ports);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// The order with the most links at its weakest joint, and all the links from each chip to the next.
fn best_order(count: usize, links: &[Link]) -> (Vec<usize>, Vec<Vec<Link>>) {
    let orders = match count {
        4 => vec![vec![0, 1, 2, 3], vec![0, 1, 3, 2], vec![0, 2, 1, 3]],
        _ => vec![Vec::from_iter(0..count)],
    };
    let joints = |order: &[usize]| -> Vec<Vec<Link>> {
        let joint = |from: usize, to: usize| {
            let is_free = |link: &&Link| !link.from.1.is_taken && !link.to.1.is_taken;
            let joins = |link: &&Link| {
                (link.from.0, link.to.0) == (from, to) && (from != to || link.from.1.tile < link.to.1.tile)
            };
            links.iter().filter(is_free).filter(joins).copied().collect()
        };
        (0..count).map(|at| joint(order[at], order[(at + 1) % count])).collect()
    };
    let worth =
        |joints: &[Vec<Link>]| (joints.iter().filter(|it| !it.is_empty()).count(), joints.iter().map(Vec::len).min());
    let all = orders.into_iter().rev().map(|order| (joints(&order), order));
    all.max_by_key(|(joints, _)| worth(joints)).map(|(joints, order)| (order, joints)).expect("there is an order")
}

fn why_not_joined([(from, own), (to, far)]: [(&str, &[Port]); 2]) -> String {
    let ports = || own.iter().chain(far);
    let reason = if own.is_empty() || far.is_empty() {
        " (a p100 has no Ethernet)"
    } else if ports().any(|port| port.is_taken) {
        " (another program has taken their Ethernet tiles; `tt-smi -r` ends that)"
    } else if ports().any(|port| port.is_training) {
        " (some ports are still training; try again in a minute)"
    } else {
        ""
    };
    format!("no link joins {from} and {to}{reason}")
}

impl Ring {
    /// Finds the cabling. The chips must have been opened together.
    pub fn new(mut chips: Vec<(String, Box<dyn Chip>)>, route: Route) -> Result<Ring, Error> {
        if route == Route::Host || chips.is_empty() {
            return Ok(Ring { chips, links: Vec::new(), why_not_ethernet: None });
        }
        let ports = trained_ports(&mut chips)?;
        let (order, mut links) = best_order(chips.len(), &chip::links(&ports));
        if let Some(gap) = links.iter().position(Vec::is_empty) {
            let ends = [order[gap], order[(gap + 1) % order.len()]];
            let why = why_not_joined(ends.map(|chip| (chips[chip].0.as_str(), &ports[chip][..])));
            if route == Route::Ethernet {
                return Err(Error::Chips(format!("{why}; check the cable between them, or use --route host")));
            }
            return Ok(Ring { chips, links: Vec::new(), why_not_ethernet: Some(why) });
        }
        let count = links.iter().map(Vec::len).fold(MAX_LINKS as usize, usize::min);
        if let [there, back] = &mut links[..] {
            // Two chips use the same links both ways.
            *back = there.iter().map(|link| Link { from: link.to, to: link.from }).collect();
        }
        links.iter_mut().for_each(|joint| joint.truncate(count));
        let mut chips: Vec<Option<_>> = chips.into_iter().map(Some).collect();
        Ok(Ring { chips: order.iter().filter_map(|&chip| chips[chip].take()).collect(), links, why_not_ethernet: None })
    }

    /// Whether messages go through host memory although Ethernet was wanted.
    pub fn lacks_a_link(&self) -> bool {
        self.why_not_ethernet.is_some()
    }

    /// For each chip of a plan for so many. Host memory is zeroed now, so no core may be running.
    pub(super) fn ways(&mut self, chips: u32) -> Result<Vec<Way>, Error> {
        let (count, own_bytes) = (self.chips.len(), u64::from(chips * BOX_BYTES));
        let way = |(at, (_, chip)): (usize, &mut (String, Box<dyn Chip>))| {
            if self.links.is_empty() {
                let start = chip.shared_memory()?;
                let [out, from] =
                    [(at + 1) % count, at].map(|place| vec![(Tile::PCIE, start + place as u64 * own_bytes)]);
                return Ok(Way { out, from, boxes: chips, counts_writes: false });
            }
            // With two chips, one tile has the boxes of both directions.
            let start = u64::from(ethernet::FREE.start);
            let inboxes = start + if chips == 2 { u64::from(CREW) * own_bytes } else { 0 };
            Ok(Way {
                out: self.links[at].iter().map(|link| (link.from.1.tile, start)).collect(),
                from: self.links[(at + count - 1) % count].iter().map(|link| (link.to.1.tile, inboxes)).collect(),
                boxes: chips,
                counts_writes: chip.wiring().shows_queues,
            })
        };
        self.chips.iter_mut().enumerate().map(way).collect()
    }
}

impl std::fmt::Display for Ring {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match (self.links.first().map(Vec::len), &self.why_not_ethernet) {
            (Some(1), _) => write!(f, "by Ethernet, over 1 link"),
            (Some(links), _) => write!(f, "by Ethernet, over {links} links"),
            (None, Some(why)) => write!(f, "through host memory, since {why}"),
            (None, None) => write!(f, "through host memory"),
        }
    }
}

/// The cores from the leader on, diagonal by diagonal. Couriers in one row or column would share the NoC's links.
fn ranked(cores: usize) -> Vec<usize> {
    let step = Target::COLUMNS as usize + 1;
    (0..step).flat_map(|first| (first..cores).step_by(step)).map(|behind| cores - 1 - behind).collect()
}

impl Way {
    fn is_ethernet(&self) -> bool {
        self.out[0].0 != Tile::PCIE
    }

    /// The words that a core has in [`courier`], by their addresses.
    pub(super) fn words(&self, cores: &[Tile], core: usize) -> Vec<(u32, Vec<u32>)> {
        let ranked = ranked(cores.len());
        let rank = ranked.iter().position(|&it| it == core).expect("each core has a rank");
        let links = self.out.len().min(cores.len());
        // If this process dies, the driver stops only the leader. No other core may then be writing to host memory.
        let crew = if self.is_ethernet() { (cores.len() / links).min(CREW as usize) } else { 1 };
        let facts = [links, crew, self.is_ethernet().into(), self.counts_writes.into()];
        let mut words =
            vec![(courier::LINKS, facts.map(|fact| fact as u32).to_vec()), (courier::RANK, vec![rank as u32])];
        let (link, member) = (rank % links, rank / links);
        if member < crew {
            let end = |(tile, start): (Tile, u64)| {
                let address = start + member as u64 * u64::from(self.boxes * BOX_BYTES);
                vec![tile.bits(), (address >> 32) as u32, address as u32]
            };
            let next = cores[ranked[(member + 1) % crew * links + link]];
            words.extend([(courier::OUT, end(self.out[link])), (courier::IN, end(self.from[link]))]);
            words.push((courier::NEXT, vec![next.bits()]));
            words.push((courier::FAR_BOXES, vec![end(self.from[link])[2], u32::from(member == 0)]));
        }
        words
    }

    /// Zeroes the flags that an earlier run left in the Ethernet tiles. A write has landed when it returns.
    pub(super) fn clear_flags(&self, chip: &mut dyn Chip) -> Result<(), Error> {
        for &(tile, start) in self.from.iter().filter(|_| self.is_ethernet()) {
            for number in 0..CREW * self.boxes {
                chip.write(tile, start + u64::from(number * BOX_BYTES + MESSAGE_BYTES), &[0; FLAG_BYTES as usize])?;
            }
        }
        Ok(())
    }
}
