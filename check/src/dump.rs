//! A bisection's tensors as safetensors.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use zerocopy::IntoBytes;

use crate::bisect::{Bisection, Judged};
use crate::record::Recording;

type Values<'a> = dyn Fn(&'a Judged) -> &'a [f32] + 'a;

/// Gives `save` each file's name and contents. Each tensor has a row for each position, and ends at the last one.
pub fn write<'a>(
    recording: &'a Recording,
    bisection: &'a Bisection,
    save: impl Fn(&str, Vec<u8>) -> Result<()>,
) -> Result<()> {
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
        save(&format!("{name}.safetensors"), bytes)?;
    }
    Ok(())
}
