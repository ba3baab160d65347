//! Bisection on the host, with faults planted between two commands.

mod faults;
mod products;

use std::sync::Arc;

use vttc_codegen_tt::{Notes, Options, Source};
use vttc_engine::{Dispatcher, Silent};
use vttc_frontend::Model;
use vttc_ir::Graph;
use vttc_runtime::{Device, Engine, Error, HostOptions, Job, Pause, Plan};
use vttc_testkit::Config;

use super::arms;
use super::bisect::{self, Bisection};
use super::probe::{Form, Output, Place, Probe};
use super::record::{Recorder, Recording};
use super::reference::{self, Reference};

struct Rig {
    model: Model,
    notes: Notes,
    graph: Graph,
    probe: Probe,
    dispatcher: Dispatcher,
}

/// A row that an op has just written.
struct Written<'a, 'p> {
    pause: &'a mut Pause<'p>,
    output: Output,
    place: Place,
    name: &'a str,
}

impl Rig {
    fn new(config: &Config, options: Options) -> Rig {
        let file = tempfile::NamedTempFile::new().unwrap();
        config.gguf().write(file.path()).unwrap();
        let model = vttc_frontend::open(file.path()).unwrap();
        let source = Source {
            name: &model.name,
            architecture: &model.architecture,
            module: &model.module,
            context_limit: model.context_limit,
            vocabulary: Vec::new(),
            skipped: Vec::new(),
        };
        let compiled = vttc_codegen_tt::compile(source, &Options { cores: 7, ..options }).unwrap();
        let stored = tempfile::tempfile().unwrap();
        compiled.write(&stored, &|name, rows| model.rows(name, rows), &|_| Ok(())).unwrap();
        let plan = Arc::new(vttc_plan::check(Plan::map(&stored).unwrap()).unwrap());

        let notes = compiled.notes;
        let [_, graph] = reference::graphs(&notes).unwrap();
        let probe = Probe::new(plan.manifest(), &notes, &graph).unwrap();
        let mut host = HostOptions::default();
        host.threads = 1;
        let dispatcher = Dispatcher::new(Engine::load(plan, Device::Host(host), &mut |_| Ok(())).unwrap());
        Rig { model, notes, graph, probe, dispatcher }
    }

    /// Feeds `prompt` tokens and then `decoded` of the device's own. `tamper` sees each row before the recorder does.
    fn record(&mut self, prompt: u32, decoded: usize, tamper: &mut dyn FnMut(&mut Written)) -> Recording {
        let job = Job::new((1..=prompt).map(|index| index * 37 % 500).collect(), decoded + 1);
        let mut recorder = Recorder::new(&self.graph, &self.probe, 0, prompt as usize + decoded);
        let mut watcher = |pause: &mut Pause, in_slot: &[Option<usize>]| -> Result<(), Error> {
            if let Some(output) = self.probe.output(pause) {
                for place in self.probe.places(pause, &output)? {
                    tamper(&mut Written { pause, output: output.clone(), place, name: &self.graph[output.value].name });
                }
            }
            recorder.watch(pause, in_slot)
        };
        let runs = arms::generate(&mut self.dispatcher, &[job], Some(&mut watcher), &Silent).unwrap();
        recorder.finish(&runs[0]).unwrap()
    }

    fn bisect(&self, recording: &Recording) -> Bisection {
        let reference = Reference { graph: &self.graph, weights: &self.model, monitor: &Silent };
        bisect::bisect(reference, &self.notes.decisions, recording, true).unwrap()
    }
}

impl Written<'_, '_> {
    /// Changes the bytes of each record that holds the row.
    fn edit_records(&mut self, mut edit: impl FnMut(&mut Vec<u8>)) {
        for record in self.output.records(self.pause, self.place).unwrap() {
            let mut bytes = self.pause.read(self.output.buffer, record).unwrap();
            edit(&mut bytes);
            self.pause.write(self.output.buffer, record, &bytes).unwrap();
        }
    }

    fn edit_plane(&mut self, edit: impl FnOnce(&mut [f32])) {
        assert!(matches!(self.output.form, Form::Plane), "{} is no plane", self.name);
        let mut values = self.output.read(self.pause, self.place).unwrap();
        edit(&mut values);
        let mut runs = values.chunks(256);
        self.edit_records(|bytes| *bytes = runs.next().unwrap().iter().flat_map(|x| x.to_le_bytes()).collect());
    }
}
