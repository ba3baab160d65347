//! `vttc report` on a repository of GGUF files: a row for each, from its header alone.

use std::fmt;

use anyhow::Result;
use serde::Serialize;
use vttc_codegen_tt::Options;
use vttc_engine::Monitor;
use vttc_text::printable;

use crate::compile::Compilation;
use crate::download::{Download, DownloadFailed};
use crate::units::gigabytes;

/// The shape of the JSON.
#[derive(Serialize)]
pub struct Table {
    /// The smallest first.
    quantisations: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    bytes: u64,
    fits: bool,
    largest_context: u32,
    /// Estimated. `None` if no context fits.
    decode_tokens_per_s: Option<f64>,
    /// Why vttc cannot compile it at all.
    refusal: Option<String>,
}

impl Table {
    pub fn new(names: &[String], options: Options, monitor: &dyn Monitor) -> Result<Table> {
        let mut quantisations =
            names.iter().map(|name| Row::new(name, options, monitor)).collect::<Result<Vec<_>>>()?;
        quantisations.sort_by_key(|row| row.bytes);
        Ok(Table { quantisations })
    }
}

impl Row {
    fn new(name: &str, options: Options, monitor: &dyn Monitor) -> Result<Row> {
        let download = Download::find(name, monitor)?;
        let (name, bytes) = (name.into(), download.bytes());
        let row = Row { name, bytes, fits: false, largest_context: 0, decode_tokens_per_s: None, refusal: None };
        match download.open(monitor).and_then(|(model, download)| Compilation::of(model, download, options)) {
            Ok(compilation) => {
                let notes = &compilation.compiled.notes;
                let (fits, largest_context) = (notes.memory.fits(), notes.memory.largest_context);
                let decode_tokens_per_s = (largest_context > 0).then_some(notes.speed.estimated_tokens_per_s);
                Ok(Row { fits, largest_context, decode_tokens_per_s, ..row })
            }
            Err(error) if error.is::<DownloadFailed>() => Err(error),
            Err(error) => Ok(Row { refusal: Some(format!("{error:#}")), ..row }),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.quantisations.iter().map(|row| row.name.chars().count()).max().unwrap_or(0);
        let mut line = |[name, size, fits, context, speed]: [&str; 5]| {
            writeln!(f, "{name:<width$}  {size:>9}  {fits:<7}  {context:>15}  {speed:>19}")
        };
        line(["Model", "Download", "Fits", "Largest context", "Tokens/s, estimated"])?;
        for row in &self.quantisations {
            let fits = match row {
                Row { refusal: Some(_), .. } => "refused",
                Row { fits: true, .. } => "yes",
                Row { fits: false, .. } => "no",
            };
            let (context, speed) = match row.decode_tokens_per_s {
                Some(speed) => {
                    (row.largest_context.to_string(), format!("{:.1} to {speed:.1}", crate::report::pessimistic(speed)))
                }
                None => ("-".into(), "-".into()),
            };
            line([&row.name, &gigabytes(row.bytes), fits, &context, &speed])?;
        }
        for refusal in self.quantisations.iter().filter_map(|row| row.refusal.as_ref()) {
            let first_lines: Vec<&str> =
                refusal.lines().take(2).map(|line| line.trim_start_matches([' ', '-'])).collect();
            write!(f, "\n{}", printable(&first_lines.join(" ")))?;
        }
        writeln!(f, "\n`vttc report MODEL` has the details of each.")
    }
}
