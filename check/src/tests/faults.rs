//! Each planted fault is named, and nothing else is.

use vttc_ir::reference::{Inputs, evaluate};
use vttc_ir::{CacheType, Precision, ValueId, Weights, rounding};
use vttc_plan::activations::DIGIT_BYTES;

use super::*;
use crate::bisect::Verdict;
use crate::text;

const PROMPT: u32 = 11;
const DECODED: usize = 3;

fn rig(preset: &str) -> Rig {
    Rig::new(&Config::preset(preset), Options::default())
}

fn broken(bisection: &Bisection) -> Vec<&str> {
    bisection.ops.iter().filter(|op| op.broken).map(|op| op.name.as_str()).collect()
}

impl Rig {
    /// Has `fault` change the rows of one op, which must then be the only one that is blamed.
    #[track_caller]
    fn plant(&mut self, name: &str, layer: usize, mut fault: impl FnMut(&mut Written)) -> Bisection {
        let name = format!("blk.{layer}.{name}");
        let recording = self.record(PROMPT, DECODED, &mut |row| {
            if row.name == name {
                fault(row);
            }
        });
        let bisection = self.bisect(&recording);
        assert_eq!(broken(&bisection), [&name]);
        assert_eq!(text::verdict(&bisection), format!("op {name} in layer {layer} breaks its bound"));
        bisection
    }

    fn value(&self, name: &str) -> ValueId {
        self.graph.values().find(|&value| self.graph[value].name == name).unwrap()
    }

    /// The rows of an operand of an op in a sound run, which a fault in that op does not change within the prompt.
    fn operand(&mut self, name: &str, operand: usize) -> Vec<f32> {
        let value = self.graph.operands(self.value(name))[operand];
        self.record(PROMPT, 0, &mut |_| {}).rows.swap_remove(value.index()).values
    }
}

fn to_bf16(value: f32) -> f32 {
    let mut row = [value];
    rounding::store(CacheType::Bf16, &mut row);
    row[0]
}

#[test]
fn a_swapped_rope_pair() {
    let bisection = rig("llama-q4_k_m").plant("attn_q_rope", 1, |row| {
        if row.place.position == 12 {
            row.edit_plane(|values| values.swap(70, 71));
        }
    });
    let culprit = bisection.ops.iter().position(|op| op.broken).unwrap();
    let op = &bisection.ops[culprit];
    assert!(op.position == 12 && [70, 71].contains(&op.element), "{} {}", op.position, op.element);
}

#[test]
fn a_stale_kv_row() {
    let mut earlier: Vec<Vec<u8>> = Vec::new();
    // The store of position 12 is lost: its records stay as position 11 left them.
    rig("qwen3-q4_k_m").plant("attn_k_cache", 1, |row| match row.place.position {
        11 => row.edit_records(|bytes| earlier.push(bytes.clone())),
        12 => row.edit_records(|bytes| *bytes = earlier.remove(0)),
        _ => {}
    });
}

#[test]
fn a_kv_row_that_is_overwritten_later() {
    let mut rig = rig("llama-q4_k_m");
    let recording = rig.record(PROMPT, DECODED, &mut |row| {
        if row.name == "blk.0.attn_v_cache" && row.place.position == 13 {
            // A record starts with 16 bytes of each position, so the new row stays whole.
            row.edit_records(|bytes| bytes[..16 * 13].fill(0));
        }
    });
    assert_eq!(broken(&rig.bisect(&recording)), ["blk.0.attention"]);
}

#[test]
fn an_integer_key_without_its_low_digit() {
    rig("llama-q4_k_m").plant("attn_k_cache", 0, |row| {
        if row.place.position == 13 {
            row.edit_records(|bytes| bytes[16 * 13..16 * 14].fill(0));
        }
    });
}

#[test]
fn an_integer_value_whose_scale_is_two_percent_off() {
    rig("llama-q4_k_m").plant("attn_v_cache", 1, |row| {
        if row.place.position == 13 {
            row.edit_records(|bytes| {
                let scale = &mut bytes[64 * 64..].as_chunks_mut().0[13];
                *scale = (f32::from_le_bytes(*scale) * 1.02).to_le_bytes();
            });
        }
    });
}

#[test]
fn integer_attention_whose_total_is_two_percent_off() {
    rig("llama-q4_k_m")
        .plant("attention", 1, |row| row.edit_plane(|values| values.iter_mut().for_each(|x| *x *= 1.02)));
}

