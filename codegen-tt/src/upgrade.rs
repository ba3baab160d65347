//! Compiles a stored plan anew, from its own graph, weights, vocabulary and options.

use std::io::{Seek, Write};

use vttc_ir::{Graph, Module, Precision, Type};
use vttc_passes::schedule::{Contents, WeightPart};
use vttc_plan::CheckedPlan;

use crate::constants::Tensors;
use crate::{Compiled, Context, Error, Notes, Options, Pool, Source, StoredWeights, compile};

/// A plan of the current format, whose weights are still those of the old one.
pub struct Upgrade<'p> {
    /// It may not fit its card.
    pub compiled: Compiled,
    weights: StoredWeights<'p>,
}

impl<'p> Upgrade<'p> {
    pub fn new(plan: &'p CheckedPlan) -> Result<Upgrade<'p>, Error> {
        let notes: Notes = serde_json::from_slice(&plan.sections.notes)
            .map_err(|error| Error::Notes(format!("are malformed ({error})")))?;
        let (traced, typed) =
            (graph(notes.graphs.first().map(|it| &it.1))?, graph(notes.graphs.last().map(|it| &it.1))?);
        let lacking = |name: &str| Error::Notes(format!("do not say where {} is", name.escape_debug()));
        let weights = StoredWeights::new(plan, &notes, &traced).map_err(|name| lacking(&name))?;
        let options = options(plan, &notes, &typed)?;
        let mut module = Module::new(traced);
        if let Some(drafter) = notes.drafts.as_ref().and_then(|drafts| drafts.graph.as_ref()) {
            module.add(Module::DRAFTER, graph(Some(drafter))?);
        }
        let source = Source {
            name: &notes.name,
            architecture: &notes.architecture,
            module: &module,
            context_limit: notes.context_limit as usize,
            vocabulary: plan.sections.vocabulary.clone(),
            skipped: notes.skipped.clone(),
        };
        let compiled = compile(source, &options)?;
        for buffer in &compiled.placed.schedule.buffers {
            let Contents::Weight(part @ WeightPart { tensor, first_row, layout, .. }) = &buffer.contents else {
                continue;
            };
            let mut first_rows = (*first_row..first_row + layout.rows).step_by(layout.piece_rows());
            if first_rows.any(|row| weights.piece(part, 0, row).is_none()) {
                return Err(lacking(tensor));
            }
        }
        Ok(Upgrade { compiled, weights })
    }

    /// As [`Compiled::write`].
    pub fn write<W: Write + Seek + Send>(
        &self,
        out: W,
        progress: &(dyn Fn(u64) -> std::io::Result<()> + Sync),
    ) -> Result<W, Error> {
        self.compiled.write_from(out, Tensors::Plan(&self.weights), progress)
    }
}

fn graph(text: Option<&String>) -> Result<Graph, Error> {
    let text = text.ok_or_else(|| Error::Notes("have no graph".into()))?;
    let invalid = |error: &dyn std::fmt::Display| Error::Notes(format!("have a graph that is not valid ({error})"));
    let graph = text.parse().map_err(|error| invalid(&error))?;
    vttc_ir::verify(&graph).map_err(|violations| invalid(&violations))?;
    Ok(graph)
}

/// Those that the plan was compiled with. `typed` is its last graph.
fn options(plan: &CheckedPlan, notes: &Notes, typed: &Graph) -> Result<Options, Error> {
    let manifest = plan.manifest();
    let precision = [Precision::Balanced, Precision::Exact].into_iter().find(|it| it.to_string() == notes.precision);
    // The notes keep no options. Only the reason for a cache's type tells whether `--kv` was given.
    let is_cache_given = notes.decisions.iter().any(|decision| decision.reason.starts_with("set by hand"));
    let cache = typed.values().find_map(|value| match typed[value].ty {
        Type::Cache { stored, .. } if is_cache_given => Some(stored),
        _ => None,
    });
    Ok(Options {
        target: manifest.target,
        chips: manifest.chips,
        context: Context::Positions(manifest.context),
        slots: manifest.slots,
        pool: (manifest.pool_pages.filter(|&pages| pages != manifest.slots * manifest.pages_per_slot()))
            .map_or(Pool::Whole, |pages| Pool::Positions(pages * manifest.page_positions())),
        drafts: manifest.drafts,
        cores: manifest.cores(),
        cache,
        precision: precision.ok_or_else(|| Error::Notes("name no known precision".into()))?,
        safe_codes: !manifest.minus_zero,
    })
}
