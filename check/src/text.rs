//! The findings in words.

use vttc_kernels::ops::scheduler::Scheduler;

use crate::bisect::{Bisection, Judged, Verdict};
use crate::gate::{Gate, Scored};
use crate::routing::Tally;
use crate::{Bisected, Findings};

fn gap_row(run: &Scored, arm: &str, band: f64) -> String {
    let cell = |&gap: &f64| match gap {
        0.0 => "    .".into(),
        _ => format!(" {:>4}", format!("{}{gap:.0}", if gap > band { "!" } else { "" })),
    };
    format!("{:>6}{}{arm}", run.prompt, run.gaps.iter().map(cell).collect::<String>())
}

fn gate(gate: &Gate) -> Vec<String> {
    let (summary, band) = (&gate.summary, gate.band);
    let mut lines =
        vec!["prompt  each token's gap in millinats (. is the reference's choice, ! beyond the band)".into()];
    lines.extend(gate.runs.iter().map(|run| gap_row(run, "", band)));
    lines.extend(gate.eager_runs.iter().map(|run| gap_row(run, "  (eager)", band)));
    lines.push(String::new());
    let mut add = |label: &str, value: String| lines.push(format!("{label:<20}{value}"));
    let same = summary.tokens - summary.near_ties - summary.divergences;
    add(
        "tokens",
        format!(
            "{}: {same} as the reference, {} near-ties, {} divergences",
            summary.tokens, summary.near_ties, summary.divergences
        ),
    );
    if let Some(Tally { routes, near_ties, divergences }) = summary.routing {
        let same = routes - near_ties - divergences;
        add(
            "choices of experts",
            format!("{routes}: {same} as the reference, {near_ties} near-ties, {divergences} divergences"),
        );
    }
    add("worst gap", format!("{:.1} millinats", summary.worst_gap));
    if let Some((mean, worst)) = summary.mean_logprob_difference.zip(summary.worst_logprob_difference) {
        add("logprob difference", format!("mean {mean:.2}, worst {worst:.1} millinats"));
    }
    if let Some(kl) = summary.mean_kl {
        add("mean KL divergence", format!("{kl:.4} millinats"));
    }
    let flat = if summary.logit_deviation < 1.0 { ", so flat that the band says little" } else { "" };
    add("logits", format!("standard deviation {:.2}{flat}", summary.logit_deviation));
    if summary.not_finite > 0 {
        add("not finite", format!("the logprobs of {} tokens", summary.not_finite));
    }
    if let Some(arms) = summary.arms {
        let bits = match arms.different_bits {
            0 => "the logprobs have the same bits".into(),
            count => format!("the logprobs of {count} differ"),
        };
        add("captured and eager", format!("{} of {} tokens differ; {bits}", arms.different_tokens, summary.tokens));
    }
    lines
}

fn op_row(op: &Judged) -> String {
    let ratio = match op.ratio {
        Some(ratio) if ratio < 1000.0 => format!("{ratio:.4}"),
        Some(ratio) => format!("{ratio:.1e}"),
        None => "bad input".into(),
    };
    let mark =
        if op.broken { format!("  BROKEN at position {}, element {}", op.position, op.element) } else { "".into() };
    let Judged { name, op, dtype, local_error, accumulated_error, .. } = op;
    format!("{name:<34}{op:<15}{dtype:<11}{local_error:>8.1e}{ratio:>10}{accumulated_error:>13.1e}{mark}")
}

pub fn verdict(bisection: &Bisection) -> String {
    match &bisection.verdict {
        Verdict::Broken { op, layer: Some(layer) } => format!("op {op} in layer {layer} breaks its bound"),
        Verdict::Broken { op, layer: None } => format!("op {op} breaks its bound"),
        Verdict::Unrepeatable => {
            "every op is inside its bound, but the device did not repeat its own result; suspect a race".into()
        }
        Verdict::DiffuseDrift { .. } => "diffuse drift; every op is inside its bound".into(),
    }
}

fn bisection(Bisected { prompt, token, bisection }: &Bisected) -> Vec<String> {
    let [first, last] = bisection.positions;
    let mut lines = vec![
        format!("\nbisection at token {token} of prompt {prompt}, over positions {first} to {last}"),
        format!("{:<34}{:<15}{:<11}{:>8}{:>10}{:>13}", "value", "op", "type", "local", "of bound", "accumulated"),
    ];
    lines.extend(bisection.ops.iter().map(op_row));
    if let [first, ..] = &bisection.hidden_ops[..] {
        lines.push(format!(
            "\n{} ops, such as {first}, were not judged up to the last wide step, which does not keep their values; \
             a prompt of up to {} tokens shows them",
            bisection.hidden_ops.len(),
            Scheduler::MOST_FOR_NARROW_STEPS
        ));
    }
    if let Verdict::DiffuseDrift { contributors } = &bisection.verdict {
        lines.push(format!("\nthe logits are off by {:.2} millinats; alone, these planes give", bisection.logit_shift));
        lines.extend(contributors.iter().map(|own| {
            format!("{:>9.2}  {} ({}), with the largest error in {}", own.logit_shift, own.planes, own.dtype, own.worst)
        }));
    }
    lines.push(format!("\nverdict: {}", verdict(bisection)));
    lines
}

pub fn findings(findings: &Findings) -> String {
    let (mut lines, Gate { summary, band, .. }) = (gate(&findings.gate), &findings.gate);
    lines.extend(findings.bisection.iter().flat_map(bisection));
    lines.extend(findings.drafts.iter().map(|drafts| {
        let (count, gap, difference) = (drafts.guesses.len(), drafts.worst_gap, drafts.worst_logprob_difference);
        let verdict = if drafts.passed { "" } else { "; the drafter does not follow its reference" };
        format!(
            "{:<20}{count}: worst gap {gap:.1}, worst logprob difference {difference:.1} millinats{verdict}",
            "drafts"
        )
    }));
    let (beyond, prompts) = (summary.prompts_beyond_band, summary.prompts);
    let (word, despite) = match findings.passed {
        true => ("PASS", ""),
        false => ("FAIL", if beyond == 0 { " for the reason above" } else { "" }),
    };
    lines.push(format!("{word}{despite}: {beyond} of {prompts} prompts beyond the band of {band} millinats\n"));
    lines.join("\n")
}
