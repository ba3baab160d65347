//! `vttc report`

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use vttc_engine::Monitor;

use super::plan::PlanArguments;
use super::quantisations::Table;
use crate::download::NoChoiceMade;
use crate::output;
use crate::report::Report;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON, with every buffer's address
    #[arg(long, conflicts_with = "html")]
    json: bool,
    /// Write one page with a map of the card's memory
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    plan: PlanArguments,
}

pub fn run(arguments: Arguments, monitor: &dyn Monitor) -> Result<()> {
    let input = arguments.plan.open(monitor);
    if let Some(NoChoiceMade(names)) = input.as_ref().err().and_then(anyhow::Error::downcast_ref)
        && arguments.html.is_none()
    {
        let table = Table::new(names, arguments.plan.options.options().for_compiler(), monitor)?;
        let text = if arguments.json { serde_json::to_string(&table)? + "\n" } else { table.to_string() };
        return Ok(std::io::stdout().write_all(text.as_bytes())?);
    }
    let input = input?;
    let report = Report::new(&input)?;
    if let Some(path) = &arguments.html {
        output::replace_with(path, &arguments.plan.files(&input), monitor, report.to_html())?;
        monitor.note(format_args!("wrote {}", path.display()));
        return Ok(());
    }
    let mut out = std::io::BufWriter::new(std::io::stdout().lock());
    if arguments.json {
        writeln!(out, "{}", report.to_json())?;
    } else {
        write!(out, "{report}")?;
    }
    Ok(out.flush()?)
}
