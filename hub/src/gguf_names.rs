//! What the names of a repository's GGUF files say: which are models, their quantisations, and their parts.

pub const MOST_PARTS: usize = 1024;
/// Files that are published beside a model, by the words that llama.cpp knows them by.
const COMPANIONS: [&str; 2] = ["mmproj", "imatrix"];
const DRAFTS: [&str; 4] = ["mtp-", "dflash-", "eagle3-", "dspark-"];

/// All of `NAME-0000N-of-0000M.gguf`, or else the file alone.
pub fn parts(file: &str) -> Vec<String> {
    let parts = || {
        let (start, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, _) = start.rsplit_once('-')?;
        let count = count.parse().ok().filter(|count| *count <= MOST_PARTS)?;
        Some((1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect::<Vec<_>>())
    };
    parts().filter(|parts| parts.iter().any(|part| part == file)).unwrap_or_else(|| vec![file.into()])
}

/// Without `.gguf` and the part's number.
fn stem(file: &str) -> &str {
    let suffix = if parts(file).len() > 1 { "-00001-of-00002.gguf" } else { ".gguf" };
    &file[..file.len() - suffix.len()]
}

/// The first file of each model. One that is there both whole and split counts as the whole file.
pub fn models(files: &[String]) -> Vec<&str> {
    let is_model = |file: &&str| {
        let name = file.rsplit('/').next().unwrap_or(file);
        name.ends_with(".gguf")
            && !COMPANIONS.iter().any(|word| name.contains(word))
            && !DRAFTS.iter().any(|word| name.starts_with(word))
    };
    let is_first = |file: &&str| match parts(file).as_slice() {
        [first, _, ..] => first == file && !files.contains(&format!("{}.gguf", stem(file))),
        _ => true,
    };
    files.iter().map(String::as_str).filter(is_model).filter(is_first).collect()
}

/// The models that have `tag` as a whole word in their name, whatever its case. `F16` is not `BF16`, nor `Q2_K` `Q2_K_L`.
pub fn with_tag<'a>(models: &[&'a str], tag: &str) -> Vec<&'a str> {
    let having = |tag: &str| {
        let tag = tag.to_ascii_lowercase();
        let has_tag = |file: &&str| {
            let file = file.to_ascii_lowercase();
            file.match_indices(&tag).any(|(at, _)| {
                let (before, after) = (file[..at].chars().next_back(), file[at + tag.len()..].chars().next());
                before.is_none_or(|c| "-._/".contains(c)) && after.is_none_or(|c| "-.".contains(c))
            })
        };
        models.iter().copied().filter(has_tag).collect::<Vec<_>>()
    };
    // Unsloth publishes `UD-Q2_K` beside `Q2_K`.
    let (all, dynamic) = (having(tag), having(&format!("UD-{tag}")));
    let plain: Vec<&str> = all.iter().copied().filter(|file| !dynamic.contains(file)).collect();
    if plain.is_empty() { all } else { plain }
}

/// What to put after a repository's name to choose this model: `:TAG` if that is unambiguous, or else `/FILE`.
pub fn selector(models: &[&str], file: &str) -> String {
    let stem = stem(file);
    let tag = stem.rsplit(['-', '.', '/']).next().unwrap_or(stem);
    let tag = if stem.ends_with(&format!("-UD-{tag}")) { format!("UD-{tag}") } else { tag.into() };
    if !tag.is_empty() && with_tag(models, &tag) == [file] { format!(":{tag}") } else { format!("/{file}") }
}
