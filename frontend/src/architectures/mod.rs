//! One tracer for each architecture.

mod decoder;
mod deepseek2;
mod gemma3;
mod gemma4;
mod glm4moe;
mod gpt_oss;
mod granite;
mod llama;
mod mistral3;
mod mixture;
mod nemotron;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen35;
mod rope;
mod unread;

use std::path::Path;

use vttc_ir::{Module, split_layer};

use crate::checkpoint::{Checkpoint, Tensors};
use crate::files::Buffer;
use crate::metadata::Value;
use crate::settings::Settings;
use crate::tracer::{Plane, Record, ShortDivisors, Stacks, Tracer};
use crate::{DraftBlock, Error, Skipped};
use decoder::Decoder;
pub use unread::is_of_other_mode;

/// Gives the logits.
type Trace = for<'a> fn(&Decoder<'a>) -> Plane<'a>;

const ARCHITECTURES: &[(&str, Trace)] = &[
    ("deepseek2", deepseek2::trace),
    ("gemma3", gemma3::trace),
    ("gemma4", gemma4::trace),
    ("glm4moe", glm4moe::trace),
    ("gpt-oss", gpt_oss::trace),
    ("granite", granite::trace),
    ("granitemoe", granite::trace),
    ("llama", llama::trace),
    ("mistral3", mistral3::trace),
    ("nemotron_h_moe", nemotron::trace),
    ("phi3", phi3::trace),
    ("qwen2", qwen2::trace),
    ("qwen3", qwen3::trace),
    ("qwen35", qwen35::trace),
    ("qwen35moe", qwen35::trace),
    ("qwen3moe", qwen3::trace),
];

pub struct Traced {
    pub architecture: String,
    pub module: Module,
    pub context_limit: usize,
    pub skipped: Vec<Skipped>,
    /// The graph's weights that are parts of a tensor of the file.
    pub parts: Tensors,
    pub stacks: Stacks,
    pub computed: Vec<Buffer>,
    pub short_divisors: Option<ShortDivisors>,
    pub draft_block: Result<DraftBlock, String>,
}

/// Fails if the checkpoint has any problem, or the reader has already found `problems`.
pub fn trace(checkpoint: &Checkpoint, path: &Path, mut problems: Vec<String>) -> Result<Traced, Error> {
    let unusable = |problems| Error::Unusable { path: path.into(), problems };
    let named = checkpoint.metadata.get("general.architecture");
    let known = ARCHITECTURES.iter().find(|(name, _)| named == Some(&Value::Text(name.as_bytes())));
    let Some((architecture, trace)) = known else {
        let supported = ARCHITECTURES.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ");
        let problem = match named {
            Some(name) => format!("the architecture {name} is not supported; vttc has {supported}"),
            None => "the key `general.architecture` is missing".into(),
        };
        problems.insert(0, problem);
        return Err(unusable(problems));
    };

    let settings = Settings::new(&checkpoint.metadata, architecture);
    let tracer = Tracer::new(checkpoint);
    let decoder = Decoder::new(checkpoint, &settings, &tracer);
    trace(&decoder);
    unread::refuse_settings(&settings, decoder.head_dim);
    let mut record = tracer.finish();

    // A wrong setting makes many tensors look misshapen, so those are reported only if the settings are right.
    let wrong_settings = settings.problems();
    if wrong_settings.is_empty() && checkpoint.vocabulary_size > 0 {
        problems.append(&mut record.problems);
    }
    problems.extend(wrong_settings);
    problems.extend(unread::weight_modifiers(checkpoint, &record));
    if !problems.is_empty() {
        return Err(unusable(problems));
    }
    let skipped = skipped(checkpoint, &decoder, &record);
    let draft_block = draft_block(checkpoint, architecture).map(|own| {
        record.parts.extend(own.parts);
        record.stacks.extend(own.stacks);
        let unused = skipped.iter().filter(|tensor| !own.weights.contains_key(&tensor.name));
        DraftBlock { skipped: unused.cloned().collect(), graph: own.graph }
    });
    Ok(Traced {
        architecture: architecture.to_string(),
        context_limit: decoder.context,
        skipped,
        draft_block,
        module: Module::new(record.graph),
        parts: record.parts,
        stacks: record.stacks,
        computed: record.computed,
        short_divisors: record.short_divisors,
    })
}

/// Says why not, if the model has no draft block that can be used.
fn draft_block(checkpoint: &Checkpoint, architecture: &'static str) -> Result<Record, String> {
    let (settings, tracer) = (Settings::new(&checkpoint.metadata, architecture), Tracer::new(checkpoint));
    let decoder = Decoder::new(checkpoint, &settings, &tracer);
    if decoder.draft_blocks == 0 {
        return Err("it has no draft (MTP) block".into());
    }
    if !["qwen35", "qwen35moe"].contains(&architecture) {
        return Err(format!("the draft (MTP) block of {architecture} is not supported"));
    }
    qwen35::trace_draft_block(&decoder);
    let record = tracer.finish();
    if !record.computed.is_empty() {
        return Err("its draft (MTP) block has tensors in a form that is not supported".into());
    }
    let problem = settings.problems().into_iter().chain(record.problems.iter().cloned()).next();
    problem.map_or(Ok(record), |problem| Err(format!("its draft (MTP) block is not whole: {problem}")))
}

fn skipped(checkpoint: &Checkpoint, decoder: &Decoder, record: &Record) -> Vec<Skipped> {
    const DRAFT: &str = "a draft (MTP) block, which only speculative decoding uses";
    let drafts = decoder.blocks..decoder.blocks + decoder.draft_blocks;
    let mut absent_drafts: Vec<usize> = drafts.clone().collect();
    let mut skipped = Vec::new();
    for (name, tensor) in checkpoint.tensors.iter().filter(|(name, _)| !record.weights.contains_key(*name)) {
        let draft = split_layer(name).0.filter(|block| drafts.contains(block));
        absent_drafts.retain(|block| Some(*block) != draft);
        let reason = match draft {
            Some(_) => DRAFT,
            None if is_of_other_mode(name) => "for images or sound",
            None => "not used by this architecture",
        };
        skipped.push(Skipped { name: name.clone(), bytes: tensor.bytes.len() as u64, reason: reason.into() });
    }
    let absent = |block| Skipped { name: format!("blk.{block}"), bytes: 0, reason: DRAFT.into() };
    skipped.extend(absent_drafts.into_iter().map(absent));
    skipped
}
