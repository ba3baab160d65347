//! The findings in words.

use super::gate::{Gate, Scored};

fn gap_row(run: &Scored, arm: &str, band: f64) -> String {
    let cell = |&gap: &f64| match gap {
        0.0 => "    .".into(),
        _ => format!(" {:>4}", format!("{}{gap:.0}", if gap > band { "!" } else { "" })),
    };
    format!("{:>6}{}{arm}", run.prompt, run.gaps.iter().map(cell).collect::<String>())
}

pub fn gate(gate: &Gate) -> String {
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
    lines.push(format!(
        "{}: {} of {} prompts beyond the band of {band} millinats\n",
        if gate.passed { "PASS" } else { "FAIL" },
        summary.prompts_beyond_band,
        summary.prompts
    ));
    lines.join("\n")
}
