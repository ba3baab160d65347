//! `vttc chat`

use std::io::Write;

use anyhow::{Result, bail};
use serde_json::json;
use vttc_engine::{Dispatcher, Ending, Event, Model, Monitor, Reply};
use vttc_runtime::Job;
use vttc_text::{Conversation, ReplyPart};

use super::arguments::{DeviceArguments, SwitchArguments};
use super::keyboard::Keyboard;
use super::plan::{PlanArguments, Purpose};
use super::sampling::SamplingArguments;
use super::template;
use super::terminal::Terminal;
use crate::Sampling;

const HINT: &str = "Ctrl-C ends a reply, /clear forgets the conversation, and /exit or Ctrl-D leaves.";

#[derive(clap::Args)]
#[command(
    after_help = "Given a model and neither --ctx nor --batch, the context is 32k, the model's limit or what fits."
)]
pub struct Arguments {
    /// A system message to open the conversation with
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens in a reply [default: as many as the context holds]
    #[arg(short = 'n', value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    tokens: Option<u32>,
    #[command(flatten)]
    switches: SwitchArguments,
    /// After each reply, count its tokens, its drafts, and the tokens of its prompt that came from the cache
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    device: DeviceArguments,
    #[command(flatten)]
    sampling: SamplingArguments,
    #[command(flatten)]
    plan: PlanArguments,
}

pub fn run(arguments: Arguments, terminal: &Terminal) -> Result<()> {
    let input = arguments.plan.open_for(Purpose::Talking { slots: 1 }, arguments.device.device, terminal)?;
    let model = template::model(input, terminal)?;
    if let Err(error) = &model.template {
        bail!("{error}");
    }
    let sampling = arguments.sampling.sampling(&model.tokenizer, terminal)?;
    let dispatcher = Dispatcher::new(arguments.device.load(model.plan.clone(), terminal)?);
    let mut keyboard = Keyboard::new()?;
    let opening = Vec::from_iter(arguments.system.iter().map(|text| json!({"role": "system", "content": text})));
    let switches = arguments.switches.switches();
    let conversation = Conversation { switches, ..Conversation::new(opening.clone()) };
    let mut chat = Chat { arguments, sampling, model, dispatcher, conversation, terminal };
    if keyboard.is_terminal {
        terminal.note(format_args!("{} on {}. {HINT}", chat.model.name, chat.arguments.device.device));
    }
    while let Some(line) = keyboard.read(terminal)? {
        match line.trim() {
            "" => {}
            "/exit" => break,
            "/help" => terminal.note(format_args!("{HINT}")),
            "/clear" => chat.conversation.messages = opening.clone(),
            text => match chat.job(text) {
                Ok(job) => chat.answer(text, job)?,
                Err(error) if keyboard.is_terminal => terminal.note(format_args!("error: {error}")),
                // The lines that follow were written for a conversation that has this one in it.
                Err(error) => return Err(error),
            },
        }
    }
    Ok(())
}

struct Chat<'a> {
    arguments: Arguments,
    sampling: Sampling,
    model: Model,
    dispatcher: Dispatcher,
    terminal: &'a Terminal,
    conversation: Conversation,
}

impl Chat<'_> {
    fn job(&self, text: &str) -> Result<Job> {
        let mut conversation = self.conversation.clone();
        conversation.messages.push(json!({"role": "user", "content": text}));
        let max_tokens = self.arguments.tokens.map_or(usize::MAX, |tokens| tokens as usize);
        let mut job = self.model.chat_job(&conversation, max_tokens)?;
        job.sampling = self.sampling.for_engine();
        if job.prompt.len() > self.model.plan.manifest().context as usize {
            bail!("this message brings the conversation to {} tokens: {}", job.prompt.len(), self.full_context());
        }
        Ok(job)
    }

    fn full_context(&self) -> String {
        let context = self.model.plan.manifest().context;
        format!("the context of {context} tokens is full; start again with /clear, or compile with a larger --ctx")
    }

    /// Streams the reply, and adds the turn to the conversation.
    fn answer(&mut self, question: &str, job: Job) -> Result<()> {
        let (tokenizer, prompt_tokens) = (&self.model.tokenizer, job.prompt.len());
        let mut reply = Reply::new(Vec::new(), false).after(self.model.dialect, tokenizer, &job.prompt);
        let (mut text, mut cached_tokens, mut out) = (String::new(), 0, std::io::stdout());
        // An interrupt ends the reply and not the chat, so `Dispatcher::run`, which fails at one, will not do.
        self.dispatcher.add(0, job);
        let before = self.dispatcher.engine().draft_counts();
        while !self.dispatcher.is_idle() {
            if self.terminal.check().is_err() {
                self.dispatcher.cancel(0)?;
            }
            for (_, event) in self.dispatcher.poll()? {
                match event {
                    Event::Started { cached } => cached_tokens = cached,
                    Event::Update(update) => {
                        for part in reply.push(tokenizer, update).into_iter().flat_map(|piece| piece.parts) {
                            if let ReplyPart::Text(more) = part {
                                write!(out, "{more}")?;
                                out.flush()?;
                                text += &more;
                            }
                        }
                    }
                }
            }
        }
        writeln!(out)?;
        if reply.ending() == Some(Ending::ContextFull) {
            self.terminal.note(format_args!("{}", self.full_context()));
        }
        if self.arguments.stats {
            let after = self.dispatcher.engine().draft_counts();
            let [accepted, drafted] = [after.accepted - before.accepted, after.drafted - before.drafted];
            let drafts =
                format!("; {accepted} of {drafted} drafts accepted in {} rounds", after.rounds - before.rounds);
            let drafts = if self.model.plan.manifest().drafts > 0 { &drafts } else { "" };
            self.terminal.note(format_args!(
                "{prompt_tokens} tokens in, {cached_tokens} of them cached; {} out{drafts}",
                reply.tokens()
            ));
        }
        if reply.tokens() > 0 {
            let turn = [("user", question), ("assistant", &text)];
            self.conversation.messages.extend(turn.map(|(role, text)| json!({"role": role, "content": text})));
        }
        Ok(self.dispatcher.park()?)
    }
}
