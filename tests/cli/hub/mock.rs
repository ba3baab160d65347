//! A hub on loopback with one repository, `owner/repo`, and the storage that it redirects to on another port.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

pub const COMMIT: &str = "c0ffeec0ffeec0ffeec0ffeec0ffeec0ffeec0ff";

pub struct Stored {
    /// Zeros follow, up to `size`.
    start: Vec<u8>,
    size: u64,
    etag: String,
}

/// What goes wrong with one transfer of a file.
#[derive(Clone, Copy)]
pub enum Fault {
    Status(&'static str),
    CutAfter(u64),
    /// A bit of its last byte is flipped.
    Damage,
    IgnoreRange,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Stored>,
    /// The commit of each branch.
    pub branches: BTreeMap<&'static str, &'static str>,
    /// The head of each request, in lower case.
    pub requests: Vec<String>,
    /// Bytes of files that have been written to a socket.
    pub sent: u64,
    /// For the next transfers, in order.
    pub faults: VecDeque<Fault>,
    /// The answer to everything. An empty one hangs up.
    pub fixed_answer: Option<&'static str>,
    hub: String,
    storage: String,
}

pub struct Hub(Arc<Mutex<State>>);

fn hash(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_large(name: &str) -> bool {
    name.ends_with(".gguf") || name.ends_with(".safetensors")
}

impl Hub {
    pub fn new() -> Hub {
        let [hub, storage] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let url = |listener: &TcpListener| format!("http://{}", listener.local_addr().unwrap());
        let branches = [("main", COMMIT)].into();
        let state =
            Arc::new(Mutex::new(State { hub: url(&hub), storage: url(&storage), branches, ..State::default() }));
        for listener in [hub, storage] {
            let state = state.clone();
            std::thread::spawn(move || {
                for mut stream in listener.incoming().flatten() {
                    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                    let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
                    // A client may hang up once it has what it wants.
                    _ = state.lock().unwrap().answer(&request, &mut stream);
                }
            });
        }
        Hub(state)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn endpoint(&self) -> String {
        self.state().hub.clone()
    }

    pub fn add(&self, name: &str, bytes: Vec<u8>) {
        let size = bytes.len() as u64;
        self.add_padded(name, bytes, size);
    }

    /// Its hash is right only if it needs no padding.
    pub fn add_padded(&self, name: &str, start: Vec<u8>, size: u64) {
        let in_git = || hash(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {size}\0").as_bytes(), &start].concat());
        let etag = if is_large(name) { hash(&SHA256, &start) } else { in_git() };
        self.state().files.insert(name.into(), Stored { start, size, etag });
    }

    pub fn add_folder(&self, prefix: &str, folder: &Path) {
        for entry in folder.read_dir().unwrap().map(Result::unwrap) {
            self.add(&format!("{prefix}{}", entry.file_name().display()), std::fs::read(entry.path()).unwrap());
        }
    }
}

fn head(out: &mut TcpStream, status: &str, length: u64, more: &str) -> io::Result<()> {
    out.write_all(
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n{more}\r\n").as_bytes(),
    )
}

impl State {
    /// Like the real hub, it redirects large files to the storage, and the others within itself.
    fn answer(&mut self, request: &str, out: &mut TcpStream) -> io::Result<()> {
        self.requests.push(request.to_ascii_lowercase());
        match self.fixed_answer {
            Some("") => return Ok(()),
            Some(status) => return head(out, status, 0, ""),
            None => {}
        }
        let path = request.split(' ').nth(1).unwrap();
        if let Some(rest) = path.strip_prefix("/former/name/") {
            return head(out, "307 Temporary Redirect", 0, &format!("location: {}/owner/repo/{rest}\r\n", self.hub));
        }
        let routes = ["/owner/repo/resolve/", "/api/models/owner/repo/revision/", "/contents/"];
        let Some(rest) = routes.iter().find_map(|route| path.strip_prefix(route)) else {
            return head(out, "401 Unauthorized\r\nx-error-code: RepoNotFound", 0, "");
        };
        let (revision, escaped) = rest.split_once('/').unwrap_or((rest, ""));
        let Some((_, &commit)) = self.branches.iter().find(|(name, commit)| [**name, **commit].contains(&revision))
        else {
            return head(out, "404 Not Found\r\nx-error-code: RevisionNotFound", 0, "");
        };
        if path.starts_with("/api/") {
            let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
            let body = json!({"id": "owner/repo", "sha": commit, "siblings": siblings}).to_string();
            return head(out, "200 OK", body.len() as u64, "").and_then(|()| out.write_all(body.as_bytes()));
        }
        let name = escaped.replace("%20", " ");
        let Some(Stored { size, etag, .. }) = self.files.get(&name) else {
            return head(out, "404 Not Found\r\nx-error-code: EntryNotFound", 0, "");
        };
        let (place, etag) =
            (format!("/contents/{commit}/{escaped}"), format!("etag: \"{etag}\"\r\nx-repo-commit: {commit}\r\n"));
        match (path.starts_with("/contents/"), is_large(&name)) {
            (false, true) => {
                let more = format!("location: {}{place}\r\nx-linked-size: {size}\r\nx-linked-{etag}", self.storage);
                head(out, "302 Found", 0, &more)
            }
            (false, false) => head(out, "307 Temporary Redirect", 0, &format!("location: {place}\r\n")),
            (true, _) if request.starts_with("HEAD") => head(out, "200 OK", *size, &etag),
            (true, _) => self.transfer(&name, request, out),
        }
    }

    fn transfer(&mut self, name: &str, request: &str, out: &mut TcpStream) -> io::Result<()> {
        let (Stored { start, size, .. }, fault) = (&self.files[name], self.faults.pop_front());
        if let Some(Fault::Status(status)) = fault {
            return head(out, status, 0, "");
        }
        let range = request.lines().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
        let range = range.filter(|_| !matches!(fault, Some(Fault::IgnoreRange)));
        let (first, last) =
            range.map_or((0, size - 1), |(first, last)| (first.parse().unwrap(), last.parse().unwrap_or(size - 1)));
        let (status, length) = (if range.is_some() { "206 Partial Content" } else { "200 OK" }, last + 1 - first);
        head(out, status, length, &format!("content-range: bytes {first}-{last}/{size}\r\n"))?;

        let mut known = start[start.len().min(first as usize)..start.len().min(last as usize + 1)].to_vec();
        if let (Some(Fault::Damage), Some(byte)) = (fault, known.last_mut()) {
            *byte ^= 1;
        }
        let length = if let Some(Fault::CutAfter(bytes)) = fault { bytes.min(length) } else { length };
        let (mut body, mut buffer) = (known.as_slice().chain(io::repeat(0)).take(length), vec![0; 1 << 16]);
        while let count @ 1.. = body.read(&mut buffer)? {
            out.write_all(&buffer[..count])?;
            self.sent += count as u64;
        }
        Ok(())
    }
}
