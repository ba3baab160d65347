//! Works out which files of a commit make up the model that a name asks for.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};

use crate::cache::Cache;
use crate::client::Client;
use crate::file::ModelFile;
use crate::gguf_names::{self, MOST_PARTS};
use crate::model::Model;
use crate::name::{Choice, Name, stays_inside};
use crate::{Found, Observer};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const OPTIONAL: [&str; 4] = [
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
];

#[derive(Debug, thiserror::Error)]
enum Missing {
    #[error("found no such repository, or no {0} in it; check the spelling and the capitals")]
    FromHub(String),
    #[error("{0} has not been downloaded")]
    FromCache(String),
}

/// One commit of a repository.
#[derive(Clone)]
pub struct Snapshot {
    pub name: Name,
    pub cache: Cache,
    /// Without one, only the cached files exist.
    pub client: Option<Client>,
    pub commit: String,
    /// All files, if the hub has been asked for them.
    listing: Option<Vec<String>>,
}

impl Snapshot {
    pub fn cached(name: &Name, cache: Cache, commit: String) -> Snapshot {
        Snapshot { name: name.clone(), cache, client: None, commit, listing: None }
    }

    /// The commit that the name's revision stands for now. A mirror may serve files but no listings, so one is asked for
    /// only where it is needed.
    pub fn newest(name: &Name, cache: Cache, client: Client, observer: &dyn Observer) -> Result<Snapshot> {
        let describe = |file| client.describe(&name.revision, file, observer);
        let known = match &name.choice {
            Choice::File(file) => Some(describe(file)?.ok_or_else(|| Missing::FromHub(file.clone()))?),
            Choice::Nothing => describe(CONFIG)?,
            Choice::Quantisation(_) => None,
        };
        let (commit, listing) = match known {
            Some(remote) => (remote.commit, None),
            None => {
                let listing = client.list(&name.revision, observer)?.ok_or(Missing::FromHub("model".into()))?;
                (listing.commit, Some(listing.files))
            }
        };
        Ok(Snapshot { name: name.clone(), cache, client: Some(client), commit, listing })
    }

    pub fn find(&self, observer: &dyn Observer) -> Result<Found> {
        let model = match &self.name.choice {
            Choice::File(file) => self.gguf(file, observer)?,
            Choice::Quantisation(tag) => self.gguf(&self.file_with_tag(tag, observer)?, observer)?,
            Choice::Nothing => match self.checkpoint(observer) {
                // A repository of GGUF files often has a `config.json` too.
                Err(error) if error.is::<Missing>() => {
                    let files = self.files(observer)?;
                    let models = gguf_names::models(&files);
                    return if models.is_empty() {
                        Err(error)
                    } else {
                        Ok(Found::Choices(self.names(&models, &models)))
                    };
                }
                checkpoint => checkpoint?,
            },
        };
        Ok(Found::Model(Box::new(model)))
    }

    fn files(&self, observer: &dyn Observer) -> Result<Vec<String>> {
        Ok(match (&self.listing, &self.client) {
            (Some(files), _) => files.clone(),
            (None, Some(client)) => client.list(&self.commit, observer)?.map_or_else(Vec::new, |listing| listing.files),
            (None, None) => self.cache.files(&self.commit),
        })
    }

    /// What to type for each of `some` of the `models`.
    fn names(&self, models: &[&str], some: &[&str]) -> Vec<String> {
        some.iter().map(|file| format!("{}{}", self.name.stem, gguf_names::selector(models, file))).collect()
    }

    fn file_with_tag(&self, tag: &str, observer: &dyn Observer) -> Result<String> {
        let files = self.files(observer)?;
        let models = gguf_names::models(&files);
        let list = |some: &[&str]| self.names(&models, some).join("\n  ");
        match gguf_names::with_tag(&models, tag).as_slice() {
            [only] => Ok((*only).into()),
            [] if self.client.is_none() => Err(Missing::FromCache(tag.into()).into()),
            [] if models.is_empty() => bail!("it has no GGUF models; for its safetensors, leave `:{tag}` out"),
            [] => bail!("it has no {tag}; choose one of\n  {}", list(&models)),
            several => bail!("several of its files are {tag}; choose one of\n  {}", list(several)),
        }
    }

    fn gguf(&self, file: &str, observer: &dyn Observer) -> Result<Model> {
        let parts = gguf_names::parts(file).into_iter().map(|part| self.require(&part, observer));
        Ok(Model::new(self.clone(), Some(file.into()), Vec::new(), parts.collect::<Result<_>>()?))
    }

    fn checkpoint(&self, observer: &dyn Observer) -> Result<Model> {
        let mut small = vec![self.require(CONFIG, observer)?, self.require("tokenizer.json", observer)?];
        for file in OPTIONAL {
            small.extend(self.look_for(file, observer)?);
        }
        let weights = match self.look_for(WEIGHTS, observer)? {
            Some(whole) => vec![whole],
            None => {
                let mut index = self.look_for(INDEX, observer)?.ok_or_else(|| self.missing("safetensors weights"))?;
                let shards = shards(&index.contents(self, observer)?).with_context(|| format!("cannot use {INDEX}"))?;
                small.push(index);
                shards.iter().map(|shard| self.require(shard, observer)).collect::<Result<_>>()?
            }
        };
        Ok(Model::new(self.clone(), None, small, weights))
    }

    fn look_for(&self, file: &str, observer: &dyn Observer) -> Result<Option<ModelFile>> {
        if self.cache.snapshot(&self.commit).join(file).exists() {
            return Ok(Some(ModelFile::new(file, None)));
        }
        let Some(client) = &self.client else { return Ok(None) };
        Ok(client.describe(&self.commit, file, observer)?.map(|remote| ModelFile::new(file, Some(remote))))
    }

    fn require(&self, file: &str, observer: &dyn Observer) -> Result<ModelFile> {
        Ok(self.look_for(file, observer)?.ok_or_else(|| self.missing(file))?)
    }

    fn missing(&self, what: &str) -> Missing {
        if self.client.is_some() { Missing::FromHub(what.into()) } else { Missing::FromCache(what.into()) }
    }
}

pub fn shards(index: &[u8]) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index: Index = serde_json::from_slice(index.strip_prefix("\u{feff}".as_bytes()).unwrap_or(index))?;
    let shards: BTreeSet<String> = index.weight_map.into_values().collect();
    ensure!(shards.iter().all(|shard| stays_inside(shard)), "it names a file outside the repository");
    ensure!(!shards.iter().any(|shard| shard.contains(char::is_control)), "it names a file with a control character");
    ensure!(shards.len() <= MOST_PARTS, "it names more than {MOST_PARTS} files");
    Ok(shards)
}
