//! The report as one page. Its data goes in as JSON, which the page's script draws and only ever shows as text.

use serde_json::{Value, json};

use super::ranges::Range;
use super::{Report, groups};

impl Report<'_> {
    /// One page with a map of the card's memory, as from `vttc report --html`.
    pub fn to_html(&self) -> String {
        let data = json!({
            "title": self.summary.title(),
            "verdict": self.summary.verdict(),
            "summary": self.summary,
            "buffers": self.owners(),
            "experts": Vec::from_iter(self.summary.experts.iter().flat_map(|it| &it.buffers).map(|id| id.0)),
            "spaces": self.spaces(),
            "traces": self.traces(),
        });
        // Without a `<`, no name can end the script element or open a comment in it.
        let data = data.to_string().replace('<', "\\u003c");
        format!(
            include_str!("page.html"),
            style = include_str!("page.css"),
            data = data,
            map = include_str!("map.js"),
            page = include_str!("page.js")
        )
    }

    /// What the ranges of a buffer have in common, by the buffer's index.
    fn owners(&self) -> serde_json::Map<String, Value> {
        let owner = |ranges: &[Range]| {
            let Range { name, kind, trace, first, last, owner, .. } = ranges[0];
            (owner.to_string(), json!([name, kind, self.summary.weights.encodings.get(&owner), trace, first, last]))
        };
        self.buffers.chunk_by(|a, b| a.owner == b.owner).map(owner).collect()
    }

    /// Three numbers for each range, in order of address: its buffer, its distance from the last one's end, its size.
    fn spaces(&self) -> Vec<Value> {
        let mut spaces = groups(&self.buffers, |range| range.space);
        spaces.sort_by_key(|(space, _)| *space);
        let encoded = spaces.into_iter().map(|(space, mut ranges)| {
            ranges.sort_by_key(|range| range.offset);
            let mut end = 0;
            let numbers = ranges.iter().flat_map(|range| {
                let gap = range.offset.wrapping_sub(std::mem::replace(&mut end, range.end()));
                [range.owner as i64, gap as i64, range.size as i64]
            });
            json!([space, numbers.collect::<Vec<_>>()])
        });
        encoded.collect()
    }

    /// The traces that run the model, with each command's name and the buffers that it touches.
    fn traces(&self) -> Vec<Value> {
        let traces = self.manifest.traces.iter().skip(1).map(|trace| {
            let commands = trace.commands().map(|command| {
                json!([command.name, command.operands.iter().map(|access| access.buffer.0).collect::<Vec<_>>()])
            });
            json!({"name": trace.name, "rows": trace.rows, "commands": commands.collect::<Vec<_>>()})
        });
        traces.collect()
    }
}