#[test]
fn sound_runs_of_integer_attention_stay_inside_their_bounds() {
    for (preset, window) in [("llama3-q4_k_m", None), ("qwen3-q4_k_m", None), ("llama-q4_k_m", Some(50))] {
        let mut rig = Rig::new(&Config { blocks: 1, window, ..Config::preset(preset) }, Options::default());
        let recording = rig.record(135, DECODED, &mut |_| {});
        let bisection = rig.bisect(&recording);
        assert_eq!(broken(&bisection), [""; 0], "{preset}");
        let ops = bisection.ops.iter().filter(|op| op.op == "attention" || op.dtype.contains('/'));
        assert_eq!(ops.inspect(|op| println!("| {} | {} | {:.4} |", op.op, op.dtype, op.ratio.unwrap())).count(), 3);
    }
}

#[test]
fn a_skipped_causal_mask() {
    let (mut rig, name) = (rig("llama-q4_k_m"), "blk.1.attention");
    let [queries, keys, values] = [0, 1, 2].map(|operand| rig.operand(name, operand));
    // Position 2 sees the first eight rows of its step, as position 7 does.
    let planes = [&queries[2 * 256..3 * 256], &keys[..8 * 128], &values[..8 * 128]];
    let inputs = Inputs { spans: std::slice::from_ref(&(7..8)), tokens: &[], planes: &planes };
    let unmasked = evaluate(&rig.graph, rig.value(name), inputs, &rig.model).unwrap();
    rig.plant("attention", 1, |row| {
        if row.place.position == 2 {
            row.edit_plane(|values| values.copy_from_slice(&unmasked));
        }
    });
}

#[test]
fn an_accumulator_narrowed_to_bf16() {
    let mut rig = rig("llama-q4_k_m");
    let (x, mut weights) = (rig.operand("blk.0.ffn_up", 0), vec![0.0; 512 * 256]);
    rig.model.decode_rows("blk.0.ffn_up.weight", 0..512, &mut weights);
    let product = |position: usize, keep: fn(f32) -> f32| -> Vec<f32> {
        let blocks = |row: &[f32]| {
            let terms = row.chunks(32).zip(x[256 * position..].chunks(32));
            terms.fold(0.0, |sum, (w, x)| keep(sum + w.iter().zip(x).map(|(w, x)| w * x).sum::<f32>()))
        };
        weights.chunks(256).map(blocks).collect()
    };
    let replace = |row: &mut Written, keep| {
        if row.name == "blk.0.ffn_up" && row.place.position < PROMPT as usize {
            let sums = product(row.place.position, keep);
            row.edit_plane(|values| values.copy_from_slice(&sums));
        }
    };
    let in_f32 = rig.record(PROMPT, DECODED, &mut |row| replace(row, |sum| sum));
    assert_eq!(broken(&rig.bisect(&in_f32)), [""; 0]);
    rig.plant("ffn_up", 0, |row| replace(row, to_bf16));
    // It is more than a rounding of the result, so it is found in a plane of bf16 too.
    rig.notes.decisions.iter_mut().find(|decision| decision.name == "blk.0.ffn_up").unwrap().dtype = "bf16".into();
    rig.plant("ffn_up", 0, |row| replace(row, to_bf16));
}

#[test]
fn a_residual_that_is_not_added() {
    let mut rig = rig("qwen2-q4_k_m");
    let residual = rig.operand("blk.1.ffn_down", 2);
    rig.plant("ffn_down", 1, |row| {
        if row.place.position == 4 {
            row.edit_plane(|values| values.iter_mut().zip(&residual[4 * 256..]).for_each(|(x, old)| *x -= old));
        }
    });
}

#[test]
fn a_quantiser_whose_unit_is_one_percent_off() {
    rig("llama-q4_k_m").plant("ffn_gated", 1, |row| {
        if row.place.position == 11 {
            row.edit_records(|bytes| {
                for unit in bytes[DIGIT_BYTES as usize..].as_chunks_mut().0 {
                    *unit = (f32::from_le_bytes(*unit) * 1.01).to_le_bytes();
                }
            });
        }
    });
}

#[test]
fn recurrent_state_that_is_lost_between_steps() {
    for (state, op) in [("blk.2.delta_rule.state", "blk.2.delta_rule"), ("blk.0.ssm_conv1d.state", "blk.0.ssm_conv1d")]
    {
        let mut rig = rig("qwen35-q4_k_m");
        let buffers = &rig.dispatcher.engine().plan().manifest().buffers;
        let (id, state) = (0..).zip(buffers).find(|(_, buffer)| buffer.name == state).unwrap();
        let (id, records, zeros) = (vttc_plan::BufferId(id), state.records, vec![0; state.record_bytes as usize]);
        let recording = rig.record(PROMPT, DECODED, &mut |row| {
            if row.name == op && row.place.position == 11 {
                (0..records).for_each(|record| row.pause.write(id, record, &zeros).unwrap());
            }
        });
        assert_eq!(broken(&rig.bisect(&recording)), [op]);
    }
}

