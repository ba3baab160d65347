//! The `vttc` command. Results go to standard output, progress and errors to standard error.

mod arguments;
mod bench;
mod chat;
mod check;
mod compile;
mod completions;
mod devices;
mod dump;
mod keyboard;
mod perplexity;
mod plan;
mod plan_watch;
mod quantisations;
mod report;
mod run;
mod sampling;
mod serve;
mod template;
mod terminal;
mod text_files;
mod upgrade;

use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use vttc_engine::Monitor;

use self::terminal::Terminal;

/// Compiles a language model into one plan that a Tenstorrent Blackhole card replays.
#[derive(Parser)]
#[command(name = "vttc", version)]
enum Command {
    /// Compile a model to a plan
    Compile(compile::Arguments),
    /// Compile a plan of an earlier release anew, with no model file
    Upgrade(upgrade::Arguments),
    /// Show what a model needs of a card, and whether it fits
    Report(report::Arguments),
    /// Generate text
    Run(run::Arguments),
    /// Talk to a model
    Chat(chat::Arguments),
    /// Answer OpenAI's and Anthropic's APIs over HTTP
    Serve(serve::Arguments),
    /// Compare a device with the f32 reference, and find the op at fault
    Check(check::Arguments),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Arguments),
    /// Print the graph after a pass, the commands, the buffers or the machine code
    Dump(dump::Arguments),
    /// Time decoding and prefill
    Bench(bench::Arguments),
    /// List the devices, or test one
    Devices(devices::Arguments),
    /// Print a script that completes these commands in a shell
    Completions(completions::Arguments),
}

/// Returns 0 when done and 1 when refused or failed. Wrong usage exits with 2.
pub fn run_command_line() -> ExitCode {
    if std::env::args_os().skip(1).eq([template::CHILD_ARGUMENT]) {
        return template::answer_parent();
    }
    let terminal = Arc::new(Terminal::new());
    let result = match Command::parse() {
        Command::Compile(arguments) => compile::run(arguments, &*terminal),
        Command::Upgrade(arguments) => upgrade::run(arguments, &*terminal),
        Command::Report(arguments) => report::run(arguments, &*terminal),
        Command::Run(arguments) => run::run(arguments, &*terminal),
        Command::Chat(arguments) => chat::run(arguments, &terminal),
        Command::Serve(arguments) => serve::run(arguments, terminal.clone()),
        Command::Check(arguments) => check::run(arguments, &*terminal),
        Command::Perplexity(arguments) => perplexity::run(arguments, &*terminal),
        Command::Dump(arguments) => dump::run(arguments, &*terminal),
        Command::Bench(arguments) => bench::run(arguments, &*terminal),
        Command::Devices(arguments) => devices::run(arguments, &*terminal),
        Command::Completions(arguments) => completions::run(arguments),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read the output has seen enough.
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            terminal.note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
