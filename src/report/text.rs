//! The report for a terminal. DRAM is in powers of 1000 and L1 in powers of 1024, each under its own unit.

use std::fmt::{Display, Formatter, Result};

use vttc_text::printable;

use super::{Report, Summary, groups, total};
use crate::units::{gigabytes, kibibytes};

impl Display for Report<'_> {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let summary = &self.summary;
        writeln!(out, "{}\n{}", summary.title(), summary.verdict())?;
        for section in [dram, banks, l1, weights, skipped, planes, sequences, speed, drafts] {
            section(out, summary)?;
        }
        Ok(())
    }
}

impl Summary {
    pub(super) fn title(&self) -> String {
        let Summary { cards, cores, context, slots, rows, .. } = self;
        let [model, architecture, precision] = [&self.model, &self.architecture, &self.precision].map(|s| printable(s));
        format!(
            "{model} ({architecture}) on {cards}: context {context}, batch {slots}, {rows} tokens a step, {cores} cores, {precision}"
        )
    }

    pub(super) fn verdict(&self) -> String {
        let [needed, capacity] = [self.dram.sum.total, self.dram.sum.capacity].map(gigabytes);
        match &self.explanation {
            None if self.chips == 1 => format!("It fits: it needs {needed} of the card's {capacity} of DRAM."),
            None => format!(
                "It fits: it needs {needed} of the chips' {capacity} of DRAM, {} on each.",
                gigabytes(self.per_chip.total)
            ),
            Some(explanation) => format!("It does not fit: {explanation}."),
        }
    }
}

fn row(out: &mut Formatter, label: &str, size: String, remark: &str) -> Result {
    writeln!(out, "{}", format!("  {label:<13}{size:>11}  {remark}").trim_end())
}

fn ratio(bytes: u64, base: u64) -> f64 {
    if bytes == base { 1.0 } else { bytes as f64 / base as f64 }
}

fn against_bound(bytes: u64, bound: u64, unit: fn(u64) -> String) -> String {
    format!("{:.3} times the lower bound of {}", ratio(bytes, bound), unit(bound))
}

fn dram(out: &mut Formatter, summary: &Summary) -> Result {
    let sum = &summary.dram.sum;
    let activations = match sum.activations {
        0 => "all are in L1, so the lower bound is 0".into(),
        bytes => against_bound(bytes, summary.dram.activations_lower_bound, gigabytes),
    };
    writeln!(out, "\nDRAM (1 GB is 10^9 bytes)")?;
    for (label, bytes, remark) in [
        ("weights", sum.weights, ""),
        ("KV cache", sum.kv_cache, ""),
        ("state", sum.state, "token history, and any recurrent state or windows with their checkpoints"),
        ("activations", sum.activations, &activations),
        ("tables", sum.tables, "RoPE angles, and the code"),
        ("padding", sum.padding, ""),
        ("total", sum.total, &format!("{} bytes", sum.total)),
    ] {
        row(out, label, gigabytes(bytes), remark)?;
    }
    Ok(())
}

fn banks(out: &mut Formatter, summary: &Summary) -> Result {
    writeln!(out, "\nBanks{}", if summary.chips > 1 { " of each chip" } else { "" })?;
    for (index, bank) in summary.banks.iter().filter(|bank| bank.chip == 0).map(|bank| &bank.part).enumerate() {
        let share = format!("{:.1}% of {}", 100.0 * ratio(bank.total, bank.capacity), gigabytes(bank.capacity));
        row(out, &format!("bank {index}"), gigabytes(bank.total), &share)?;
    }
    Ok(())
}

fn l1(out: &mut Formatter, Summary { l1, .. }: &Summary) -> Result {
    let against = |bytes: u64, capacity: u64| match bytes.saturating_sub(capacity) {
        0 => format!("of {}", kibibytes(capacity)),
        excess => format!("of {}, which is {} too much", kibibytes(capacity), kibibytes(excess)),
    };
    let ring = if l1.data() > l1.data_capacity() { "the least that works" } else { "all that the other data leaves" };
    writeln!(out, "\nL1 of each core (1 KiB is 1024 bytes)")?;
    for (label, bytes, remark) in [
        ("scratch", l1.scratch, ""),
        ("control", l1.control, ""),
        ("activations", l1.activations, &against_bound(l1.activations, l1.activations_lower_bound, kibibytes)),
        ("weight ring", l1.ring, ring),
        ("all data", l1.data(), &against(l1.data(), l1.data_capacity())),
        ("code", l1.code, &against(l1.code, l1.code_capacity)),
        ("total", l1.total, &format!("of {}; data and code cannot use each other's part", kibibytes(l1.capacity))),
    ] {
        row(out, label, kibibytes(bytes), remark)?;
    }
    Ok(())
}

