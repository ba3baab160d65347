//! The input of `vttc chat`.

use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use vttc_engine::Interrupted;

use super::terminal::Terminal;

/// Lines from a terminal or a pipe, and what signals mean between them.
pub struct Keyboard {
    editor: DefaultEditor,
    pub is_terminal: bool,
    /// Set while waiting for a line. The device is idle then and nothing checks for interrupts, so a signal ends the
    /// process at once.
    reading: Arc<AtomicBool>,
    terminated: Arc<AtomicBool>,
}

impl Keyboard {
    pub fn new() -> Result<Keyboard> {
        let is_terminal = std::io::stdin().is_terminal();
        // The prompt and the editing stay on the terminal when the replies are redirected.
        let behavior = if is_terminal { Behavior::PreferTerm } else { Behavior::Stdio };
        let editor = DefaultEditor::with_config(Config::builder().auto_add_history(true).behavior(behavior).build())?;
        let keyboard = Keyboard { editor, is_terminal, reading: Arc::default(), terminated: Arc::default() };
        flag::register(SIGTERM, keyboard.terminated.clone())?;
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, keyboard.reading.clone())?;
        }
        Ok(keyboard)
    }

    /// `None` at the end of the input.
    pub fn read(&mut self, terminal: &Terminal) -> Result<Option<String>> {
        self.reading.store(true, Ordering::SeqCst);
        if self.terminated.load(Ordering::SeqCst) {
            return Err(Interrupted.into());
        }
        terminal.forget_interrupt();
        let line = self.editor.readline(if self.is_terminal { "> " } else { "" });
        self.reading.store(false, Ordering::SeqCst);
        match line {
            Ok(line) => Ok(Some(line)),
            Err(ReadlineError::Interrupted) => Ok(Some("/help".into())),
            Err(ReadlineError::Eof) => Ok(None),
            Err(error) => bail!("cannot read the input: {error}"),
        }
    }
}
