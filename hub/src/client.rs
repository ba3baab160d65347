//! Requests to the hub: redirects, the token, retries, and what its statuses mean.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::name::stays_inside;
use crate::{Observer, Settings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_REDIRECTS: usize = 10;
const RETRIES: u32 = 5;
/// The hub counts requests in windows of five minutes, so a longer wait is not its rate limit.
const LONGEST_PAUSE: Duration = Duration::from_secs(310);
const LISTING_BYTES: u64 = 32 << 20;
/// These get the token, as the endpoint does.
const HUBS: [&str; 2] = ["https://huggingface.co", "https://hf.co"];
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATHS: &AsciiSet = &ESCAPED.remove(b'/');

/// Marks the failures that may pass, and after which a cached copy will do.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach {endpoint}; check the network and try again, and the download will resume")]
pub struct Unreachable {
    endpoint: String,
    retry: Retry,
}

#[derive(Clone, Copy, Debug)]
enum Retry {
    Never,
    Soon,
    After(Duration),
}

/// A file on the hub.
#[derive(Clone)]
pub struct Remote {
    pub commit: String,
    pub etag: String,
    pub size: u64,
}

pub struct Listing {
    pub commit: String,
    /// Sorted.
    pub files: Vec<String>,
}

#[derive(Clone)]
pub struct Client {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
    retries: u32,
    has_answered: Arc<AtomicBool>,
}

impl Client {
    pub fn new(settings: &Settings, repository: &str) -> Client {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds far faster than aws-lc")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let mut config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("vttc/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(settings.patience));
        if settings.endpoint.starts_with("http://127.0.0.1:") {
            config = config.proxy(None);
        }
        Client {
            agent: config.build().into(),
            endpoint: settings.endpoint.clone(),
            repository: repository.into(),
            token: settings.token.clone(),
            retries: RETRIES,
            has_answered: Arc::default(),
        }
    }

    pub fn without_retries(&self) -> Client {
        Client { retries: 0, ..self.clone() }
    }

    /// Repeats an attempt while it fails as [`Unreachable`], with ever longer pauses.
    pub fn retrying<T>(&self, observer: &dyn Observer, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        for tried in 0..self.retries {
            let error = match attempt() {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            let pause = match error.downcast_ref::<Unreachable>().map(|unreachable| unreachable.retry) {
                Some(Retry::Soon) => Duration::from_secs(1 << tried.min(3)),
                Some(Retry::After(pause)) if pause <= LONGEST_PAUSE => pause,
                _ => return Err(error),
            };
            let (endpoint, cause) = (&self.endpoint, error.root_cause());
            observer.note(format_args!("{endpoint}: {cause}; trying again in {} s", pause.as_secs()));
            std::thread::sleep(pause);
        }
        attempt()
    }

    /// `None` if there is no such file.
    pub fn describe(&self, revision: &str, file: &str, observer: &dyn Observer) -> Result<Option<Remote>> {
        let Some(response) = self.retrying(observer, || self.send(Method::HEAD, self.url(revision, file), None))?
        else {
            return Ok(None);
        };
        remote(&response).with_context(|| self.not_a_hub()).map(Some)
    }

    /// `None` if there is no such repository.
    pub fn list(&self, revision: &str, observer: &dyn Observer) -> Result<Option<Listing>> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let revision = utf8_percent_encode(revision, ESCAPED);
        let url = format!("{}/api/models/{}/revision/{revision}", self.endpoint, self.repository);
        let body = self.retrying(observer, || {
            let read = |response: Response<Body>| {
                response.into_body().into_with_config().limit(LISTING_BYTES).read_to_vec().context(self.cut())
            };
            self.send(Method::GET, url.clone(), None)?.map(read).transpose()
        })?;
        let Some(body) = body else { return Ok(None) };
        let info = serde_json::from_slice::<Info>(&body).ok().filter(|info| is_hash(&info.sha));
        let info = info.with_context(|| self.not_a_hub())?;
        let is_usable = |file: &String| stays_inside(file) && !file.contains(char::is_control);
        let mut files: Vec<_> = info.siblings.into_iter().map(|file| file.rfilename).filter(is_usable).collect();
        files.sort();
        Ok(Some(Listing { commit: info.sha, files }))
    }

    /// One attempt at a file's contents. `range` is the value of a `Range` header.
    pub fn get(&self, commit: &str, file: &str, range: Option<&str>) -> Result<Response<Body>> {
        self.send(Method::GET, self.url(commit, file), range)?
            .with_context(|| format!("{file} is no longer on the hub"))
    }

    /// Marks a body that ended early.
    pub fn cut(&self) -> Unreachable {
        self.unreachable(Retry::Soon)
    }

    /// Follows redirects. `None` stands for a 404.
    fn send(&self, method: Method, mut url: String, range: Option<&str>) -> Result<Option<Response<Body>>> {
        for _ in 0..MOST_REDIRECTS {
            // Sizes and ranges must be those of the file itself.
            let mut request = Request::builder().method(&method).uri(&url).header("accept-encoding", "identity");
            if let Some(range) = range {
                request = request.header("range", range);
            }
            // The token is for the hub, not for the storage that it redirects to.
            if let Some(token) = self.token.as_ref().filter(|_| self.is_hub(&url)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let request = request.body(()).context("HF_ENDPOINT or HF_TOKEN is malformed")?;
            let response = self.agent.run(request).map_err(|error| self.unanswered(error))?;
            self.has_answered.store(true, Ordering::Relaxed);

            let location = header(&response, "location").filter(|_| response.status().is_redirection());
            match location.map(|location| join(&url, location)) {
                // A redirect to the storage describes the file, and the storage itself does not.
                Some(next) if method != Method::HEAD || (self.is_hub(&next) && remote(&response).is_none()) => {
                    url = next
                }
                _ => return self.check(response, &url),
            }
        }
        bail!("{} redirects without end", self.endpoint)
    }

    fn check(&self, response: Response<Body>, url: &str) -> Result<Option<Response<Body>>> {
        let (page, status) = (format!("{}/{}", self.endpoint, self.repository), response.status());
        let token = if self.token.is_some() { "check that your token may read it" } else { "set HF_TOKEN" };
        match (status.as_u16(), header(&response, "x-error-code")) {
            (200..=399, _) => Ok(Some(response)),
            (408 | 429 | 500.., _) => Err(match pause_asked_for(&response) {
                Some(pause) => anyhow!("it answered {status}, and asks for a pause of {} s", pause.as_secs())
                    .context(self.unreachable(Retry::After(pause))),
                None => anyhow!("it answered {status}").context(self.unreachable(Retry::Soon)),
            }),
            _ if !self.is_hub(url) => bail!("the storage behind {page} answered {status}; try again later"),
            (_, Some("GatedRepo")) => bail!("the model is gated: accept its terms at {page}, and {token}"),
            (_, Some("RevisionNotFound")) => {
                bail!("{page} has no such branch, tag or commit; check what follows the @")
            }
            (404, _) => Ok(None),
            (401 | 403, _) => bail!("{page} does not exist, or is private; check the spelling, or {token}"),
            _ => bail!("{page} answered {status}"),
        }
    }

    /// A hub that has never answered, and has not hung up either, is probably not there. Waiting will not help.
    fn unanswered(&self, error: ureq::Error) -> anyhow::Error {
        let cuts = [ErrorKind::UnexpectedEof, ErrorKind::ConnectionReset, ErrorKind::BrokenPipe];
        let hung_up = matches!(&error, ureq::Error::Io(io) if cuts.contains(&io.kind()));
        let retry = if hung_up || self.has_answered.load(Ordering::Relaxed) { Retry::Soon } else { Retry::Never };
        anyhow::Error::new(error).context(self.unreachable(retry))
    }

    fn unreachable(&self, retry: Retry) -> Unreachable {
        Unreachable { endpoint: self.endpoint.clone(), retry }
    }

    fn not_a_hub(&self) -> String {
        format!("{} does not answer as a model hub does; check HF_ENDPOINT", self.endpoint)
    }

    fn is_hub(&self, url: &str) -> bool {
        let own = origin(url);
        own.is_some() && HUBS.into_iter().chain([self.endpoint.as_str()]).any(|hub| origin(hub) == own)
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let (revision, file) = (utf8_percent_encode(revision, ESCAPED), utf8_percent_encode(file, ESCAPED_IN_PATHS));
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.repository)
    }
}

