//! The variables that Hugging Face's tools read.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

pub struct Settings {
    pub cache: PathBuf,
    /// Without a slash at its end.
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    /// How long the hub may stay silent.
    pub patience: Duration,
}

impl Settings {
    pub fn read(variable: &dyn Fn(&str) -> Option<String>) -> Result<Settings> {
        // No shell has expanded a `~` that was set in a unit file, a Dockerfile or quotes.
        let expand = |text: String| {
            PathBuf::from(&*shellexpand::full_with_context_no_errors(&text, || variable("HOME"), variable))
        };
        let path = |name| variable(name).map(expand);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name| Some(home.as_ref()?.join(name));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| in_home("hub"));

        let stored_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        let token = variable("HF_TOKEN").or_else(stored_token).map(|token| token.trim().to_owned());
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_lowercase();
        let timeouts = ["HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"].into_iter().filter_map(variable);
        let seconds = timeouts.filter_map(|seconds| seconds.parse::<u32>().ok()).fold(30, u32::max);
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Ok(Settings {
            cache: cache.context("no folder for downloads; set HF_HOME")?,
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.filter(|token| !token.is_empty()),
            offline: ["1", "true", "yes", "on"].contains(&offline.as_str()),
            patience: Duration::from_secs(seconds.into()),
        })
    }
}
