//! The same models as `transformers` checkpoints.

mod families;

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use safetensors::tensor::{Dtype, TensorView};
use serde_json::{Value, json};
use vttc_ir::Encoding;

use crate::vocabulary::{CHAT_TEMPLATE, CONTROL, Vocabulary};
use crate::{Architecture, Config, Family, Scaling, Tensor, Tokenizer};

impl Config {
    /// Writes a folder that computes what [`Config::gguf`] does.
    ///
    /// # Panics
    /// Unless the model has dense weights and byte-level BPE, and is of a family that vttc reads as safetensors.
    pub fn write_safetensors(&self, folder: &Path, shards: usize) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let write = |name: &str, json: Value| fs::write(folder.join(name), json.to_string());
        let vocabulary = Vocabulary::new(self.tokenizer, self.vocabulary);
        write("config.json", self.with_particulars(self.config_json(&vocabulary)))?;
        write("tokenizer.json", self.tokenizer_json(&vocabulary))?;
        let Vocabulary { bos, eos, add_bos, .. } = vocabulary;
        let options =
            json!({"bos_token": bos, "eos_token": eos, "add_bos_token": add_bos, "chat_template": CHAT_TEMPLATE});
        write("tokenizer_config.json", options)?;

        let mut tensors = self.gguf().tensors;
        if self.family() == Some(Family::Granite) {
            families::join_experts(&mut tensors);
        }
        tensors.retain(|tensor| !tensor.name.starts_with("rope_"));
        tensors.iter_mut().for_each(|tensor| self.pair_by_halves(tensor));
        let tensors: Vec<Tensor> = tensors.into_iter().flat_map(|tensor| self.unconverted(tensor)).collect();
        let mut weight_map = BTreeMap::new();
        for shard in 0..shards {
            let file = match shards {
                1 => "model.safetensors".into(),
                _ => format!("model-{:05}-of-{shards:05}.safetensors", shard + 1),
            };
            let share = tensors.iter().skip(shard).step_by(shards);
            let views: Vec<_> = share.map(|tensor| (tensor.name.clone(), view(tensor))).collect();
            weight_map.extend(views.iter().map(|(name, _)| (name.clone(), file.clone())));
            fs::write(folder.join(file), safetensors::serialize(views, None).map_err(io::Error::other)?)?;
        }
        if shards > 1 { write("model.safetensors.index.json", json!({"weight_map": weight_map})) } else { Ok(()) }
    }

    /// Undoes the reordering of Llama's q and k rows that conversion to GGUF does.
    fn pair_by_halves(&self, tensor: &mut Tensor) {
        let turns = tensor.name.ends_with("attn_q.weight") || tensor.name.ends_with("attn_k.weight");
        if turns && matches!(self.architecture, Architecture::Llama | Architecture::Family(Family::Granite)) {
            let rows: Vec<&[u8]> = tensor.data.chunks(tensor.encoding().row_bytes(self.hidden)).collect();
            let heads = rows.chunks(self.head_dim);
            let reordered = heads.flat_map(|head| head.iter().step_by(2).chain(head.iter().skip(1).step_by(2)));
            tensor.data = reordered.copied().collect::<Vec<_>>().concat();
        }
    }

    fn config_json(&self, vocabulary: &Vocabulary) -> Value {
        let is_mistral = self.architecture == Architecture::Llama && self.window.is_some();
        let scaling = match self.scaling {
            Scaling::None => Value::Null,
            Scaling::Linear { factor } => json!({"type": "linear", "factor": factor}),
            Scaling::Yarn { factor, original_context } => {
                json!({"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_context})
            }
            Scaling::Llama3 { factor, original_context } => json!({
                "rope_type": "llama3", "factor": factor, "original_max_position_embeddings": original_context,
                "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            }),
        };
        json!({
            "model_type": if is_mistral { "mistral" } else { self.architecture.name() },
            "num_hidden_layers": self.blocks,
            "hidden_size": self.hidden,
            "intermediate_size": self.feed_forward,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.context,
            "rms_norm_eps": self.epsilon,
            "rope_theta": self.rope_base,
            "rope_scaling": scaling,
            "sliding_window": self.window,
            "use_sliding_window": self.window.is_some(),
            "max_window_layers": 0,
            "tie_word_embeddings": self.tied,
            "bos_token_id": vocabulary.id(vocabulary.bos),
            "eos_token_id": vocabulary.id(vocabulary.eos),
        })
    }

    fn tokenizer_json(&self, vocabulary: &Vocabulary) -> Value {
        let digits = match self.tokenizer {
            Tokenizer::BytePairs("llama-bpe") => r"\p{N}{1,3}",
            Tokenizer::BytePairs("qwen2") => r"\p{N}",
            other => panic!("no tokenizer.json for {other:?}"),
        };
        let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
        let pattern = format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+");
        let byte_level =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let (added, plain): (Vec<_>, Vec<_>) =
            vocabulary.tokens.iter().zip(0..).partition(|((_, kind), _)| *kind == CONTROL);
        let added = added.iter().map(|((token, _), id)| {
            json!({
                "id": id, "content": token, "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        });
        json!({
            "added_tokens": added.collect::<Vec<_>>(),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "ignore_merges": self.tokenizer == Tokenizer::BytePairs("llama-bpe"),
                "vocab": plain.iter().map(|((token, _), id)| (token, *id)).collect::<BTreeMap<_, u32>>(),
                "merges": vocabulary.merges,
            },
        })
    }
}

fn view(tensor: &Tensor) -> TensorView<'_> {
    let dtype = match tensor.encoding() {
        Encoding::F32 => Dtype::F32,
        Encoding::F16 => Dtype::F16,
        Encoding::BF16 => Dtype::BF16,
        other => panic!("safetensors cannot hold {other}"),
    };
    TensorView::new(dtype, tensor.shape.iter().rev().copied().collect(), &tensor.data).expect("data fits the shape")
}

fn checkpoint_name(name: &str) -> String {
    match name.split('.').collect::<Vec<_>>()[..] {
        ["token_embd", _] => "model.embed_tokens.weight".into(),
        ["output_norm", _] => "model.norm.weight".into(),
        ["output", _] => "lm_head.weight".into(),
        ["blk", block, module, parameter] => {
            let module = match module.split_once('_') {
                Some(("attn", "norm")) => "input_layernorm".into(),
                Some(("ffn", "norm")) => "post_attention_layernorm".into(),
                Some(("attn", norm @ ("q_norm" | "k_norm"))) => format!("self_attn.{norm}"),
                Some(("attn", projection)) => format!("self_attn.{}_proj", &projection[..1]),
                Some(("ffn", projection)) => format!("mlp.{projection}_proj"),
                _ => panic!("no checkpoint name for {name}"),
            };
            format!("model.layers.{block}.{module}.{parameter}")
        }
        _ => panic!("no checkpoint name for {name}"),
    }
}
