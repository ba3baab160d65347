//! Checks a file against the hash that the hub gives as its ETag.

use std::io::{self, Read, Seek};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// A large file's ETag is the SHA-256 of its bytes. A small one's is its hash in Git, which puts the size in front. An
/// ETag that is no hash at all, as a mirror may give, vouches for nothing and passes.
pub fn matches(etag: &str, size: u64, mut file: impl Read + Seek, advance: &dyn Fn(u64)) -> io::Result<bool> {
    let algorithm = match etag.len() {
        _ if !etag.bytes().all(|c| c.is_ascii_hexdigit()) => return Ok(true),
        64 => &SHA256,
        40 => &SHA1_FOR_LEGACY_USE_ONLY,
        _ => return Ok(true),
    };
    let mut buffer = vec![0; 1 << 20];
    for prefix in [String::new(), format!("blob {size}\0")] {
        let mut context = Context::new(algorithm);
        context.update(prefix.as_bytes());
        file.rewind()?;
        while let count @ 1.. = file.read(&mut buffer)? {
            context.update(&buffer[..count]);
            advance(count as u64);
        }
        let found: String = context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if found.eq_ignore_ascii_case(etag) {
            return Ok(true);
        }
    }
    Ok(false)
}
