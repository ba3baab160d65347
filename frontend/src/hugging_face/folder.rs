//! The files of a checkpoint's folder.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::files::Buffer;
use crate::{Error, limits};

pub struct Folder<'a> {
    pub path: &'a Path,
    /// What is in the folder, sorted.
    pub names: Vec<String>,
    /// What has been read.
    pub files: Vec<PathBuf>,
}

impl<'a> Folder<'a> {
    pub fn new(path: &'a Path) -> Result<Folder<'a>, Error> {
        let entries = path.read_dir().map_err(|source| Error::Io { path: path.into(), source })?;
        let mut names: Vec<String> =
            entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        Ok(Folder { path, names, files: Vec::new() })
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.binary_search_by(|other| other.as_str().cmp(name)).is_ok()
    }

    /// The error for a folder without a file that it needs, with a guess at what it holds instead.
    pub fn lacks(&self, needed: &str) -> Error {
        let ending = |suffix| self.names.iter().find(|name| name.ends_with(suffix));
        let what = if self.has("adapter_config.json") {
            "a LoRA adapter, not a whole model; merge it into its base model first".into()
        } else if let Some(gguf) = ending(".gguf") {
            format!("a folder without {needed}; to use a GGUF file, name it: {}", self.path.join(gguf).display())
        } else if ending(".safetensors").is_none() && ending(".bin").or(ending(".pth")).is_some() {
            "a PyTorch checkpoint; use the model's safetensors or GGUF files".into()
        } else {
            format!("a folder without {needed}; a checkpoint has config.json, tokenizer.json and safetensors files")
        };
        Error::not_a_model(self.path, what)
    }

    pub fn map(&mut self, name: &str) -> Result<Buffer, Error> {
        let file = Buffer::map(&self.path.join(name))?;
        self.files.push(file.path.clone());
        file.refuse_failed_download()?;
        Ok(file)
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>, Error> {
        if !self.has(name) {
            return Ok(None);
        }
        let file = self.map(name)?;
        if file.len() > limits::HEADER_BYTES {
            return Err(Error::damaged(
                &file.path,
                format!("it is over the limit of {} MiB", limits::HEADER_BYTES >> 20),
            ));
        }
        let text = str::from_utf8(&file).map_err(|error| Error::damaged(&file.path, error.to_string()))?;
        Ok(Some(text.trim_start_matches('\u{feff}').into()))
    }

    /// The text of a JSON file that may be large, for someone else to parse.
    pub fn large_json(&mut self, name: &str) -> Result<Option<String>, Error> {
        let text = self.text(name)?;
        if text.as_deref().is_some_and(|text| count_values(text) > limits::JSON_VALUES) {
            let problem = format!("it has over {} keys and values", limits::JSON_VALUES);
            return Err(Error::damaged(&self.path.join(name), problem));
        }
        Ok(text)
    }

    pub fn json<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Error> {
        let Some(text) = self.text(name)? else { return Ok(None) };
        let path = self.path.join(name);
        if text.len() > limits::JSON_BYTES {
            return Err(Error::damaged(&path, format!("it is over the limit of {} MiB", limits::JSON_BYTES >> 20)));
        }
        serde_json::from_str(&text).map_err(|error| Error::damaged(&path, error.to_string()))
    }

    /// The folder's name; in a download cache, which has `models--OWNER--REPO/snapshots/COMMIT`, the repository's.
    pub fn model_name(&self) -> String {
        let path = std::path::absolute(self.path).unwrap_or_else(|_| self.path.into());
        let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let cached = path.ancestors().nth(2).map(name).filter(|name| name.starts_with("models--"));
        cached.and_then(|name| name.rsplit("--").next().map(String::from)).unwrap_or_else(|| name(&path))
    }
}

/// Counts keys and values without parsing. Each but the first comes after `[`, `{`, `,` or `:`.
fn count_values(json: &str) -> usize {
    let (mut bytes, mut in_string, mut count) = (json.bytes(), false, 1);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b'[' | b'{' | b',' | b':' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}
