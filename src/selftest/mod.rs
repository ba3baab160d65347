//! Tests a chip with small graphs, whose every op must give the host's bits; see `docs/card.md`.

mod graphs;
pub mod routes;
mod shared;
mod sketch;
mod speed;
mod twin;

use anyhow::{Result, ensure};
use serde::Serialize;
use vttc_codegen_tt::{Context, Options};
use vttc_engine::Monitor;
use vttc_ir::{CacheType, Encoding, Precision};
use vttc_plan::Target;
use vttc_runtime::chip::{Chip, Tile, Topology};
use vttc_runtime::{Error, try_minus_zero};

use self::shared::Shared;
use self::sketch::Sketch;
pub use self::speed::Measurement;

#[derive(Serialize)]
pub struct Report {
    pub device: String,
    pub passed: bool,
    pub checks: Vec<Check>,
    pub measurements: Vec<Measurement>,
}

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub outcome: Outcome,
    pub why: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Passed,
    Failed,
    Skipped,
}

/// Each hang costs seconds, so after this many the remaining checks are skipped.
const MOST_HANGS: usize = 3;

type Opener<'a> = dyn Fn() -> Result<Box<dyn Chip>> + 'a;
type Listener<'a> = dyn FnMut(&Check) -> std::io::Result<()> + 'a;

struct Session<'a> {
    open: &'a Opener<'a>,
    tell: &'a mut Listener<'a>,
    monitor: &'a dyn Monitor,
    /// Absent after a failure, since opening it again stops whatever is left running.
    chip: Option<Shared>,
    hangs: usize,
    checks: Vec<Check>,
}

impl Session<'_> {
    /// Returns the test's error, if it ran and had one.
    fn check(&mut self, name: &str, test: impl FnOnce(Shared) -> Result<()>) -> Result<Option<anyhow::Error>> {
        let result = (self.hangs < MOST_HANGS).then(|| {
            let chip = self.chip.take().map_or_else(|| (self.open)().map(Shared::new), Ok)?;
            test(chip.clone())?;
            self.chip = Some(chip);
            anyhow::Ok(())
        });
        self.monitor.check()?;
        let (outcome, why) = match &result {
            Some(Ok(())) => (Outcome::Passed, None),
            Some(Err(error)) => (Outcome::Failed, Some(format!("{error:#}"))),
            None => (Outcome::Skipped, Some("the chip keeps hanging".into())),
        };
        let check = Check { name: name.into(), outcome, why };
        (self.tell)(&check)?;
        self.checks.push(check);
        let error = result.and_then(Result::err);
        let cause = error.as_ref().and_then(anyhow::Error::downcast_ref);
        self.hangs += usize::from(matches!(cause, Some(Error::Stuck { .. })));
        Ok(error)
    }

    fn against_host(&mut self, name: &str, sketch: Sketch, options: Options) -> Result<()> {
        let monitor = self.monitor;
        self.check(name, |chip| twin::op_by_op(&sketch, &options, chip, monitor)).map(drop)
    }
}

/// The options of the most that a chip has.
fn largest_plan(topology: &Topology) -> Options {
    let target = if topology.banks.len() < Target::P150.banks() as usize { Target::P100 } else { Target::P150 };
    Options {
        target,
        cores: Target::CORES.min(topology.cores() as u32),
        context: Context::Positions(96),
        ..Options::default()
    }
}

