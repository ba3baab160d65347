//! A bisection's tensors as safetensors.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::Result;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use zerocopy::IntoBytes;

use super::bisect::{Bisection, Judged};
use super::record::Recording;
use crate::output;

type Values<'a> = dyn Fn(&'a Judged) -> &'a [f32] + 'a;

/// Each tensor has a row for each position, and ends at the last one.
pub fn write<'a>(folder: &Path, recording: &'a Recording, bisection: &'a Bisection) -> Result<()> {
    let files: [(&str, &Values<'a>); 3] = [
        ("device", &move |op| &recording.rows[op.value.index()].values),
        ("local", &|op| &op.expected),
        ("reference", &|op| &op.independent),
    ];
    for (name, values) in files {
        let mut tensors = BTreeMap::new();
        for op in &bisection.ops {
            let (values, width) = (values(op), op.independent.len());
            tensors
                .insert(&op.name, TensorView::new(Dtype::F32, vec![values.len() / width, width], values.as_bytes())?);
        }
        let metadata = HashMap::from([("tokens".to_owned(), serde_json::to_string(&recording.tokens)?)]);
        let bytes = safetensors::serialize(tensors, Some(metadata))?;
        output::replace_with(&folder.join(format!("{name}.safetensors")), &[], bytes)?;
    }
    Ok(())
}
