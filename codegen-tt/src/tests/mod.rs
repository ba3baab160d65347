//! Lane programs that no op has, run on the host, the hostile emulator and ttsim.
//!
//! Each becomes one more command at the end of a small model's wide step. So it meets the units as the products leave
//! them, and the next step's products meet them as it leaves them.

mod matrix;
mod spills;

use std::sync::Arc;

use vttc_emulator::Emulator;
use vttc_kernels::{Builder, Items, Kernel, Mode, Name, Operand, RESULT, Records, Route, Rows, STEP, X};
use vttc_passes::schedule::{Access, Buffer, BufferId, Command, Contents, Memory, Schedule};
use vttc_plan::Plan;
use vttc_runtime::{Device, Engine, HostOptions, Job, Pause, Token, chip};
use vttc_testkit::Config;

use crate::manifest::{buffer_id, manifest};
use crate::{Compiled, Context, Options, Source, fit, link};

/// Every item gets the same input, and has an output of its own.
const ITEMS: u32 = 3;
const RECORD_WORDS: usize = 256;
const RECORD_BYTES: usize = 4 * RECORD_WORDS;

/// Records a program, given the addresses of its input and of its output in scratch memory.
type Body = dyn Fn(&Builder, u32, u32) + Send + Sync;

struct Trial {
    input: Vec<u32>,
    output_words: usize,
    body: Box<Body>,
}

impl std::fmt::Debug for Trial {
    /// Tells the trials apart, so that they share no routine.
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "trial at {self:p}")
    }
}

impl Trial {
    fn records(&self) -> [usize; 2] {
        [self.input.len(), self.output_words].map(|words| words.div_ceil(RECORD_WORDS))
    }
}

impl Kernel for Trial {
    fn name(&self) -> String {
        "trial".into()
    }

    fn operands(&self) -> Vec<Operand> {
        let operand = |name: Name, mode: Mode, bytes: Option<u32>, count: u32| {
            let records = Records { bytes, rows: Rows::Fixed(1), per_row: count, touched: 0..count };
            Operand { name, mode, records, route: Route::Noc, is_looked_up: false, may_be_overwritten: false }
        };
        let ([inputs, outputs], bytes) = (self.records().map(|count| count as u32), Some(RECORD_BYTES as u32));
        vec![
            operand(STEP, Mode::Read, None, 1),
            operand(X, Mode::Read, bytes, inputs),
            operand(RESULT, Mode::Write, bytes, ITEMS * outputs),
        ]
    }

    fn items(&self) -> Items {
        Items { count: ITEMS, per_row: None }
    }

    fn define(&self, b: &Builder) {
        let [inputs, outputs] = self.records();
        let [input, output] = [inputs, outputs].map(|records| b.scratch(records * RECORD_BYTES));
        b.await_inputs();
        b.each(inputs, |record| b.read(X, record, 0u32, RECORD_BYTES, record * RECORD_BYTES + input));
        b.wait();
        (self.body)(b, input, output);
        b.each(outputs, |record| {
            b.write(RESULT, b.item() * outputs + record, 0u32, RECORD_BYTES, record * RECORD_BYTES + output);
        });
        b.wait();
    }
}

/// Returns the buffers of the trial's input and output.
fn append(schedule: &mut Schedule, trial: &Arc<Trial>) -> [BufferId; 2] {
    let access = |operand: Operand| {
        let extent = schedule.options.extent(&operand.records, 1);
        let buffer = operand.records.bytes.map_or(schedule.ports.step, |record_bytes| {
            let (name, records) = (operand.name.to_string(), extent.records());
            let (contents, memory) = (Contents::Control, Memory::Dram);
            schedule.buffers.push_and_get_key(Buffer { name, contents, memory, record_bytes, records })
        });
        Access { operand, buffer, extent }
    };
    let accesses = trial.operands().into_iter().map(access).collect();
    let command = Command { name: "trial".into(), kernel: trial.clone(), accesses, completes: None };
    let buffers = [X, RESULT].map(|operand| command.buffer(operand).unwrap());
    schedule.phases.last_mut().unwrap().stages.push(vec![schedule.commands.push_and_get_key(command)]);
    buffers
}

