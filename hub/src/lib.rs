//! Turns `hf:OWNER/REPO[/FILE]` into a local path, through the cache that Hugging Face's own tools use.

mod cache;
mod client;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use cache::Cache;
use client::{Client, Unreachable};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const OPTIONAL: [&str; 3] = ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"];
const MOST_PARTS: usize = 1024;

/// Hears what a person would want to know of a download.
pub trait Observer {
    fn note(&self, message: std::fmt::Arguments);

    /// This many bytes of a file are about to come. The result is called with each further count that has.
    fn transfer(&self, file: &str, bytes: u64) -> Box<dyn Fn(u64)>;
}

/// A path stays as it is. `hf:OWNER/REPO` gives a folder of safetensors, and `hf:OWNER/REPO/FILE` a GGUF file.
pub fn resolve(model: &str, observer: &dyn Observer) -> Result<PathBuf> {
    resolve_with(model, &|name| std::env::var(name).ok().filter(|value| !value.is_empty()), observer)
}

fn resolve_with(model: &str, variable: &dyn Fn(&str) -> Option<String>, observer: &dyn Observer) -> Result<PathBuf> {
    let Some(name) = model.strip_prefix("hf:") else { return Ok(model.into()) };
    let (repository, file) = parse(name)?;
    let settings = Settings::read(variable)?;
    let cache = Cache::new(&settings.cache, &repository);
    let parts = file.map(split_parts);
    let first = parts.as_ref().map_or(CONFIG, |parts| &parts[0]);
    let gather = |snapshot: &Snapshot| -> Result<PathBuf> {
        match &parts {
            Some(parts) => parts.iter().try_for_each(|part| snapshot.require(part).map(drop))?,
            None => snapshot.require_checkpoint()?,
        }
        let folder = cache.snapshot(&snapshot.commit);
        Ok(file.map_or(folder.clone(), |file| folder.join(file)))
    };
    let from_cache = || {
        let commit = cache.main_commit().context("it has not been downloaded")?;
        gather(&Snapshot { cache: &cache, client: None, commit, observer })
    };
    if settings.offline {
        return from_cache().context("HF_HUB_OFFLINE is set");
    }

    let client = Client::new(&settings, &repository);
    let from_hub = || -> Result<PathBuf> {
        let commit = client.describe("main", first)?.with_context(|| lacks(first))?.commit;
        let snapshot = Snapshot { cache: &cache, client: Some(&client), commit, observer };
        let path = gather(&snapshot)?;
        // Only now, so that an interrupted update leaves the earlier commit usable offline.
        cache.set_main_commit(&snapshot.commit)?;
        Ok(path)
    };
    match from_hub() {
        Err(error) if error.is::<Unreachable>() => from_cache().map_err(|_| error),
        result => result,
    }
}

/// The variables that Hugging Face's tools read.
struct Settings {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
    /// How long the hub may stay silent.
    patience: Duration,
}

impl Settings {
    fn read(variable: &dyn Fn(&str) -> Option<String>) -> Result<Settings> {
        let path = |name| variable(name).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name| Some(home.as_ref()?.join(name));
        let stored_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        let token = variable("HF_TOKEN").or_else(stored_token).map(|token| token.trim().to_owned());
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_lowercase();
        let timeouts = ["HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"].into_iter().filter_map(variable);
        let seconds = timeouts.filter_map(|seconds| seconds.parse::<u32>().ok()).fold(30, u32::max);
        Ok(Settings {
            patience: Duration::from_secs(seconds.into()),
            cache: path("HF_HUB_CACHE").or_else(|| in_home("hub")).context("no folder for downloads; set HF_HOME")?,
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token: token.filter(|token| !token.is_empty()),
            offline: ["1", "true", "yes", "on"].contains(&offline.as_str()),
        })
    }
}

/// `OWNER/REPO`, and the file if there is one.
fn parse(name: &str) -> Result<(String, Option<&str>)> {
    let is_word =
        |word: &str| stays_inside(word) && word.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c));
    let mut pieces = name.trim_end_matches('/').splitn(3, '/');
    match (pieces.next(), pieces.next(), pieces.next()) {
        (Some(owner), Some(repository), file)
            if is_word(owner) && is_word(repository) && file.is_none_or(stays_inside) =>
        {
            Ok((format!("{owner}/{repository}"), file))
        }
        _ => bail!("`hf:{name}` is not of the form hf:OWNER/REPO or hf:OWNER/REPO/FILE"),
    }
}

/// Whether a relative path cannot leave the folder that it is joined to.
fn stays_inside(path: &str) -> bool {
    path.split('/').all(|piece| !["", ".", ".."].contains(&piece))
}

/// All of `NAME-0000N-of-0000M.gguf`, or else the file alone.
fn split_parts(file: &str) -> Vec<String> {
    let parts = || {
        let (start, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, _) = start.rsplit_once('-')?;
        let count = count.parse().ok().filter(|count| *count <= MOST_PARTS)?;
        Some((1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect::<Vec<_>>())
    };
    parts().filter(|parts| parts.iter().any(|part| part == file)).unwrap_or_else(|| vec![file.into()])
}

fn lacks(file: &str) -> String {
    let hint = match file {
        CONFIG | INDEX => "; if it holds GGUF files, name one: hf:OWNER/REPO/FILE.gguf",
        _ => "; check the spelling and the capitals",
    };
    let file = if file == INDEX { "safetensors weights" } else { file };
    format!("found no such repository, or no {file} in it{hint}")
}

/// One commit of a repository. Without a client, only the cached files exist.
struct Snapshot<'a> {
    cache: &'a Cache,
    client: Option<&'a Client>,
    commit: String,
    observer: &'a dyn Observer,
}

impl Snapshot<'_> {
    fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        let path = self.cache.snapshot(&self.commit).join(file);
        if path.exists() {
            return Ok(Some(path));
        }
        let Some(client) = self.client else { return Ok(None) };
        let Some(remote) = client.describe(&self.commit, file)? else { return Ok(None) };
        let download = |partial: &mut _| client.download(&self.commit, file, remote.size, partial, self.observer);
        self.cache
            .store(&self.commit, file, &remote.etag, self.observer, download)
            .with_context(|| format!("downloading {file}"))?;
        Ok(Some(path))
    }

    fn require(&self, file: &str) -> Result<PathBuf> {
        let missing = || if self.client.is_some() { lacks(file) } else { format!("{file} has not been downloaded") };
        self.fetch(file)?.with_context(missing)
    }

    /// The weights come last, so that their presence shows that the small files were looked for.
    fn require_checkpoint(&self) -> Result<()> {
        self.require(CONFIG)?;
        self.require("tokenizer.json")?;
        OPTIONAL.iter().try_for_each(|file| self.fetch(file).map(drop))?;
        if self.fetch(WEIGHTS)?.is_none() {
            let index = self.require(INDEX)?;
            let shards = shards(&index).with_context(|| format!("cannot use {}", index.display()))?;
            shards.iter().try_for_each(|shard| self.require(shard).map(drop))?;
        }
        Ok(())
    }
}

fn shards(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index: Index = serde_json::from_slice(&std::fs::read(index)?)?;
    let shards: BTreeSet<String> = index.weight_map.into_values().collect();
    ensure!(shards.iter().all(|shard| stays_inside(shard)), "it names a file outside the repository");
    ensure!(shards.len() <= MOST_PARTS, "it names more than {MOST_PARTS} files");
    Ok(shards)
}
