//! Bisection on the host, with faults planted between two commands.

mod faults;
mod products;

use std::sync::Arc;

use vttc_codegen_tt::{Notes, Options};
use vttc_frontend::Model;
use vttc_ir::Graph;
use vttc_runtime::{Engine, Error, Job, Pause};
use vttc_testkit::Config;

use super::arms;
use super::bisect::{self, Bisection};
use super::probe::{Form, Output, Place, Probe};
use super::record::{Recorder, Recording};
use super::reference::{self, Reference};
use crate::compile::Compilation;
use crate::device::{self, DeviceName};

struct Rig {
    model: Model,
    notes: Notes,
    graph: Graph,
    probe: Probe,
    engine: Engine,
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
        let compilation = Compilation::new(file.path(), Options { cores: 7, ..options }).unwrap();
        let plan = Arc::new(vttc_plan::check(compilation.to_plan().unwrap()).unwrap());
        let notes = compilation.compiled.notes;
        let [_, graph] = reference::graphs(&notes).unwrap();
        let probe = Probe::new(plan.manifest(), &notes, &graph).unwrap();
        Rig { model: compilation.model, notes, graph, probe, engine: device::load(plan, DeviceName::Host, 1).unwrap() }
    }

    /// Feeds `prompt` tokens and then `decoded` of the device's own. `tamper` sees each row before the recorder does.
    fn record(&mut self, prompt: u32, decoded: usize, tamper: &mut dyn FnMut(&mut Written)) -> Recording {
        let job = Job::new((1..=prompt).map(|index| index * 37 % 500).collect(), decoded + 1);
        let mut recorder = Recorder::new(&self.graph, &self.probe, 0, prompt as usize + decoded);
        let mut watcher = |pause: &mut Pause, in_slot: &[usize]| -> Result<(), Error> {
            if let Some(output) = self.probe.output(pause) {
                for place in self.probe.places(pause, &output)? {
                    tamper(&mut Written { pause, output, place, name: &self.graph[output.value].name });
                }
            }
            recorder.watch(pause, in_slot)
        };
        let runs = arms::generate(&mut self.engine, &[job], Some(&mut watcher)).unwrap();
        recorder.finish(&runs[0]).unwrap()
    }

    fn bisect(&self, recording: &Recording) -> Bisection {
        let reference = Reference { graph: &self.graph, weights: &self.model };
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
