//! A bisection as one page that needs no script and no network.

use crate::bisect::Judged;
use crate::{Bisected, Findings, text};

const STYLE: &str =
    "body { font: 14px/1.4 system-ui, sans-serif; color: #1c2430; max-width: 1000px; margin: 20px auto }
h1 { font-size: 20px } h2 { font-size: 15px } pre { font-size: 12px; overflow-x: auto }
svg { width: 100% } text { font-size: 11px; fill: #5a6675 } line { stroke: #e4e8ee } line.limit { stroke: #b3261e }";
const BLUE: &str = "#2166ac";
const GREY: &str = "#8a94a3";
const RED: &str = "#b3261e";
/// The corners of a plot's area.
const LEFT: f64 = 50.0;
const RIGHT: f64 = 990.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 250.0;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

type Series = (&'static str, fn(&Judged) -> f64);

/// A dot for each op, from the embedding on the left to the logits, on a scale of powers of ten. Zeros are drawn at
/// the bottom, and values that are too large or not finite at the top.
fn plot(ops: &[Judged], [low, high]: [i32; 2], series: &[Series], limit: Option<f64>) -> String {
    let x = |index: usize| LEFT + (RIGHT - LEFT) * (index as f64 + 0.5) / ops.len() as f64;
    let y = |value: f64| {
        let power = value.log10().min(high.into()).max(low.into());
        BOTTOM - (BOTTOM - TOP) * (power - f64::from(low)) / f64::from(high - low)
    };
    let level =
        |class: &str, y: f64| format!(r#"<line class="{class}" x1="{LEFT}" x2="{RIGHT}" y1="{y:.1}" y2="{y:.1}"/>"#);
    let mut parts = Vec::new();
    for power in low..=high {
        let y = y(10f64.powi(power));
        parts.push(format!(r#"{}<text x="8" y="{:.1}">1e{power}</text>"#, level("grid", y), y + 4.0));
    }
    parts.extend(limit.map(|limit| level("limit", y(limit))));
    let starts: Vec<(usize, usize)> = (1..ops.len())
        .filter_map(|index| Some((index, ops[index].layer.filter(|&layer| ops[index - 1].layer != Some(layer))?)))
        .collect();
    for &(index, layer) in starts.iter().step_by(starts.len().div_ceil(12).max(1)) {
        let (x, below) = (x(index), BOTTOM + 18.0);
        parts.push(format!(r#"<line x1="{x:.1}" x2="{x:.1}" y1="{TOP}" y2="{BOTTOM}"/>"#));
        parts.push(format!(r#"<text x="{x:.1}" y="{below}">layer {layer}</text>"#));
    }
    for (colour, value) in series {
        parts.extend(ops.iter().enumerate().map(|(index, op)| {
            let (colour, radius) = if op.broken { (RED, 5.0) } else { (*colour, 2.5) };
            let (x, y, title) = (x(index), y(value(op)), format!("{}: {:.2e}", escape(&op.name), value(op)));
            format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="{radius}" fill="{colour}"><title>{title}</title></circle>"#)
        }));
    }
    format!("<svg viewBox=\"0 0 1000 275\" role=\"img\">\n{}\n</svg>", parts.join("\n"))
}

pub fn page(model: &str, findings: &Findings, bisected: &Bisected) -> String {
    let ops = &bisected.bisection.ops;
    let errors = plot(ops, [-9, 1], &[(GREY, |op| op.local_error), (BLUE, |op| op.accumulated_error)], None);
    let ratios = plot(ops, [-5, 3], &[(GREY, |op| op.ratio.map_or(f64::NAN, f64::from))], Some(1.0));
    let (model, verdict) = (escape(model), escape(&text::verdict(&bisected.bisection)));
    let words = escape(&text::findings(findings));
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>vttc check: {model}</title>
<style>{STYLE}</style>
<h1>{model}: {verdict}</h1>
<h2>Relative error against depth: <span style="color: {BLUE}">accumulated</span> and <span style="color: {GREY}">local</span></h2>
{errors}
<h2>Local error over its bound: narrow types reach the red line, and only a broken op crosses it</h2>
{ratios}
<pre>{words}</pre>
</html>
"#
    )
}
