//! What the weights take, against the model's file and against expanding them.

use serde::Serialize;
use vttc_codegen_tt::Tensor;
use vttc_ir::Cut;
use vttc_plan::Manifest;

use super::memory::on_all_chips;
use super::{groups, total};

#[derive(Serialize)]
pub struct Weights {
    #[serde(flatten)]
    pub all: Sizes,
    /// What one decoded token reads of them, at their size in the file.
    pub read_per_token: u64,
    /// The largest first.
    pub types: Vec<WeightType>,
    /// The encoding of each buffer that is a weight.
    #[serde(skip)]
    pub encodings: std::collections::HashMap<usize, String>,
}

#[derive(Serialize)]
pub struct WeightType {
    #[serde(rename = "type")]
    pub name: String,
    #[serde(flatten)]
    pub sizes: Sizes,
}

#[derive(Serialize)]
pub struct Sizes {
    pub tensors: usize,
    pub stored: u64,
    pub in_file: u64,
    pub as_bf16: u64,
}

/// Of all the chips' shares together.
fn values(tensor: &Tensor) -> u64 {
    let cut = tensor.cut.as_ref().and_then(|text| text.parse::<Cut>().ok());
    let [whole, share] = cut.map_or([1, 1], |cut| [cut.width, cut.share()]);
    (tensor.rows as u64).saturating_mul(tensor.columns as u64).saturating_mul(whole as u64) / share as u64
}

impl Sizes {
    fn of(manifest: &Manifest, tensors: &[&Tensor]) -> Sizes {
        let sum = |bytes: &dyn Fn(&Tensor) -> u64| total(tensors.iter().map(|tensor| bytes(tensor)));
        Sizes {
            tensors: tensors.iter().filter(|tensor| tensor.first_row == 0).count(),
            stored: sum(&|tensor| on_all_chips(manifest, manifest.buffer(tensor.buffer))),
            in_file: sum(&|tensor| tensor.file_bytes),
            as_bf16: sum(&|tensor| values(tensor).saturating_mul(2)),
        }
    }
}

impl Weights {
    /// Each tensor's buffer must exist.
    pub fn of(manifest: &Manifest, tensors: &[Tensor], read_per_token: u64) -> Weights {
        let mut types: Vec<WeightType> = (groups(tensors, |tensor| tensor.encoding.clone()).into_iter())
            .map(|(name, tensors)| WeightType { name, sizes: Sizes::of(manifest, &tensors) })
            .collect();
        types.sort_by_key(|each| std::cmp::Reverse(each.sizes.stored));
        Weights {
            all: Sizes::of(manifest, &tensors.iter().collect::<Vec<_>>()),
            read_per_token,
            types,
            encodings: tensors.iter().map(|tensor| (tensor.buffer.0 as usize, tensor.encoding.clone())).collect(),
        }
    }
}
