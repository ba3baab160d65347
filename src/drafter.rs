//! The source of a compilation's drafts.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use vttc_engine::Monitor;
use vttc_frontend::{Model, Skipped};
use vttc_ir::{Graph, Module, Node};

use crate::download::{self, Download};

/// A small model's tensors have the same names as the model's, so this goes before them.
const PREFIX: &str = "draft.";

pub enum Drafter {
    /// With no drafts asked for, this is none at all.
    Lookup,
    Block,
    /// While there is a download, its weights are blank.
    Model(Arc<Model>, Option<Box<Download>>),
}

impl Drafter {
    pub fn open(path: &Path, model: &Model, monitor: &dyn Monitor) -> Result<Drafter> {
        let opened = download::hub_name(path)
            .map_or_else(|| Ok((vttc_frontend::open(path)?, None)), |name| download::open(name, monitor));
        let (small, download) = opened.context("--draft takes auto, none, mtp, lookup or a model")?;
        let [own, wanted] = [&small, model].map(|model| &model.vocabulary.tokens);
        let sizes =
            [&small, model].map(|model| model.module.main().logits().map(|it| model.module.main()[it].ty.width()));
        let difference = match own.iter().zip(wanted).position(|(a, b)| a != b) {
            Some(id) => Some(format!("its token {id} is {:?}, not {:?}", own[id], wanted[id])),
            None if sizes[0] != sizes[1] => {
                Some(format!("it has {} tokens, not {}", sizes[0].unwrap_or(0), sizes[1].unwrap_or(0)))
            }
            None => None,
        };
        ensure!(
            difference.is_none(),
            "the draft model {} has another vocabulary than the model: {}; use one with the same tokenizer, or --draft lookup",
            path.display(),
            difference.unwrap_or_default()
        );
        Ok(Drafter::Model(Arc::new(small), download.map(Box::new)))
    }

    /// What is to be compiled, and the model's tensors that it leaves out.
    pub fn module<'m>(&self, model: &'m Model) -> Result<(Cow<'m, Module>, &'m [Skipped])> {
        let (graph, skipped) = match self {
            Drafter::Lookup => return Ok((Cow::Borrowed(&model.module), &model.skipped)),
            Drafter::Block => {
                let block = model.draft_block.as_ref();
                let block = block
                    .map_err(|why| anyhow!("--draft mtp cannot be used with this model: {why}; try --draft lookup"))?;
                (block.graph.clone(), &block.skipped)
            }
            Drafter::Model(small, _) => (renamed(small.module.main()), &model.skipped),
        };
        let mut module = model.module.clone();
        module.add(Module::DRAFTER, graph);
        Ok((Cow::Owned(module), skipped))
    }

    pub fn small_model(&self) -> Option<&Model> {
        if let Drafter::Model(small, _) = self { Some(small) } else { None }
    }

    pub fn is_downloaded(&self) -> bool {
        !matches!(self, Drafter::Model(_, Some(_)))
    }

    /// The same with real weights.
    pub fn downloaded(&self, monitor: &dyn Monitor) -> Result<Drafter> {
        Ok(match self {
            Drafter::Lookup => Drafter::Lookup,
            Drafter::Block => Drafter::Block,
            Drafter::Model(_, Some(download)) => Drafter::Model(Arc::new(download.finish(monitor)?), None),
            Drafter::Model(small, None) => Drafter::Model(small.clone(), None),
        })
    }

    /// As [`Model::rows`], for any tensor of the [`Drafter::module`].
    pub fn rows<'m>(&'m self, model: &'m Model, name: &str, rows: Range<usize>) -> &'m [u8] {
        let (model, name) = self.small_model().zip(name.strip_prefix(PREFIX)).unwrap_or((model, name));
        model.rows(name, rows)
    }
}

fn renamed(graph: &Graph) -> Graph {
    let mut renamed = Graph::default();
    for value in graph.values() {
        renamed.push(
            Node { name: format!("{PREFIX}{}", graph[value].name), ..graph[value].clone() },
            &graph.operands(value),
        );
    }
    renamed
}
