//! Requests to the hub's `resolve` endpoint.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{HeaderMap, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use crate::{Observer, Settings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_REDIRECTS: usize = 5;

/// Marks the failures after which a cached copy will do.
#[derive(Debug)]
pub struct Unreachable(String);

impl std::fmt::Display for Unreachable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cannot reach {}; check the network and try again, and the download will resume", self.0)
    }
}

pub struct Remote {
    pub commit: String,
    pub etag: String,
    pub size: u64,
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
}

impl Client {
    pub fn new(settings: &Settings, repository: &str) -> Client {
        let Settings { endpoint, token, patience, .. } = settings;
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds far faster than aws-lc")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let mut config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("vttc/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // The token is for the hub, not for the storage that it redirects to.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(*patience));
        if endpoint.starts_with("http://127.0.0.1:") {
            config = config.proxy(None);
        }
        let endpoint = endpoint.trim_end_matches('/').into();
        Client { agent: config.build().into(), endpoint, repository: repository.into(), token: token.clone() }
    }

    /// `None` if there is no such file.
    pub fn describe(&self, revision: &str, file: &str) -> Result<Option<Remote>> {
        let mut url = self.url(revision, file);
        for _ in 0..MOST_REDIRECTS {
            let response = self.prepare(self.agent.head(&url)).config().max_redirects(0).build().call();
            let response = response.with_context(|| self.unreachable())?;
            let (status, headers) = (response.status(), response.headers());
            // A redirect within the hub is followed; one to its storage already describes the file.
            match header(headers, "location").filter(|path| status.is_redirection() && path.starts_with('/')) {
                Some(path) => url = format!("{}{path}", self.origin()),
                None if status == StatusCode::NOT_FOUND => return Ok(None),
                None => {
                    self.check(&response)?;
                    let hint = || format!("{} does not answer as a model hub does; check HF_ENDPOINT", self.endpoint);
                    return remote(status, headers).with_context(hint).map(Some);
                }
            }
        }
        bail!("{} redirects without end", self.endpoint)
    }

    /// Appends to `partial` until it has all `size` bytes, and tries again for as long as each try gains some.
    pub fn download(
        &self,
        commit: &str,
        file: &str,
        size: u64,
        partial: &mut File,
        observer: &dyn Observer,
    ) -> Result<()> {
        if partial.metadata()?.len() > size {
            partial.set_len(0)?;
        }
        loop {
            let before = partial.metadata()?.len();
            if before == size {
                return Ok(());
            }
            let result = self.append(commit, file, size, partial, observer);
            let gained = partial.metadata()?.len() > before;
            match result {
                Err(error) if !(gained && error.is::<Unreachable>()) => return Err(error),
                _ => ensure!(gained, "the server sent only {before} of {size} bytes"),
            }
        }
    }

    fn append(&self, commit: &str, file: &str, size: u64, partial: &mut File, observer: &dyn Observer) -> Result<()> {
        let mut have = partial.metadata()?.len();
        let mut request = self.prepare(self.agent.get(self.url(commit, file)));
        if have > 0 {
            request = request.header("range", format!("bytes={have}-"));
        }
        let response = request.call().with_context(|| self.unreachable())?;
        self.check(&response)?;
        if response.status() == StatusCode::PARTIAL_CONTENT {
            let range = header(response.headers(), "content-range").unwrap_or_default();
            ensure!(range.starts_with(&format!("bytes {have}-")), "the server sent the wrong part of the file");
        } else {
            partial.set_len(0)?;
            have = 0;
        }
        let advance = observer.transfer(file, size - have);

        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 18];
        while let count @ 1.. = body.read(&mut buffer).with_context(|| self.unreachable())? {
            have += count as u64;
            if have > size {
                partial.set_len(0)?;
                bail!("the server sent more than the {size} bytes that it announced");
            }
            partial.write_all(&buffer[..count]).context("cannot write to the cache; HF_HOME can name another disk")?;
            advance(count as u64);
        }
        Ok(())
    }

    fn check(&self, response: &Response<Body>) -> Result<()> {
        let page = format!("{}/{}", self.endpoint, self.repository);
        let status = response.status();
        let token = if self.token.is_some() { "check that your token may read it" } else { "set HF_TOKEN" };
        match status.as_u16() {
            200..=399 => Ok(()),
            _ if header(response.headers(), "x-error-code") == Some("GatedRepo") => {
                bail!("the model is gated: accept its terms at {page}, and {token}")
            }
            401 | 403 => bail!("{page} does not exist, or is private; check the spelling, or {token}"),
            429 | 500.. => Err(anyhow::anyhow!("it answered {status}").context(self.unreachable())),
            _ => bail!("{page} answered {status}"),
        }
    }

    fn prepare<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        // Sizes and ranges must be those of the file itself.
        let request = request.header("accept-encoding", "identity");
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let escape = |byte: u8| match byte {
            _ if byte.is_ascii_alphanumeric() || b"-_./".contains(&byte) => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        };
        let file: String = file.bytes().map(escape).collect();
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.repository)
    }

    /// The endpoint without its path, which a mirror may have.
    fn origin(&self) -> &str {
        self.endpoint.match_indices('/').nth(2).map_or(&self.endpoint, |(at, _)| &self.endpoint[..at])
    }

    fn unreachable(&self) -> Unreachable {
        Unreachable(self.endpoint.clone())
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn remote(status: StatusCode, headers: &HeaderMap) -> Option<Remote> {
    // Both become names of files.
    let is_hash = |text: &&str| !text.is_empty() && text.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
    let etag = header(headers, "x-linked-etag").or(header(headers, "etag"))?;
    let length = header(headers, "content-length").filter(|_| status.is_success());
    Some(Remote {
        commit: header(headers, "x-repo-commit").filter(is_hash)?.into(),
        etag: Some(etag.trim_start_matches("W/").trim_matches('"')).filter(is_hash)?.into(),
        size: header(headers, "x-linked-size").or(length)?.parse().ok()?,
    })
}