/// `tell` hears of each check as it ends. A failed check is no error; a chip that cannot be opened is.
pub fn run<'a>(
    device: String,
    open: &'a Opener<'a>,
    tell: &'a mut Listener<'a>,
    monitor: &'a dyn Monitor,
) -> Result<Report> {
    let chip = Shared::new(open()?);
    let Options { target, cores, .. } = largest_plan(chip.topology());
    let mut session = Session { open, tell, monitor, chip: Some(chip), hangs: 0, checks: Vec::new() };

    let failure = session.check("the minus-zero codes of BFP4 and BFP2", |mut chip| Ok(try_minus_zero(&mut chip)?))?;
    // The rest then shows whether `--no-minus-zero` is a way out.
    let safe_codes = failure.is_some_and(|error| matches!(error.downcast_ref(), Some(Error::MinusZero { .. })));
    let few = Options { target, cores: 2, context: Context::Positions(96), safe_codes, ..Options::default() };
    let all = Options { cores, ..few };

    assumptions(&mut session, few, all)?;
    kernels(&mut session, few)?;
    let mut measurements = Vec::new();
    session.check("timing", |chip| speed::measure(&all, chip, monitor).map(|all| measurements = all))?;

    let passed = session.checks.iter().all(|check| check.outcome == Outcome::Passed);
    Ok(Report { device, passed, checks: session.checks, measurements })
}

fn assumptions(session: &mut Session, few: Options, all: Options) -> Result<()> {
    session.check("each core and bank has its own memory, to its end", own_memory)?;
    let exact = Options { precision: Precision::Exact, ..few };
    session.against_host("the matrix unit's sums are exact at 15 bits", graphs::products(Encoding::Q6_K), exact)?;
    session.against_host("the SFPU flushes subnormals as the host does", graphs::underflow(), few)?;
    let safe = Options { safe_codes: true, ..few };
    session.against_host("--no-minus-zero gives the same bits", graphs::products(Encoding::Q6_K), safe)?;
    let name = "a start over junk, and after parking, gives the same bits";
    session.check(name, |chip| twin::restarts(&graphs::attention(CacheType::F16), &few, chip))?;
    let name = "multicasts and barriers reach every core";
    session.check(name, |chip| twin::tokens(&graphs::wide(all.cores as usize), &all, chip)).map(drop)
}

fn kernels(session: &mut Session, few: Options) -> Result<()> {
    for encoding in vttc_kernels::registry::supported() {
        session.against_host(&format!("{encoding} products and embedding"), graphs::products(encoding), few)?;
    }
    for cache in [CacheType::F32, CacheType::F16, CacheType::Bf16, CacheType::Q8_0] {
        let options = Options { cache: Some(cache), ..few };
        session.against_host(&format!("RoPE and attention, {cache} cache"), graphs::attention(cache), options)?;
    }
    // Two blocks, so that the packer adds one's sums to the other's.
    let long = Options { context: Context::Positions(160), ..few };
    session.against_host("RoPE and attention, integer cache", graphs::attention(CacheType::F16), long)?;
    session.against_host("convolution, delta rule and gates", graphs::recurrence(32), few)?;
    session.against_host("the delta rule in chunks, with the transposing unpacker", graphs::recurrence(64), few)
}

/// Writes a different line to both ends of every memory before it reads any back, which shows up aliases.
fn own_memory(mut chip: Shared) -> Result<()> {
    const LINE: u64 = 64;
    let topology = chip.topology().clone();
    let cores = topology.core_tiles().map(|tile| (tile, Target::L1_BYTES.into()));
    let memories = topology.banks.iter().map(|bank| (bank.noc0, Target::BANK_BYTES)).chain(cores);
    let places: Vec<(Tile, u64)> = memories.flat_map(|(tile, size)| [(tile, 0), (tile, size - LINE)]).collect();
    let line = |index: usize| (0..LINE as usize / 2).flat_map(move |at| ((index << 5 | at) as u16).to_le_bytes());
    for (index, &(tile, address)) in places.iter().enumerate() {
        chip.write(tile, address, &line(index).collect::<Vec<u8>>())?;
    }
    let mut wrong = Vec::new();
    for (index, &(tile, address)) in places.iter().enumerate() {
        let mut found = [0; LINE as usize];
        chip.read(tile, address, &mut found)?;
        if !line(index).eq(found) {
            wrong.push(format!("{address:#x} of ({}, {})", tile.x, tile.y));
        }
    }
    ensure!(wrong.is_empty(), "other bytes came back from {}", wrong.join(", "));
    Ok(())
}
