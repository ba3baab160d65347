//! Reads another engine's tokens from a RUN.json.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::arms::Run;
use crate::gate;

/// Names every run that cannot be scored.
pub fn parse(json: &str, vocabulary: u32) -> Result<Vec<Run>> {
    #[derive(Deserialize)]
    struct Runs {
        runs: Vec<Run>,
    }
    let Runs { runs } =
        serde_json::from_str(json).context(r#"it should be like {"runs": [{"prompt_ids": [1, 2], "ids": [3, 4]}]}"#)?;
    ensure!(!runs.is_empty(), "it has no runs");
    let problem = |run: &Run| match run.prompt_ids.iter().chain(&run.ids).find(|&&id| id >= vocabulary) {
        Some(id) => Some(format!("has token {id}, outside this model's vocabulary of {vocabulary}")),
        None if run.prompt_ids.is_empty() || run.ids.is_empty() => Some("has no prompt_ids or no ids".into()),
        None if ![0, run.ids.len()].contains(&run.logprobs.len()) => Some("has not one logprob for each id".into()),
        None => None,
    };
    let problems: Vec<String> =
        (1..).zip(&runs).filter_map(|(number, run)| Some(format!("run {number} {}", problem(run)?))).collect();
    ensure!(problems.is_empty(), "{}", problems.join("; "));
    gate::ensure_room(runs.iter().map(|run| run.ids.len()).sum(), vocabulary as usize)?;
    Ok(runs)
}