/// The scheme, the host and the port.
fn origin(url: &str) -> Option<(String, String, u16)> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str()?.to_ascii_lowercase();
    let port = uri.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
    Some((scheme, uri.host()?.to_ascii_lowercase(), port))
}

/// Where a `Location` header leads from `base`.
fn join(base: &str, location: &str) -> String {
    let base = base.split('?').next().unwrap_or(base);
    let slash = |index: usize| base.match_indices('/').nth(index).map_or(base.len(), |(at, _)| at);
    let kept = match location {
        _ if origin(location).is_some() => 0,
        _ if location.starts_with("//") => slash(0),
        _ if location.starts_with('/') => slash(2),
        _ => base.rfind('/').map_or(0, |at| at + 1),
    };
    format!("{}{location}", &base[..kept])
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// From the hub's `RateLimit: "api";r=0;t=55`, which gives the requests and the whole seconds that are left, or else
/// from `Retry-After`.
fn pause_asked_for(response: &Response<Body>) -> Option<Duration> {
    let limit = |key: &str| -> Option<u32> {
        header(response, "ratelimit")?.split(';').find_map(|field| field.trim().strip_prefix(key)?.parse().ok())
    };
    let is_limited = response.status() == StatusCode::TOO_MANY_REQUESTS && limit("r=") == Some(0);
    let until_reset = limit("t=").filter(|_| is_limited).map(|seconds| u64::from(seconds) + 1);
    until_reset.or_else(|| header(response, "retry-after")?.trim().parse().ok()).map(Duration::from_secs)
}

/// Commits and ETags become names of files.
fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-')
}

fn remote(response: &Response<Body>) -> Option<Remote> {
    let etag = header(response, "x-linked-etag").or(header(response, "etag"))?;
    let etag = etag.trim_start_matches("W/").trim_matches('"');
    let commit = header(response, "x-repo-commit")?;
    let length = header(response, "content-length").filter(|_| response.status().is_success());
    let size = header(response, "x-linked-size").or(length)?.parse().ok()?;
    (is_hash(commit) && is_hash(etag)).then(|| Remote { commit: commit.into(), etag: etag.into(), size })
}