/// The bound of chunks is wide, since it must allow for their roundings. It still sees a twentieth, past two folds.
#[test]
fn a_delta_rule_in_chunks_that_is_slightly_off() {
    let mut rig = rig("qwen35-q4_k_m");
    let name = "blk.2.delta_rule";
    assert!(matches!(rig.graph[rig.value(name)].op, vttc_ir::Op::DeltaChunks(_)));
    let recording = rig.record(31, 4, &mut |row| {
        if row.name == name && row.place.position == 33 {
            row.edit_plane(|values| values.iter_mut().for_each(|value| *value *= 1.05));
        }
    });
    assert_eq!(broken(&rig.bisect(&recording)), [name]);
}

#[test]
fn a_nan_is_blamed_on_the_op_that_made_it() {
    let mut rig = rig("llama-f32");
    let recording = rig.record(PROMPT, 0, &mut |row| {
        if row.name == "blk.0.ffn_gate" && row.place.position == 10 {
            row.edit_plane(|values| values[5] = f32::NAN);
        }
    });
    assert_eq!(broken(&rig.bisect(&recording)), ["blk.0.ffn_gate"]);
}

#[test]
fn a_sampler_that_misses_the_best_token() {
    let mut rig = rig("llama-q4_k_m");
    let mut recording = rig.record(PROMPT, 0, &mut |_| {});
    recording.chosen ^= 1;
    assert_eq!(text::verdict(&rig.bisect(&recording)), "op sampler breaks its bound");
}

#[test]
fn every_plane_in_bf16_is_diffuse_drift() {
    for preset in ["llama-f32", "qwen35-q4_k_m"] {
        let options = Options { cache: Some(CacheType::Bf16), precision: Precision::Exact, ..Options::default() };
        let mut rig = Rig::new(&Config::preset(preset), options);
        let recording = rig.record(PROMPT, DECODED, &mut |row| {
            if matches!(row.output.form, Form::Plane) {
                row.edit_plane(|values| rounding::store(CacheType::Bf16, values));
            }
        });
        // While the plan promises f32, this is a fault.
        assert!(matches!(rig.bisect(&recording).verdict, Verdict::Broken { .. }));

        let planes = rig.notes.decisions.iter_mut().filter(|decision| decision.dtype == "f32");
        planes.for_each(|decision| decision.dtype = "bf16".into());
        let bisection = rig.bisect(&recording);
        assert_eq!(broken(&bisection), [""; 0]);
        assert!(text::verdict(&bisection).starts_with("diffuse drift"));
    }
}

#[test]
fn the_plane_that_drifts_most_is_named_first() {
    let mut rig = Rig::new(&Config::preset("llama-f32"), Options { precision: Precision::Exact, ..Options::default() });
    rig.notes.decisions.iter_mut().filter(|own| own.name.ends_with("ffn_up")).for_each(|own| own.dtype = "bf16".into());
    let recording = rig.record(PROMPT, DECODED, &mut |row| {
        if row.name.ends_with("ffn_up") {
            row.edit_plane(|values| rounding::store(CacheType::Bf16, values));
        }
    });
    let bisection = rig.bisect(&recording);
    let Verdict::DiffuseDrift { contributors } = &bisection.verdict else { panic!("{}", text::verdict(&bisection)) };
    assert_eq!(contributors[0].planes, "ffn_up");
    // All other planes are rounded 2^16 times more finely, so these must account for nearly the whole shift.
    assert!((contributors[0].logit_shift / bisection.logit_shift - 1.0).abs() < 0.01);
    let first = bisection.ops.iter().position(|op| op.name.ends_with("ffn_up")).unwrap();
    assert!(bisection.ops[first].accumulated_error > 100.0 * bisection.ops[first - 1].accumulated_error);
}

#[test]
fn sound_runs_of_every_preset_cache_type_and_precision_stay_inside_their_bounds() {
    let caches = [CacheType::F32, CacheType::F16, CacheType::Bf16, CacheType::Q8_0];
    let mut worst = std::collections::BTreeMap::new();
    for config in Config::presets() {
        for (cache, precision) in caches.into_iter().zip([Precision::Exact, Precision::Balanced].into_iter().cycle()) {
            let mut rig = Rig::new(&config, Options { cache: Some(cache), precision, ..Options::default() });
            let recording = rig.record(31, DECODED, &mut |_| {});
            let bisection = rig.bisect(&recording);
            assert_eq!(broken(&bisection), [""; 0], "{} with {cache} and {precision}", config.name);
            for op in bisection.ops {
                let ratio = worst.entry((op.op, op.dtype)).or_insert(0f32);
                *ratio = ratio.max(op.ratio.unwrap());
            }
        }
    }
    worst.iter().for_each(|((op, dtype), ratio)| println!("| {op} | {dtype} | {ratio:.4} |"));
}
