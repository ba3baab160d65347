//! Other people's measurements on cards, re-created as programs. `docs/emulator.md` has the table and the sources.

mod dram;
mod links;
mod noc;
mod one_core;

use std::fmt::Write;

use vttc_emulator::{CLOCKS_PER_SECOND, Mode, Options, Parameters, RiscV, Source};
use vttc_runtime::chip::Tile;

use crate::asm::*;
use crate::rig::{FLAGS, Rig, tile};

const TOLERANCE: f64 = 0.2;
/// These rows are nearly our own stream of weights, which sets the speed of decoding.
const CLOSE_ROWS: [u32; 4] = [5, 26, 27, 28];
const CLOSE_TOLERANCE: f64 = 0.03;
const STAMPS: u32 = FLAGS + 0x100;

/// One figure of a row. Where the source gives a range, the error is taken from its nearer end.
struct Figure {
    what: String,
    card: [f64; 2],
    emulated: f64,
}

fn figure(what: impl Into<String>, card: f64, emulated: f64) -> Figure {
    between(what, [card; 2], emulated)
}

fn between(what: impl Into<String>, card: [f64; 2], emulated: f64) -> Figure {
    Figure { what: what.into(), card, emulated }
}

impl Figure {
    fn error(&self) -> f64 {
        self.emulated / self.emulated.clamp(self.card[0], self.card[1]) - 1.0
    }
}

fn microseconds(clocks: f64) -> f64 {
    clocks / CLOCKS_PER_SECOND * 1e6
}

fn by_rows() -> Vec<Tile> {
    (2..12).flat_map(|y| (1..8).chain(10..15).map(move |x| tile(x, y))).collect()
}

const STARTED: Reg = Reg(20);

/// Starts the stopwatch, which otherwise runs from reset.
fn start(asm: &mut Asm) -> &mut Asm {
    asm.load(STARTED, CLOCK)
}

/// Runs the programs together, and returns the clock at the start and at the end of each.
fn run(programs: impl IntoIterator<Item = (Tile, RiscV, Asm)>) -> Vec<[f64; 2]> {
    run_on(Rig::emulated(timing_only()), programs)
}

fn timing_only() -> Options {
    Options { mode: Mode::TimingOnly, ..Options::default() }
}

fn run_on(mut rig: Rig, programs: impl IntoIterator<Item = (Tile, RiscV, Asm)>) -> Vec<[f64; 2]> {
    let mut stamps = Vec::new();
    for (tile, riscv, mut asm) in programs {
        let address = STAMPS + 8 * riscv as u32;
        rig.load(tile, riscv, asm.load(A, CLOCK).store(address, STARTED).store(address + 4, A));
        stamps.push((tile, address));
    }
    rig.run().unwrap();
    stamps
        .into_iter()
        .map(|(tile, address)| [0, 4].map(|offset| rig.read(tile, address + offset, 1)[0].into()))
        .collect()
}

/// From the first start to the last end.
fn clocks(programs: impl IntoIterator<Item = (Tile, RiscV, Asm)>) -> f64 {
    let stamps = run(programs);
    stamps.iter().map(|stamp| stamp[1]).fold(0.0, f64::max)
        - stamps.iter().map(|stamp| stamp[0]).fold(f64::MAX, f64::min)
}

fn rows() -> Vec<(u32, Vec<Figure>)> {
    let mut rows =
        Vec::from_iter(dram::rows().into_iter().chain(noc::rows()).chain(one_core::rows()).chain(links::rows()));
    rows.sort_by_key(|(row, _)| *row);
    rows
}

fn assert_in_manual(table: &str) {
    let manual = include_str!("../../../../docs/emulator.md");
    assert!(manual.contains(table), "docs/emulator.md should hold this table:\n\n{table}");
}

#[test]
fn one_set_of_parameters_matches_the_cards() {
    let (mut table, mut matched) = (String::new(), Vec::new());
    for (row, figures) in rows() {
        let tolerance = if CLOSE_ROWS.contains(&row) { CLOSE_TOLERANCE } else { TOLERANCE };
        for figure in &figures {
            let Figure { what, card: [low, high], emulated } = figure;
            let card = if low == high { format!("{low}") } else { format!("{low}-{high}") };
            let (digits, percent) = (
                if *emulated < 10.0 { 2 } else { usize::from(*emulated < 100.0) },
                (100.0 * figure.error()).round() as i32,
            );
            let mark = if figure.error().abs() > tolerance { " **miss**" } else { "" };
            writeln!(table, "| {row} | {what} | {card} | {emulated:.digits$} | {percent:+}%{mark} |").unwrap();
        }
        if figures.iter().all(|figure| figure.error().abs() <= tolerance) {
            matched.push(row);
        }
    }
    let has_the_main_rows =
        [1, 2, 3, 9, 10, 11, 14, 29, 30, 33, 34, 35].iter().chain(&CLOSE_ROWS).all(|row| matched.contains(row));
    assert!(matched.len() >= 18 && has_the_main_rows, "only rows {matched:?} match:\n{table}");
    assert_in_manual(&table);
}

#[test]
fn the_manual_lists_every_parameter_with_its_source() {
    let lines = Parameters::default().list().into_iter().map(|parameter| {
        let source = match parameter.source {
            Source::Manual(page) => format!("ISA {page}"),
            Source::Rows(rows) => format!("row {rows}"),
            Source::Guess => "**guess**".to_owned(),
        };
        format!("| `{}` | {} | {source} |\n", parameter.name, parameter.value)
    });
    assert_in_manual(&lines.collect::<String>());
}