fn weights(out: &mut Formatter, Summary { weights, experts, .. }: &Summary) -> Result {
    writeln!(out, "\nWeights")?;
    let types = weights.types.iter().map(|each| (each.name.as_str(), &each.sizes));
    for (name, sizes) in types.chain([("total", &weights.all)]) {
        let growth = ratio(sizes.stored, sizes.in_file);
        let remark = format!("{growth:.3} times their size in the file; {}", count(sizes.tensors, "tensor"));
        row(out, &printable(name), gigabytes(sizes.stored), &remark)?;
    }
    if let Some(experts) = experts {
        let choice = format!("a token chooses {} of a layer's {}", experts.chosen, experts.count);
        row(out, "of experts", gigabytes(experts.bytes), &choice)?;
    }
    let share = format!("{:.1}% of their size in the file", 100.0 * ratio(weights.read_per_token, weights.all.in_file));
    row(out, "a token reads", gigabytes(weights.read_per_token), &share)?;
    let expanded = gigabytes(weights.all.as_bf16);
    match weights.all.as_bf16.saturating_sub(weights.all.stored) {
        0 => writeln!(out, "  As bf16 they would take {expanded}: keep-quant saves nothing here."),
        saved => writeln!(out, "  As bf16 they would take {expanded}: keep-quant saves {}.", gigabytes(saved)),
    }
}

fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

fn skipped(out: &mut Formatter, summary: &Summary) -> Result {
    if !summary.skipped.is_empty() {
        writeln!(out, "\nSkipped: {}, {}", count(summary.skipped.len(), "tensor"), gigabytes(summary.skipped_bytes))?;
    }
    for (reason, tensors) in groups(&summary.skipped, |&tensor| &tensor.reason) {
        writeln!(out, "  {} ({})", printable(reason), gigabytes(total(tensors.iter().map(|tensor| tensor.bytes))))?;
        for tensor in tensors {
            writeln!(out, "  {:>11}  {}", gigabytes(tensor.bytes), printable(&tensor.name))?;
        }
    }
    Ok(())
}

fn planes(out: &mut Formatter, summary: &Summary) -> Result {
    writeln!(out, "\nPlane types")?;
    let mut groups = groups(&summary.planes, |&plane| (&plane.dtype, &plane.reason));
    groups.sort_by_key(|((dtype, _), _)| *dtype);
    for ((dtype, reason), planes) in groups {
        let error = planes.iter().map(|plane| plane.relative_error).fold(0.0, f64::max);
        let bound = if error > 0.0 { format!(" (relative error at most {error:.1e})") } else { String::new() };
        row(out, &printable(dtype), count(planes.len(), "plane"), &(printable(reason) + &bound))?;
    }
    Ok(())
}

fn sequences(out: &mut Formatter, summary: &Summary) -> Result {
    let (slot, pool) = (&summary.per_slot, &summary.pool);
    writeln!(
        out,
        "\nEach slot costs {}: {} of KV cache ({} a position) and {} of state.",
        gigabytes(slot.total),
        gigabytes(slot.kv_cache),
        gigabytes(slot.kv_cache_per_position),
        gigabytes(slot.state)
    )?;
    if pool.shared {
        let pages = count(pool.pages as usize, "page");
        writeln!(out, "The slots share a pool of {} positions: {pages}, {}.", pool.positions, gigabytes(pool.bytes))?;
    }
    if pool.checkpoints > 0 {
        let checkpoints = count(pool.checkpoints as usize, "checkpoint");
        writeln!(out, "Of the state, {} is for {checkpoints}.", gigabytes(pool.checkpoint_bytes))?;
    }
    match summary.largest_context {
        0 => writeln!(out, "No context fits."),
        largest if largest == summary.context_limit => {
            writeln!(out, "The largest context that fits is {largest}, the model's own limit.")
        }
        largest if u64::from(largest) == pool.positions && largest > summary.context => {
            writeln!(out, "The largest context that fits is {largest}, which is the whole of --pool.")
        }
        largest => {
            writeln!(out, "The largest context that fits is {largest}, of the model's {}.", summary.context_limit)
        }
    }
}

fn speed(out: &mut Formatter, Summary { estimate, chips, .. }: &Summary) -> Result {
    writeln!(
        out,
        "Decoding: an estimated {:.1} to {:.1} tokens/s. The roofline is {:.1} tokens/s, and {:.1} with the context full.",
        estimate.pessimistic_decode_tokens_per_s,
        estimate.decode_tokens_per_s,
        estimate.roofline_tokens_per_s,
        estimate.full_context_roofline_tokens_per_s
    )?;
    if *chips > 1 {
        writeln!(
            out,
            "Exchanges by Ethernet take an estimated {:.0}% of a token's time.",
            100.0 * estimate.exchange_share
        )?;
    }
    let Some((tokens, seconds)) = estimate.prompt_tokens.zip(estimate.first_token_s) else { return Ok(()) };
    let rate = f64::from(tokens) / seconds;
    writeln!(out, "A prompt of {tokens} tokens: an estimated {seconds:.2} s to the first token, or {rate:.0} tokens/s.")
}

fn drafts(out: &mut Formatter, summary: &Summary) -> Result {
    let Some(drafts) = &summary.drafts else { return Ok(()) };
    let (source, bytes, round) = (printable(&drafts.source), gigabytes(drafts.bytes), 1000.0 * drafts.round_s);
    writeln!(
        out,
        "\nDrafts: up to {} a round, from {source}, for {bytes} of DRAM. A round takes an estimated {round:.1} ms.",
        drafts.most
    )?;
    for speed in &drafts.speeds {
        writeln!(
            out,
            "  {:.1} tokens/s if each draft is accepted {:.0}% of the time",
            speed.tokens_per_s,
            100.0 * speed.acceptance
        )?;
    }
    Ok(())
}
