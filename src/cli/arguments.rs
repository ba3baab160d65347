//! The arguments that several commands share.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};
use serde_json::{Map, Value};
use vttc_codegen_tt::{MAX_CONTEXT, MAX_DRAFTS, MAX_POOL, MAX_SLOTS};
use vttc_engine::Monitor;
use vttc_runtime::Route;
use vttc_text::Conversation;

use crate::device::{DeviceName, MAX_THREADS};
use crate::{CompileOptions, Context, Device, Draft, KvType, Precision, Target};

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Compile options")]
pub struct CompileArguments {
    /// The card to compile for [default: p150]
    #[arg(long, ignore_case = true, value_parser = one_of([("p150", Target::P150), ("p100", Target::P100)]))]
    target: Option<Target>,
    /// The chips that share the model [default: 1, or as many as --device names]
    #[arg(long, value_name = "N", value_parser = chips())]
    pub chips: Option<u32>,
    /// Positions for each sequence: a number, such as 8192 or 8k, or `max` [default: 4096, or the model's limit]
    #[arg(long, value_name = "N", value_parser = context)]
    pub ctx: Option<Context>,
    /// Sequences that can run at once [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_SLOTS)))]
    pub batch: Option<u32>,
    /// Positions in the KV pool that all sequences share [default: --batch times --ctx]
    #[arg(long, value_name = "N", value_parser = pool)]
    pool: Option<u32>,
    /// Where drafts come from: auto, none, mtp, lookup, or a small model with the same tokenizer [default: auto]
    #[arg(long, value_name = "SOURCE", value_parser = clap::builder::PathBufValueParser::new().map(draft))]
    draft: Option<Draft>,
    /// The most drafts in a round [default: 3, or 7 with lookup]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_DRAFTS)))]
    drafts: Option<u32>,
    /// Cores to use [default: 120]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(vttc_plan::Target::CORES)))]
    cores: Option<u32>,
    /// How the KV cache is stored [default: integers, or f16 for F32 weights and latent attention, or f32 with --precision exact]
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = one_of([
        ("f32", KvType::F32), ("f16", KvType::F16), ("bf16", KvType::Bf16), ("q8_0", KvType::Q8_0),
    ]))]
    kv: Option<KvType>,
    /// `exact` keeps every plane in f32 and gives the matrix unit 15-bit activations [default: balanced]
    #[arg(long, ignore_case = true, value_parser = one_of([("balanced", Precision::Balanced), ("exact", Precision::Exact)]))]
    precision: Option<Precision>,
    /// Do without the minus-zero codes of BFP4 and BFP2: slower, with the same bits
    #[arg(long)]
    no_minus_zero: bool,
}

#[derive(Args)]
pub struct DeviceArguments {
    /// host, host:portable, sim, emu, emu:SEED, tt:N, or several cards as tt:0,1
    #[arg(long, default_value = "host")]
    pub device: DeviceName,
    /// Threads of the host device [default: one for each CPU core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=i64::from(MAX_THREADS)))]
    pub threads: Option<u16>,
    /// How several chips exchange values [default: ethernet if links join them in a ring, or else host]
    #[arg(long, ignore_case = true, value_parser = one_of([("ethernet", Route::Ethernet), ("host", Route::Host)]))]
    route: Option<Route>,
}

#[derive(Args)]
pub struct SwitchArguments {
    /// A variable of the chat template, such as enable_thinking=false; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = switch)]
    switch: Vec<(String, Value)>,
}

fn switch(text: &str) -> Result<(String, Value), &'static str> {
    let (name, value) = text.split_once('=').ok_or("give NAME=VALUE, such as enable_thinking=false")?;
    if Conversation::RESERVED.contains(&name) {
        return Err("vttc sets this variable itself; leave it out");
    }
    // Models' documentation spells these as Python does.
    let json = match value {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    Ok((name.into(), serde_json::from_str(json).unwrap_or_else(|_| value.into())))
}

impl SwitchArguments {
    pub fn switches(&self) -> Map<String, Value> {
        self.switch.iter().cloned().collect()
    }
}

pub fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    choices: [(&'static str, T); N],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.map(|(name, _)| name)).map(move |given| {
        choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&given)).expect("clap has checked the name").1
    })
}

pub fn chips() -> impl TypedValueParser<Value = u32> {
    one_of([("1", 1), ("2", 2), ("4", 4)])
}

fn positions(text: &str, most: u32) -> Option<u32> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) = text.strip_suffix('k').map_or((&*text, 1), |digits| (digits, 1024));
    digits.parse::<u32>().ok()?.checked_mul(unit).filter(|positions| (1..=most).contains(positions))
}

fn context(text: &str) -> Result<Context, String> {
    if text.trim().eq_ignore_ascii_case("max") {
        return Ok(Context::Largest);
    }
    positions(text, MAX_CONTEXT)
        .map(Context::Positions)
        .ok_or_else(|| format!("give a number from 1 to {MAX_CONTEXT}, such as 8192 or 8k, or `max`"))
}

fn draft(source: PathBuf) -> Draft {
    let named = [("auto", Draft::Auto), ("none", Draft::None), ("mtp", Draft::Mtp), ("lookup", Draft::Lookup)];
    let found = named.into_iter().find(|(name, _)| source.as_os_str().eq_ignore_ascii_case(name));
    found.map_or(Draft::Model(source), |(_, draft)| draft)
}

fn pool(text: &str) -> Result<u32, String> {
    positions(text, MAX_POOL).ok_or_else(|| format!("give a number from 1 to {MAX_POOL}, such as 65536 or 64k"))
}

impl CompileArguments {
    pub fn options(&self) -> CompileOptions {
        let defaults = CompileOptions::default();
        CompileOptions {
            target: self.target.unwrap_or(defaults.target),
            chips: self.chips.unwrap_or(defaults.chips),
            context: self.ctx.unwrap_or(defaults.context),
            batch: self.batch.unwrap_or(defaults.batch),
            pool: self.pool,
            draft: self.draft.clone().unwrap_or(defaults.draft),
            drafts: self.drafts,
            cores: self.cores.unwrap_or(defaults.cores),
            kv: self.kv,
            precision: self.precision.unwrap_or(defaults.precision),
            minus_zero: !self.no_minus_zero,
        }
    }
}

impl DeviceArguments {
    pub fn chosen(&self) -> Device {
        Device {
            name: self.device,
            threads: self.threads.map_or(0, usize::from),
            route: self.route.unwrap_or_default(),
        }
    }

    /// Puts a plan on the device.
    pub fn load(
        &self,
        plan: std::sync::Arc<vttc_plan::CheckedPlan>,
        monitor: &dyn Monitor,
    ) -> anyhow::Result<vttc_runtime::Engine> {
        crate::device::load(plan, &self.chosen(), monitor)
    }
}
