//! `vttc dump`

use std::io::Write;

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use vttc_codegen_tt::Notes;
use vttc_engine::Monitor;
use vttc_plan::mailbox::port;
use vttc_plan::{Command, Home, Manifest, Sections, Work};
use vttc_text::printable;

use super::plan::PlanArguments;
use crate::open::Input;

#[derive(clap::Args)]
pub struct Arguments {
    /// The pass after which to show the program
    #[arg(long, value_name = "PASS", ignore_case = true, default_value = "plane-types")]
    after: Pass,
    #[command(flatten)]
    plan: PlanArguments,
}

#[derive(Clone, Copy, ValueEnum)]
enum Pass {
    /// The graph as traced
    Trace,
    /// The graph after keep-quant fusion
    Fuse,
    /// The graph with each plane's type chosen
    PlaneTypes,
    /// The graph that each of several chips runs
    Split,
    /// The schedule with its side tables, as the compiler holds it; needs a model
    Place,
    /// The commands of each trace, with their cores and barriers
    Schedule,
    /// Each buffer with its address
    Memory,
    /// The machine code
    Code,
}

pub fn run(arguments: Arguments, monitor: &dyn Monitor) -> Result<()> {
    let input = arguments.plan.open(monitor)?;
    let (sections, notes) = (input.sections(), input.notes()?);
    let out = &mut std::io::BufWriter::new(std::io::stdout().lock());
    match arguments.after {
        Pass::Place => {
            let Input::Model(compilation) = &input else {
                bail!("a plan does not keep that form; give the model, or use `--after schedule`")
            };
            write!(out, "{}", compilation.compiled.placed)?;
        }
        Pass::Split => {
            let graph = notes.split.as_ref().context("only a plan for several chips has that graph; add --chips")?;
            graph.lines().try_for_each(|line| writeln!(out, "{}", printable(line)))?;
        }
        Pass::Schedule => commands(out, &sections.manifest)?,
        Pass::Memory => buffers(out, &sections.manifest)?,
        Pass::Code => code(out, sections, &notes)?,
        pass => {
            let name = pass.to_possible_value().expect("no pass is hidden");
            let graph = notes
                .graphs
                .iter()
                .find(|(pass, _)| pass == name.get_name())
                .context("the plan does not hold that graph")?;
            graph.1.lines().try_for_each(|line| writeln!(out, "{}", printable(line)))?;
        }
    }
    Ok(out.flush()?)
}

fn commands(out: &mut impl Write, manifest: &Manifest) -> Result<()> {
    let mut indices = 0..;
    for trace in &manifest.traces {
        writeln!(out, "trace {}, {} rows", trace.name, trace.rows)?;
        for phase in &trace.phases {
            let needs = phase.needs.map(|set| format!(", if there is a {}", manifest.row_set(set).name));
            writeln!(out, "  phase {}{}", phase.name, needs.unwrap_or_default())?;
            for (each, index) in phase.commands.iter().zip(&mut indices) {
                writeln!(out, "{index:5}  {}", command(manifest, each))?;
            }
        }
    }
    Ok(())
}

fn command(manifest: &Manifest, command: &Command) -> String {
    let work = match command.work {
        Work::Lanes(program) => manifest.programs[program as usize].name.as_str(),
        Work::Product(_) => "product",
        Work::Exchange(_) => "exchange",
        Work::WideProduct(_) => "wide product",
        Work::ExpertProduct(_) => "expert product",
    };
    let names = |writes: bool| {
        let accesses = command.operands.iter().filter(|access| access.writes() == writes);
        let shown = accesses.filter(|access| writes || access.buffer != manifest.ports[port::STEP]);
        shown.map(|access| manifest.buffer(access.buffer).name.as_str()).collect::<Vec<_>>().join(", ")
    };
    let per = command.per_row.map_or(String::new(), |set| format!(" a {}", manifest.row_set(set).name));
    let (items, core, barrier) = (command.items, command.first_core, if command.barrier { "; barrier" } else { "" });
    format!("{} = {work}({}); {items} items{per} from core {core}{barrier}", names(true), names(false))
}

fn buffers(out: &mut impl Write, manifest: &Manifest) -> Result<()> {
    for buffer in &manifest.buffers {
        let place = match &buffer.home {
            Home::Streams { first_core, offsets } => {
                format!("Streams of {} cores from core {first_core}", offsets.len())
            }
            home => format!("{home:?} at {:#x}", buffer.offset),
        };
        write!(out, "{}: {:?}, {} x {} bytes, {place}", buffer.name, buffer.kind, buffer.records, buffer.record_bytes)?;
        match buffer.lifetime {
            Some(life) => writeln!(out, ", trace {} commands {} to {}", life.trace, life.first, life.last)?,
            None => writeln!(out)?,
        }
    }
    Ok(())
}

fn code(out: &mut impl Write, sections: &Sections, notes: &Notes) -> Result<()> {
    let words: Vec<u32> = sections.code.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes)).collect();
    for routine in &notes.routines {
        let own = words
            .get(routine.first_word..)
            .and_then(|rest| rest.get(..routine.words))
            .context("the plan's notes do not match its code")?;
        let base = sections.manifest.image.base + 4 * routine.first_word as u32;
        write!(out, "{}:\n{}", printable(&routine.name), vttc_kernels::disassemble(base, own))?;
    }
    Ok(())
}
