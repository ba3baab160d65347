//! Says what a plan that does not fit is short of, and what to do. The refusal and the report's verdict both use it.

use vttc_codegen_tt::Memory;
use vttc_plan::Sections;

use super::memory::{self, Bank, Dram, L1};
use super::ranges;
use crate::units::{gigabytes, kibibytes};

/// `remedies` are options with which it would fit, and those that start with "without" are to be left out.
pub fn explain(sections: &Sections, memory: &Memory, remedies: &[String]) -> String {
    let ranges = ranges::list(sections);
    let banks = memory::banks(&ranges, memory);
    let (dram, l1) =
        (Dram::of(&banks, memory, sections.manifest.chips), L1::of(&ranges, memory, sections.manifest.image.base));
    let shortages = [
        (dram_shortage(&dram, &banks, sections.manifest.chips), "a smaller model or quantisation"),
        (data_shortage(&l1), "a model with narrower layers"),
    ];
    let (what, otherwise): (Vec<String>, Vec<&str>) =
        shortages.into_iter().filter_map(|(what, otherwise)| Some((what?, otherwise))).unzip();
    let with = |remedy: &String| if remedy.starts_with("without") { remedy.clone() } else { format!("with {remedy}") };
    let way_out = match remedies {
        [] => format!("No option makes it fit; use {}", otherwise.join(", and ")),
        _ => format!("It fits {}", remedies.iter().map(with).collect::<Vec<_>>().join(", or ")),
    };
    format!("{}. {way_out}", what.join("; "))
}

fn largest<const N: usize>(parts: [(&str, u64); N], unit: fn(u64) -> String) -> String {
    let (name, bytes) = parts.into_iter().max_by_key(|&(_, bytes)| bytes).expect("there are parts");
    format!("{} of that for {name}", unit(bytes))
}

fn dram_shortage(dram: &Dram, banks: &[Bank], chips: u32) -> Option<String> {
    let (index, fullest) =
        banks.iter().enumerate().max_by_key(|(_, bank)| bank.total).filter(|_| dram.shortfall > 0)?;
    // There may be room in all, but not where it is needed.
    let (short, needs, has) = match dram.sum.total > dram.sum.capacity {
        true => (&dram.sum, "DRAM".into(), if chips == 1 { "the card" } else { "the ring of chips" }),
        false => (fullest, format!("DRAM in bank {index}"), "a bank"),
    };
    let parts = [
        ("weights", short.weights),
        ("the KV cache", short.kv_cache),
        ("state", short.state),
        ("tables", short.tables),
    ];
    let [total, capacity, shortfall] = [short.total, short.capacity, dram.shortfall].map(gigabytes);
    let largest = largest(parts, gigabytes);
    Some(format!(
        "it needs {total} of {needs}, {largest}, and {has} has {capacity}, so its banks overflow by {shortfall}"
    ))
}

fn data_shortage(l1: &L1) -> Option<String> {
    let parts =
        [("activations", l1.activations), ("the page table and requests", l1.control), ("scratch memory", l1.scratch)];
    let [needs, has] = [l1.data(), l1.data_capacity()].map(kibibytes);
    (l1.shortfall > 0)
        .then(|| format!("each core needs {needs} of L1 for data, {}, and has {has}", largest(parts, kibibytes)))
}
