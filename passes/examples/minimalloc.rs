//! Runs the memory planner on MiniMalloc's benchmarks, verifies each answer and times it.
//!
//! `cargo run --release -p vttc-passes --example minimalloc -- FOLDER`, where FOLDER is `benchmarks/challenging` of
//! github.com/google/minimalloc. Each file is named `NAME.CAPACITY.csv` and has the columns `id,lower,upper,size`.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use vttc_passes::{Interval, pack};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    let Some(folder) = std::env::args_os().nth(1) else {
        eprintln!("usage: minimalloc FOLDER");
        return ExitCode::from(2);
    };
    match run(Path::new(&folder)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}: {error}", folder.display());
            ExitCode::FAILURE
        }
    }
}

fn run(folder: &Path) -> Result<()> {
    let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "csv"));
    paths.sort();
    if paths.is_empty() {
        return Err("holds no .csv file".into());
    }
    println!("{:<16} {:>7} {:>11} {:>9} {:>8}", "file", "buffers", "lower bound", "height", "seconds");
    let (mut solved, mut total) = (0, 0.0);
    for path in &paths {
        let name = path.file_name().unwrap_or_default().display();
        let (intervals, capacity) = read(path).map_err(|error| format!("{name}: {error}"))?;
        let start = Instant::now();
        let packing = pack(&intervals, Some(capacity));
        let seconds = start.elapsed().as_secs_f64();
        let fits = fits(&intervals, &packing.offsets, capacity);
        let verdict = if fits { "solved" } else { "NOT SOLVED" };
        let (buffers, bound, height) = (intervals.len(), packing.lower_bound, packing.height);
        println!("{:<16} {buffers:>7} {bound:>11} {height:>9} {seconds:>8.3}  {verdict}", name.to_string());
        solved += usize::from(fits);
        total += seconds;
    }
    println!("solved {solved} of {} in {total:.2} s", paths.len());
    if solved == paths.len() { Ok(()) } else { Err("some problems were not solved".into()) }
}

fn read(path: &Path) -> Result<(Vec<Interval>, u64)> {
    let capacity = path.with_extension("").extension().and_then(|digits| digits.to_str()?.parse().ok());
    let capacity = capacity.ok_or("the name is not NAME.CAPACITY.csv")?;
    let row = |line: &str| -> Option<Interval> {
        let [_, lower, upper, size] = line.split(',').collect::<Vec<_>>()[..] else { return None };
        let last = upper.parse::<usize>().ok()?.checked_sub(1)?;
        Some(Interval { first: lower.parse().ok()?, last, size: size.parse().ok()? })
    };
    let text = std::fs::read_to_string(path)?;
    let rows = text.lines().skip(1).map(|line| Ok(row(line).ok_or(format!("{line:?} is not id,lower,upper,size"))?));
    Ok((rows.collect::<Result<_>>()?, capacity))
}

/// Compares every pair, trusting nothing that the planner says about its answer.
fn fits(intervals: &[Interval], offsets: &[u64], capacity: u64) -> bool {
    let end = |index: usize| offsets[index].saturating_add(intervals[index].size);
    let apart = |a: usize, b: usize| intervals[a].last < intervals[b].first || end(a) <= offsets[b];
    (0..intervals.len()).all(|a| end(a) <= capacity && (0..a).all(|b| apart(a, b) || apart(b, a)))
}
