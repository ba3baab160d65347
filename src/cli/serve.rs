//! `vttc serve`

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use vttc_engine::{Dispatcher, Model, Monitor};
use vttc_serve::{Defaults, Options, Reasoning, serve};

use super::arguments::{DeviceArguments, SwitchArguments, one_of};
use super::plan::{PlanArguments, Purpose};
use super::plan_watch::PlanWatch;
use super::sampling::SamplingArguments;
use super::template;
use crate::device::DeviceName;

/// Clients of these have always found the reasoning in `content`.
const INLINE_ARCHITECTURES: [&str; 4] = ["llama", "qwen2", "qwen3", "qwen35"];

const USUAL_SLOTS: u32 = 4;

#[derive(clap::Args)]
#[command(
    after_help = "Given a model and neither --ctx nor --batch, four slots share a pool of one context, which is \
    32k, the model's limit or what fits."
)]
#[command(mut_arg("temperature", |argument| {
    argument.help("Draw tokens at random, more evenly the higher this is; 0 takes the likeliest [default: 1]")
}))]
pub struct Arguments {
    /// The port to listen on; 0 takes any that is free
    #[arg(long, value_name = "N", default_value_t = 8080)]
    port: u16,
    /// The address to listen on; any but a loopback address needs --api-key
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1", value_parser = address)]
    host: IpAddr,
    /// Every route but /health then needs `Authorization: Bearer KEY`
    #[arg(long, value_name = "KEY", value_parser = key)]
    api_key: Option<String>,
    /// Let web pages from there call the server, such as http://localhost:3000, or * for all; may be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = origin)]
    allow_origin: Vec<String>,
    /// Requests that may wait for a slot; more get a 429
    #[arg(long, value_name = "N", default_value_t = 64)]
    queue: u16,
    /// The model's name in the API [default: its own]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    alias: Option<String>,
    /// Whether a model's reasoning stays in its text [default: inline in chat completions of llama and qwen models]
    #[arg(long, value_name = "WHERE", ignore_case = true, value_parser = one_of([
        ("inline", Reasoning::Inline), ("separate", Reasoning::Separate),
    ]))]
    reasoning: Option<Reasoning>,
    #[command(flatten)]
    switches: SwitchArguments,
    #[command(flatten)]
    device: DeviceArguments,
    #[command(flatten)]
    sampling: SamplingArguments,
    #[command(flatten)]
    plan: PlanArguments,
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    if text.eq_ignore_ascii_case("localhost") {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    text.trim_matches(['[', ']']).parse().map_err(|_| "give an IP address, such as 127.0.0.1, ::1 or 0.0.0.0")
}

fn key(text: &str) -> Result<String, &'static str> {
    let fits_a_header = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
    fits_a_header.then(|| text.into()).ok_or("give one or more visible ASCII characters")
}

/// As a browser writes it: in lower case, with no slash at its end, and without its scheme's usual port.
fn origin(text: &str) -> Result<String, &'static str> {
    let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_origin = text.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*', ',', ' ']));
    let usual_port = if text.starts_with("https:") { ":443" } else { ":80" };
    let origin = text.strip_suffix(usual_port).unwrap_or(&text);
    let is_known = is_origin || ["*", "null"].contains(&origin);
    is_known.then(|| origin.into()).ok_or("give a scheme and a host with no path, such as http://localhost:3000, or *")
}

pub fn run(arguments: Arguments, monitor: Arc<dyn Monitor>) -> Result<()> {
    let Arguments { host, device, plan, .. } = &arguments;
    ensure!(
        host.to_canonical().is_loopback() || arguments.api_key.is_some(),
        "other machines can reach {host}; add --api-key KEY, or leave --host out"
    );
    // A chip has its own copy of the weights, and a model's plan lives in a file that has no name.
    let is_mapped =
        matches!(device.device, DeviceName::Host | DeviceName::PortableHost) && vttc_plan::is_plan(&plan.path);
    let watch = is_mapped.then(|| PlanWatch::new(&plan.path)).transpose()?;
    let input = plan.open_for(Purpose::Talking { slots: USUAL_SLOTS }, device.device, &*monitor)?;
    // Before the slow work, so that a port in use is reported at once.
    let address = SocketAddr::new(*host, arguments.port);
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}; try another --port"))?;
    let is_inline = INLINE_ARCHITECTURES.contains(&input.notes()?.architecture.as_str());
    let mut model = template::model(input, &*monitor)?;
    if let Err(error) = &model.template {
        monitor.note(format_args!("only /v1/completions will work: {error}"));
    }
    let defaults = defaults(&arguments, &model, is_inline, &*monitor)?;
    let dispatcher = Dispatcher::new(device.load(model.plan.clone(), &*monitor)?);
    let plan_check = watch.map(|watch| watch.start(model.plan.data().unwrap_or_default())).transpose()?;

    let Arguments { api_key, allow_origin: origins, queue, alias, .. } = arguments;
    model.name = alias.unwrap_or(model.name);
    writeln!(std::io::stdout(), "listening on http://{}", listener.local_addr()?)?;
    serve(listener, dispatcher, model, Options { api_key, queue: queue.into(), origins, defaults, plan_check }, monitor)
}

fn defaults(arguments: &Arguments, model: &Model, is_inline: bool, monitor: &dyn Monitor) -> Result<Defaults> {
    let mut sampling = arguments.sampling.sampling(&model.tokenizer, monitor)?;
    // OpenAI's default.
    sampling.temperature.get_or_insert(1.0);
    let usual = if is_inline { Reasoning::Inline } else { Reasoning::Separate };
    Ok(Defaults {
        sampling: sampling.for_engine(),
        seed: sampling.seed,
        switches: arguments.switches.switches(),
        chat_reasoning: arguments.reasoning.unwrap_or(usual),
        other_reasoning: arguments.reasoning.unwrap_or(Reasoning::Separate),
    })
}
