//! Runs chat templates in a process of their own.
//!
//! A template is a program from the model's file. In a few lines it can ask for any amount of memory, or nest values
//! until the stack overflows, and Rust recovers from neither. The kernel's limits cover every way of doing so.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Output, Stdio};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use vttc_engine::{Model, Monitor};
use vttc_text::{ChatTemplate, Error, Tokenizer};

use crate::open::Input;

/// The only argument of such a process.
pub const CHILD_ARGUMENT: &str = "--render-chat-template";
/// This path still works once the program's file has been replaced.
const PROGRAM: &str = "/proc/self/exe";
const MEMORY_MIB: u64 = 256;
const CPU_SECONDS: u64 = 10;
const REFUSED: u8 = 3;

pub fn open(tokenizer: &Tokenizer) -> Result<ChatTemplate, Error> {
    ChatTemplate::with_renderer(tokenizer, render_in_child)
}

/// Whether a template compiles.
pub fn check(source: &str) -> Result<(), Error> {
    ChatTemplate::check(source, render_in_child)
}

/// A plan with its tokenizer, and its template run in this way.
pub fn model(input: Input, monitor: &dyn Monitor) -> anyhow::Result<Model> {
    let name = input.notes()?.name.clone();
    let (plan, tokenizer) = input.into_plan_and_tokenizer(monitor)?;
    let template = open(&tokenizer);
    Ok(Model::new(name, plan, tokenizer, template))
}

fn render_in_child(order: &[u8]) -> Result<String, Error> {
    let output = ask_child(order).map_err(|error| {
        Error::Renderer(match error.kind() {
            io::ErrorKind::NotFound => format!("its process is started by {PROGRAM}, which is not there; mount /proc"),
            _ => format!("its process cannot be started: {error}"),
        })
    })?;
    let text = || String::from_utf8_lossy(&output.stdout).into_owned();
    match output.status.code() {
        Some(0) => Ok(text()),
        Some(code) if code == i32::from(REFUSED) => Err(Error::Template(text())),
        _ => Err(Error::Template(format!(
            "it was stopped ({}); a template may use {MEMORY_MIB} MiB of memory and {CPU_SECONDS} s of CPU time",
            output.status
        ))),
    }
}

fn ask_child(order: &[u8]) -> io::Result<Output> {
    // In a group of its own, Ctrl-C spares the child.
    let mut command = Command::new(PROGRAM);
    command.arg(CHILD_ARGUMENT).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn()?;
    // The child reads everything before it writes. If it has died instead, its status says so.
    _ = child.stdin.take().expect("a pipe").write_all(order);
    child.wait_with_output()
}

/// The child's `main`.
pub fn answer_parent() -> ExitCode {
    let answer = || -> io::Result<ExitCode> {
        for (resource, most) in [(Resource::Data, MEMORY_MIB << 20), (Resource::Cpu, CPU_SECONDS), (Resource::Core, 0)]
        {
            let most = Some(getrlimit(resource).current.map_or(most, |inherited| inherited.min(most)));
            setrlimit(resource, Rlimit { current: most, maximum: most })?;
        }
        let mut order = Vec::new();
        io::stdin().read_to_end(&mut order)?;
        let (status, text) = match vttc_text::render_order(&order) {
            Ok(prompt) => (ExitCode::SUCCESS, prompt),
            Err(why) => (REFUSED.into(), why),
        };
        io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()).map(|()| status)
    };
    answer().unwrap_or(ExitCode::FAILURE)
}
