//! Text files that people write, such as those with a prompt on each line.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_BYTES: u64 = 256 << 20;

/// A file's text, as any editor or shell saves it. `what` names its contents in errors.
pub fn read(path: &Path, what: &str) -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read the {what} in {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "{} has over {MAX_BYTES} bytes, which is too many for {what}",
        path.display()
    );
    let text =
        text(bytes).with_context(|| format!("{} is not UTF-8 or UTF-16 text; save it as UTF-8", path.display()))?;
    Ok(text.trim_start_matches('\u{FEFF}').into())
}

pub fn read_prompts(path: &Path) -> Result<Vec<Vec<u8>>> {
    let prompts = parse_prompts(&read(path, "prompts")?);
    ensure!(!prompts.is_empty(), "{} has no prompts; put one on each line", path.display());
    Ok(prompts)
}

fn text(bytes: Vec<u8>) -> Option<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    match bytes.as_slice() {
        [0xFF, 0xFE, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')),
    }
}

/// Blank lines are skipped, and the two characters `\n` stand for a newline.
pub fn parse_prompts(text: &str) -> Vec<Vec<u8>> {
    let lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{FEFF}'));
    lines.filter(|line| !line.trim().is_empty()).map(|line| line.replace("\\n", "\n").into_bytes()).collect()
}
