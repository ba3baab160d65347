//! A checkpoint as the `transformers` library saves it: `config.json`, a tokenizer and safetensors.

mod config;
mod families;
mod folder;
mod shards;
mod tensors;

use std::path::Path;

use serde::Deserialize;
use vttc_text::{SuggestedSampling, Vocabulary};

use crate::checkpoint::{Checkpoint, Format, Tensor, Tensors};
use crate::files::Buffer;
use crate::{Error, Model, architectures, suppression};
use config::{Config, Ids};
use folder::Folder;

pub fn open(path: &Path) -> Result<Model, Error> {
    let unusable = |problems| Error::Unusable { path: path.into(), problems };
    let mut folder = Folder::new(path)?;
    let stated = folder.json("config.json")?.ok_or_else(|| folder.lacks("config.json"))?;
    let config: Config = serde_json::from_value(families::text_config(stated).into())
        .map_err(|error| Error::damaged(&path.join("config.json"), error.to_string()))?;
    let translation = config.translate().map_err(unusable)?;
    let (mut tensors, mut buffers) = shards::read(&mut folder, translation.names())?;
    translation.names().convert(&mut tensors, &mut buffers);
    let warnings = Vec::from_iter(config.tie_word_embeddings.then(|| tie_head(&mut tensors, &buffers)).flatten());
    for (name, values) in &translation.vectors {
        let (tensor, buffer) = Tensor::computed(name, values, buffers.len());
        tensors.insert(name.to_string(), tensor);
        buffers.push(buffer);
    }

    let mut problems = Vec::new();
    if !config.tie_word_embeddings && !tensors.contains_key("output.weight") {
        problems.push("tensor `lm_head.weight` is missing, and `tie_word_embeddings` is not set".into());
    }
    let generation: GenerationConfig = folder.json("generation_config.json")?.unwrap_or_default();
    let suppressed = generation.suppress_tokens.as_deref().unwrap_or_default();
    match suppression::suppress(suppressed, config.vocab_size, &mut tensors, &buffers) {
        Ok(bias) => buffers.extend(bias),
        Err(reason) => problems.push(format!("generation_config.json has `suppress_tokens`, but {reason}")),
    }
    let vocabulary = read_vocabulary(&mut folder, &config, &generation, &mut problems)?;
    let (metadata, vocabulary_size) = (translation.metadata, config.vocab_size);
    let bytes = buffers.iter().map(|buffer| &buffer[..]).collect();
    let checkpoint = Checkpoint { format: Format::Safetensors, metadata, tensors, buffers: bytes, vocabulary_size };
    let traced = architectures::trace(&checkpoint, path, problems)?;
    let Checkpoint { tensors, .. } = checkpoint;
    Ok(Model::new(folder.model_name(), traced, vocabulary, warnings, folder.files, tensors, buffers))
}

/// Sets aside a stored head that is a copy of the embedding. One that differs was trained after the two were untied,
/// so it stays in use, with a warning.
fn tie_head(tensors: &mut Tensors, buffers: &[Buffer]) -> Option<String> {
    let [head, table] = ["output.weight", "token_embd.weight"].map(|name| {
        tensors.get(name).map(|tensor| (tensor.encoding, &tensor.shape, &buffers[tensor.buffer][tensor.bytes.clone()]))
    });
    if head? != table? {
        let warning = "config.json sets `tie_word_embeddings`, but `lm_head.weight` differs from the embedding; it is \
                       used as the head";
        return Some(warning.into());
    }
    let copy = tensors.remove("output.weight")?;
    tensors.insert("lm_head.weight".into(), copy);
    None
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GenerationConfig {
    eos_token_id: Ids,
    suppress_tokens: Option<Vec<i64>>,
    #[serde(flatten)]
    rest: serde_json::Map<String, serde_json::Value>,
}

fn read_vocabulary(
    folder: &mut Folder,
    config: &Config,
    generation: &GenerationConfig,
    problems: &mut Vec<String>,
) -> Result<Vocabulary, Error> {
    let tokenizer = folder.large_json("tokenizer.json")?.ok_or_else(|| folder.lacks("tokenizer.json"))?;
    let options = folder.large_json("tokenizer_config.json")?;
    let mut vocabulary = match Vocabulary::from_hugging_face(&tokenizer, options.as_deref(), config.vocab_size) {
        Ok(vocabulary) => vocabulary,
        Err(error) => {
            problems.push(error.to_string());
            return Ok(Vocabulary::default());
        }
    };
    vocabulary.chat_template = folder.text("chat_template.jinja")?.or(vocabulary.chat_template);
    if let Ok(mut more) = Folder::new(&folder.path.join("additional_chat_templates")) {
        vocabulary.tool_template = more.text("tool_use.jinja")?.or(vocabulary.tool_template);
        folder.files.append(&mut more.files);
    }
    let keys = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"];
    vocabulary.sampling = SuggestedSampling::read(keys, |key| Some(generation.rest.get(key)?.as_f64()? as f32));

    let ends = config.eos_token_id.below(config.vocab_size).chain(generation.eos_token_id.below(config.vocab_size));
    for id in ends {
        if *vocabulary.eos.get_or_insert(id) != id && !vocabulary.end_of_turn.contains(&id) {
            vocabulary.end_of_turn.push(id);
        }
    }
    vocabulary.bos = vocabulary.bos.or(config.bos_token_id.below(config.vocab_size).next());
    problems.extend(vocabulary.check().err().map(|error| error.to_string()));
    Ok(vocabulary)
}