fn plan_with(trials: &[Arc<Trial>]) -> (Plan, Vec<[BufferId; 2]>) {
    let config = Config { blocks: 1, feed_forward: 256, vocabulary: 300, ..Config::preset("llama3-q4_k_m") };
    let model = vttc_frontend::open_gguf_bytes(config.gguf().to_bytes()).unwrap();
    let (name, module) = (model.name.as_str(), &model.module);
    let source = Source { name, architecture: name, module, context_limit: 96, vocabulary: vec![], skipped: vec![] };
    let options = Options { cores: 2, context: Context::Positions(96), ..Options::default() };
    let Compiled { mut sections, notes, placed } = crate::compile(source, &options).unwrap();

    let mut schedule = placed.schedule;
    let buffers = trials.iter().map(|trial| append(&mut schedule, trial)).collect();
    let (placed, routines) = fit::build(schedule).unwrap();
    let code = link::link(&placed, &routines);
    sections.manifest = manifest(&placed, &routines, &code, sections.manifest.vocabulary_size as usize);
    sections.code = code.words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let rows = |name: &str, rows| model.rows(name, rows);
    let file = Compiled { sections, notes, placed }.write(tempfile::tempfile().unwrap(), &rows, &|_| Ok(()));
    (Plan::map(&file.unwrap()).unwrap(), buffers)
}

fn devices() -> Vec<(&'static str, Device)> {
    let hostile = vttc_emulator::Options { hostile_seed: Some(1), ..Default::default() };
    let mut devices = vec![
        ("the host", Device::Host(HostOptions::default())),
        ("the hostile emulator", Device::Chip(Box::new(Emulator::new(hostile)))),
    ];
    if chip::simulator_path().is_some_and(|path| path.exists()) {
        devices.push(("ttsim", Device::Chip(chip::open_simulator(8).unwrap())));
    } else {
        vttc_testkit::not_run_on("ttsim");
    }
    devices
}

/// For each trial, the words of each item.
type Outputs = Vec<Vec<Vec<u32>>>;

fn replay(
    engine: &mut Engine,
    trials: &[Arc<Trial>],
    buffers: &[[BufferId; 2]],
) -> Result<(Vec<Token>, Outputs), vttc_runtime::Error> {
    let first_trial = engine.plan().manifest().commands().count() - trials.len();
    let (mut tokens, mut outputs) = (Vec::new(), Outputs::new());
    let mut inspect = |pause: &mut Pause| {
        let next = (pause.command + 1).checked_sub(first_trial);
        if let Some(index) = next.filter(|&index| index < trials.len()) {
            for (record, words) in (0..).zip(trials[index].input.chunks(RECORD_WORDS)) {
                let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
                pause.write(buffer_id(buffers[index][0]), record, &bytes)?;
            }
        }
        let Some(index) = pause.command.checked_sub(first_trial) else { return Ok(()) };
        let ([_, records], mut words) = (trials[index].records(), Vec::new());
        for record in 0..ITEMS * records as u32 {
            let bytes = pause.read(buffer_id(buffers[index][1]), record)?;
            words.extend(bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)));
        }
        let items = words.chunks(records * RECORD_WORDS).map(|item| item[..trials[index].output_words].to_vec());
        outputs.push(items.collect());
        Ok(())
    };
    engine.set_eager(true);
    engine.submit(&Job::new((1..=65).collect(), 2))?;
    while !engine.is_idle() {
        tokens.extend(engine.poll_inspecting(&mut inspect)?.into_iter().filter_map(|update| update.token));
    }
    assert_eq!(outputs.len(), trials.len());
    Ok((tokens, outputs))
}

#[track_caller]
fn assert_same(found: &[u32], expected: &[u32], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    if let Some(at) = found.iter().zip(expected).position(|(found, expected)| found != expected) {
        panic!("{what}: word {at} is {:#x}, not {:#x}", found[at], expected[at]);
    }
}

/// Every device must give the same outputs, and the same tokens afterwards.
fn run(trials: impl IntoIterator<Item = Trial>) -> Outputs {
    let trials: Vec<Arc<Trial>> = trials.into_iter().map(Arc::new).collect();
    let (plan, buffers) = plan_with(&trials);
    let plan = Arc::new(vttc_plan::check(plan).unwrap());
    let mut results = devices().into_iter().map(|(name, device)| {
        let mut engine = Engine::load(plan.clone(), device, &mut |_| Ok(())).unwrap();
        (name, replay(&mut engine, &trials, &buffers).unwrap_or_else(|error| panic!("{name}: {error}")))
    });
    let (_, (host_tokens, host)) = results.next().unwrap();
    for (name, (tokens, outputs)) in results {
        for (trial, (found, expected)) in outputs.iter().zip(&host).enumerate() {
            assert_same(&found.concat(), &expected.concat(), &format!("trial {trial} on {name}"));
        }
        assert_eq!(tokens, host_tokens, "{name}");
    }
    host
}

/// Each trial comes with what each of its items must give.
fn assert_give(cases: impl IntoIterator<Item = (Trial, Vec<Vec<u32>>)>) {
    let (trials, expected): (Vec<Trial>, Outputs) = cases.into_iter().unzip();
    for (trial, (found, expected)) in run(trials).iter().zip(&expected).enumerate() {
        assert_same(&found.concat(), &expected.concat(), &format!("trial {trial}"));
    }
}
