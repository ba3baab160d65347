//! `vttc serve`

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use vttc_engine::{Dispatcher, Monitor};
use vttc_serve::{Options, serve};

use super::arguments::{DeviceArguments, PlanArguments};
use super::template;

#[derive(clap::Args)]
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
    /// Requests that may wait for a slot; more get a 429
    #[arg(long, value_name = "N", default_value_t = 64)]
    queue: u16,
    #[command(flatten)]
    device: DeviceArguments,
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

pub fn run(arguments: Arguments, monitor: Arc<dyn Monitor>) -> Result<()> {
    let Arguments { port, host, api_key, queue, device, plan } = arguments;
    ensure!(
        host.to_canonical().is_loopback() || api_key.is_some(),
        "other machines can reach {host}; add --api-key KEY, or leave --host out"
    );
    let input = plan.open(&*monitor)?.for_device(device.device, &*monitor)?;
    // Before the slow work, so that a port in use is reported at once.
    let address = SocketAddr::new(host, port);
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}; try another --port"))?;
    let model = template::model(input, &*monitor)?;
    if let Err(error) = &model.template {
        monitor.note(format_args!("only /v1/completions will work: {error}"));
    }
    let dispatcher = Dispatcher::new(device.load(model.plan.clone(), &*monitor)?);
    writeln!(std::io::stdout(), "listening on http://{}", listener.local_addr()?)?;
    serve(listener, dispatcher, model, Options { api_key, queue: queue.into() }, monitor)
}
