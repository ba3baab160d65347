//! GGUF versions 2 and 3.

mod header;
mod layout;
mod split;
mod vocabulary;

use std::path::Path;

use crate::checkpoint::{Checkpoint, Format, Tensors};
use crate::files::Buffer;
use crate::metadata::{Metadata, Value};
use crate::settings::Settings;
use crate::{Error, Model, architectures, limits, suppression};

const SUPPRESSED: &str = "ggml.suppress_tokens";

pub fn open(path: &Path) -> Result<Model, Error> {
    let file = Buffer::map(path)?;
    let (index, count) = split::position(path, &header::read(&file, limits::HEADER_BYTES)?.metadata)?;
    if count == 1 {
        return open_parts(vec![file]);
    }
    drop(file);
    open_parts(split::siblings(path, index, count)?.iter().map(|part| Buffer::map(part)).collect::<Result<_, _>>()?)
}

pub fn ends_inside_header(file: &Buffer) -> bool {
    matches!(header::read(file, limits::HEADER_BYTES), Err(Error::CutOff { .. }))
}

pub fn open_parts(mut parts: Vec<Buffer>) -> Result<Model, Error> {
    let path = &parts[0].path;
    let (metadata, mut tensors) = read_parts(&parts)?;
    let name = metadata.get("general.name").and_then(Value::text).filter(|name| !name.is_empty());
    let name = name.unwrap_or_else(|| path.file_stem().unwrap_or_default().to_string_lossy().into_owned());

    let keys = Settings::new(&metadata, "tokenizer");
    let mut vocabulary = vocabulary::read(&keys);
    vocabulary.sampling =
        vttc_text::SuggestedSampling::read(["temp", "top_k", "top_p", "min_p", "penalty_repeat"], |key| {
            metadata.get(&format!("general.sampling.{key}"))?.number()
        });
    // No key says so: llama.cpp goes by the model's name.
    vocabulary.strips_after_specials =
        metadata.contains_key("general.name") && ["phi3", "phi-3"].iter().any(|phi| name.to_lowercase().contains(phi));
    let vocabulary_size = vocabulary.tokens.len();
    let suppressed = keys.list(SUPPRESSED, "token ids", 0..=limits::TOKENS, |id| id.integer()).unwrap_or_default();
    let bias = suppression::suppress(&suppressed, vocabulary_size, &mut tensors, &parts);
    let bias = bias.inspect_err(|reason| keys.refuse(SUPPRESSED, reason)).unwrap_or_default();
    let mut problems = keys.problems();
    if problems.is_empty() {
        problems.extend(vocabulary.check().err().map(|error| error.to_string()));
    }
    let buffers = parts.iter().chain(&bias).map(|buffer| &buffer[..]).collect();
    let checkpoint = Checkpoint { format: Format::Gguf, metadata, tensors, buffers, vocabulary_size };
    let traced = architectures::trace(&checkpoint, path, problems)?;
    let Checkpoint { tensors, .. } = checkpoint;
    let files = parts.iter().map(|part| part.path.clone()).collect();
    parts.extend(bias);
    let warnings = Vec::from_iter(vocabulary::doubt(&vocabulary));
    Ok(Model::new(name, traced, vocabulary, warnings, files, tensors, parts))
}

/// The first part's metadata, and the tensors of all.
fn read_parts(parts: &[Buffer]) -> Result<(Metadata<'_>, Tensors), Error> {
    let path = &parts[0].path;
    let mut metadata = Metadata::new();
    let mut tensors = Tensors::new();
    let mut unknown = Vec::new();
    let mut budget = limits::HEADER_BYTES;
    for (index, part) in parts.iter().enumerate() {
        let header = header::read(part, budget)?;
        budget -= header.length;
        refuse_companions(&part.path, &header.metadata)?;
        let (claimed, of) = split::position(&part.path, &header.metadata)?;
        if (claimed, of) != (index, parts.len()) {
            let problem =
                format!("it is part {} of {of}, in the place of {} of {}", claimed + 1, index + 1, parts.len());
            return Err(Error::damaged(&part.path, problem));
        }
        if tensors.len() + unknown.len() + header.entries.len() > limits::TENSORS {
            return Err(Error::damaged(path, format!("its parts hold over {} tensors", limits::TENSORS)));
        }
        layout::place(part, index, &header, &mut tensors, &mut unknown)?;
        if index == 0 {
            metadata = header.metadata;
        }
    }
    if !unknown.is_empty() {
        return Err(Error::Unusable { path: path.clone(), problems: unknown });
    }
    if tensors.is_empty() {
        return Err(Error::not_a_model(path, "a GGUF file with no tensors, perhaps a vocabulary alone"));
    }
    match metadata.get("split.tensors.count") {
        Some(count) if parts.len() > 1 && count.integer() != Some(tensors.len()) => {
            let problem = format!("its parts hold {} tensors, not {count}; are they of one model?", tensors.len());
            Err(Error::damaged(path, problem))
        }
        _ => Ok((metadata, tensors)),
    }
}

/// GGUF files that are published beside a model, and are easily taken for it.
fn refuse_companions(path: &Path, metadata: &Metadata) -> Result<(), Error> {
    let is = |key: &str, text: &str| metadata.get(key) == Some(&Value::Text(text.as_bytes()));
    let what = if is("general.type", "adapter") || metadata.contains_key("adapter.type") {
        "a LoRA adapter, not a whole model; merge it into its base model first"
    } else if is("general.type", "mmproj") || is("general.architecture", "clip") {
        "a multimodal projector (mmproj); give the language model that comes with it"
    } else if is("general.type", "imatrix") {
        "an importance matrix, which is used for quantising; give the model itself"
    } else if is("general.architecture", "controlvector") {
        "a control vector; give the model itself"
    } else {
        return Ok(());
    };
    Err(Error::not_a_model(path, what))
}
