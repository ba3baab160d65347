//! What can go wrong between cards. Each fault has its own message, and leaves all chips stopped.

use std::sync::{Arc, LazyLock};

use vttc_emulator::{Cluster, Options};
use vttc_runtime::chip::{Chip, Tile, Topology};
use vttc_runtime::{CheckedPlan, Engine, Job, Ring, Route, Token};
use vttc_testkit::Random;

use super::{dense, hostile, load_on, open};
use crate::batching::{host, load};
use crate::odd_card::{ALL_HELD, OddCard, SOFT_RESET};
use crate::support::Sandbox;

/// The two cores of each chip. The second leads.
const CORES: [Tile; 2] = [Tile { x: 1, y: 2 }, Tile { x: 2, y: 2 }];

static PLAN: LazyLock<Arc<CheckedPlan>> = LazyLock::new(|| open(&Sandbox::with_model(&dense()), "--cores 2 --chips 2"));

fn job() -> Job {
    Job::new(vec![1], 2)
}

fn expected() -> Vec<Token> {
    load(&PLAN, host()).generate(&job()).unwrap().0
}

/// They hang in silence, as cards do.
fn cards(cluster: &Cluster) -> Vec<OddCard<dyn Chip>> {
    cluster.chips().into_iter().map(OddCard::around).collect()
}

fn boxed(cards: Vec<OddCard<dyn Chip>>) -> Vec<Box<dyn Chip>> {
    cards.into_iter().map(|card| Box::new(card) as Box<dyn Chip>).collect()
}

fn ring(cluster: &Cluster, route: Route) -> String {
    let ring = Ring::new((0..).map(|index| format!("tt:{index}")).zip(cluster.chips()).collect(), route);
    ring.map_or_else(|error| error.to_string(), |ring| ring.to_string())
}

#[test]
fn the_cabling_is_found_and_a_missing_cable_is_named() {
    let cabled = |cables: &[[usize; 2]]| Cluster::new(Options::default(), 4, cables);
    assert_eq!(ring(&cabled(&[[0, 2], [2, 1], [1, 3], [3, 0]]), Route::Auto), "by Ethernet, over 2 links");
    let open_ring = cabled(&[[0, 2], [2, 1], [3, 0]]);
    assert_eq!(ring(&open_ring, Route::Auto), "through host memory, since no link joins tt:1 and tt:3");
    assert!(ring(&open_ring, Route::Ethernet).ends_with("tt:3; check the cable between them, or use --route host"));

    let uncabled = Cluster::new(hostile(1), 2, &[]);
    assert_eq!(load_on(&PLAN, uncabled.chips(), Route::Auto).unwrap().generate(&job()).unwrap().0, expected());
}

#[test]
fn two_cables_give_four_links() {
    let cluster = Cluster::new(hostile(2), 2, &[[0, 1], [0, 1]]);
    assert_eq!(ring(&cluster, Route::Auto), "by Ethernet, over 4 links");
    assert_eq!(load_on(&PLAN, cluster.chips(), Route::Auto).unwrap().generate(&job()).unwrap().0, expected());
}

/// The error of a run on two cards, which `spoil` gets after a first run has gone well.
fn failure(spoil: impl FnOnce(&Cluster, &mut Engine)) -> String {
    let cluster = Cluster::ring(Options::default(), 2);
    let mut hasty = cards(&cluster);
    hasty.iter_mut().for_each(|card| card.haste = 100_000_000);
    let mut engine = load_on(&PLAN, boxed(hasty), Route::Auto).unwrap();
    assert_eq!(engine.generate(&job()).unwrap().0, expected());
    engine.submit(&job()).unwrap();
    engine.poll().unwrap();
    spoil(&cluster, &mut engine);
    let error = std::iter::repeat_with(|| engine.poll()).take(10_000).find_map(Result::err).expect("it fails");
    for (mut chip, tile) in CORES.into_iter().flat_map(|tile| cluster.chips().into_iter().map(move |chip| (chip, tile)))
    {
        let mut reset = [0; 4];
        chip.read(tile, SOFT_RESET, &mut reset).unwrap();
        assert_eq!(reset, ALL_HELD, "{error}");
    }
    error.to_string()
}

#[test]
fn a_link_that_drops_is_reported_with_its_state() {
    let error = failure(|cluster, _| cluster.unplug([0, 1]));
    assert!(error.starts_with("an Ethernet link has dropped: tt:0 to tt:1 at (24, 25) is down"), "{error}");
}

#[test]
fn of_chips_that_all_wait_the_stuck_one_is_named() {
    for stuck in [0, 1] {
        let error = failure(|cluster, _| cluster.chips()[stuck].write(CORES[0], SOFT_RESET, &ALL_HELD).unwrap());
        assert!(error.starts_with(&format!("on tt:{stuck}, ")) && error.contains("stuck in"), "{error}");
    }
}

#[test]
fn unlike_cards_are_refused_with_both_sizes() {
    let mut unlike = cards(&Cluster::ring(Options::default(), 2));
    unlike[1].topology = Topology::new(12, 7);
    let error = load_on(&PLAN, boxed(unlike), Route::Host).err().unwrap().to_string();
    assert!(error.contains("tt:1 has 120 cores and 7 DRAM banks, but tt:0 has 120 cores and 8"), "{error}");
}

/// After a kill, the driver stops only each chip's leader.
#[test]
fn a_start_after_a_kill_is_clean() {
    let (expected, mut random) = (expected(), Random::new(1));
    for route in [Route::Ethernet, Route::Host] {
        let cluster = Cluster::ring(hostile(3), 2);
        for kill in 0..4 {
            let mut engine = load_on(&PLAN, boxed(cards(&cluster)), route).unwrap();
            assert_eq!(engine.generate(&job()).unwrap().0, expected, "{route:?}, after {kill} kills");
            engine.submit(&Job::new(vec![1], 100)).unwrap();
            (0..1 + random.below(8)).for_each(|_| drop(engine.poll().unwrap()));
            std::mem::forget(engine);
            for mut card in cards(&cluster) {
                card.write(CORES[1], SOFT_RESET, &ALL_HELD).unwrap();
                card.advance().unwrap();
            }
        }
    }
}
