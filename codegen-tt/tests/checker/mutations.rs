//! Seeded mutations of a good plan, with its checksums redone. Loading, checking and running one on the host may fail,
//! but never panics or hangs.

use std::io::Write;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use vttc_plan::{Manifest, Plan, PlanWriter, Sections};
use vttc_runtime::{Device, Engine, HostOptions, Job};
use vttc_testkit::Random;

const CASES: u64 = 300;

fn leaves<'v>(value: &'v mut Value, found: &mut Vec<&'v mut Value>) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| leaves(item, found)),
        Value::Object(fields) => fields.values_mut().for_each(|field| leaves(field, found)),
        leaf => found.push(leaf),
    }
}

/// Changes one number, flag or variant, unless its type cannot hold the new one.
fn mutate_field<T: Serialize + DeserializeOwned>(part: &mut T, random: &mut Random) {
    const VARIANTS: [&str; 14] = [
        "Banks",
        "Cores",
        "Everywhere",
        "Leader",
        "Host",
        "Activation",
        "Control",
        "State",
        "Read",
        "Write",
        "Update",
        "Plane",
        "Vector",
        "P100",
    ];
    for _ in 0..8 {
        let mut json = serde_json::to_value(&*part).unwrap();
        let mut found = Vec::new();
        leaves(&mut json, &mut found);
        let leaf = found.swap_remove(random.below(found.len()));
        *leaf = match (&*leaf, leaf.as_u64()) {
            (Value::Bool(flag), _) => (!flag).into(),
            (_, Some(old)) => {
                let near =
                    [old.wrapping_add(1), old.wrapping_sub(1), old + 64, old / 2, old * 2, 1 << random.below(33)];
                let choices = [&near[..], &[0, u32::MAX.into(), u64::MAX - 63]].concat();
                choices[random.below(choices.len())].into()
            }
            _ => VARIANTS[random.below(VARIANTS.len())].into(),
        };
        if let Ok(changed) = serde_json::from_value(json) {
            *part = changed;
            return;
        }
    }
}

fn any<'a, T>(items: &'a mut [T], random: &mut Random) -> &'a mut T {
    &mut items[random.below(items.len())]
}

fn mutate(manifest: &mut Manifest, random: &mut Random) {
    let Manifest { target, context, slots, vocabulary_size, state_versions, image, .. } = *manifest;
    match random.below(10) {
        0 => {
            let m = manifest;
            let sizes = (target, context, slots, vocabulary_size, state_versions, image);
            let mut part = (sizes, m.ports.clone(), m.row_sets.clone());
            mutate_field(&mut part, random);
            ((m.target, m.context, m.slots, m.vocabulary_size, m.state_versions, m.image), m.ports, m.row_sets) = part;
        }
        1 => {
            let (trace, stream) = (any(&mut manifest.traces, random), any(&mut manifest.streams, random));
            let phase = any(&mut trace.phases, random);
            let mut part = (trace.rows, phase.needs, phase.segments.clone(), stream.clone());
            mutate_field(&mut part, random);
            (trace.rows, phase.needs, phase.segments, *stream) = part;
        }
        2 | 3 => mutate_field(any(&mut manifest.buffers, random), random),
        4..=6 => {
            let phase = any(&mut any(&mut manifest.traces, random).phases, random);
            mutate_field(any(&mut phase.commands, random), random)
        }
        7 | 8 => match any(&mut manifest.programs, random) {
            twin if twin.code.is_empty() => mutate_field(&mut twin.shortcut, random),
            program if random.below(2) == 0 => mutate_field(any(&mut program.code, random), random),
            program => mutate_field(any(&mut program.scalars, random), random),
        },
        // The scheduler steers all the rest.
        _ => mutate_field(any(&mut manifest.programs[0].code, random), random),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Refused,
    Faulted,
    Ran,
}

fn load_and_run(sections: &Sections, data: &[u8]) -> Outcome {
    let mut writer = PlanWriter::new(tempfile::tempfile().unwrap(), sections).unwrap();
    writer.write_all(data).unwrap();
    let Ok(plan) = vttc_plan::check(Plan::map(&writer.finish().unwrap()).unwrap()) else { return Outcome::Refused };
    // Every step feeds a position or is silent, and the host allows only so many silent ones in a row.
    let positions = u64::from(plan.manifest().slots) * u64::from(plan.manifest().context) + 16;
    let mut options = HostOptions::default();
    options.threads = 1;
    let run = || -> Result<(), vttc_runtime::Error> {
        let mut engine = Engine::load(Arc::new(plan), Device::Host(options), &mut |_| Ok(()))?;
        engine.submit(&Job::new(vec![1, 2], 2))?;
        for _ in 0..positions * positions {
            engine.poll()?;
            if engine.is_idle() {
                return Ok(());
            }
        }
        panic!("the job does not end");
    };
    if run().is_ok() { Outcome::Ran } else { Outcome::Faulted }
}

#[test]
fn a_mutated_plan_is_refused_faults_or_runs() {
    let (model, compiled) = crate::hybrid();
    let file =
        compiled.write(tempfile::tempfile().unwrap(), &|name, rows| model.rows(name, rows), &|_| Ok(())).unwrap();
    let good = Plan::map(&file).unwrap();
    let data = good.data().unwrap();
    assert_eq!(load_and_run(&good.sections, data), Outcome::Ran);

    let outcomes = (0..CASES).map(|seed| {
        let (mut sections, random) = (good.sections.clone(), &mut Random::new(seed));
        (0..1 + seed % 2).for_each(|_| mutate(&mut sections.manifest, random));
        std::panic::catch_unwind(|| load_and_run(&sections, data)).unwrap_or_else(|_| panic!("seed {seed} panicked"))
    });
    let outcomes: Vec<Outcome> = outcomes.collect();
    for outcome in [Outcome::Refused, Outcome::Faulted, Outcome::Ran] {
        let count = outcomes.iter().filter(|each| **each == outcome).count();
        println!("{outcome:?}: {count}");
        assert!(count > 0, "no mutation was {outcome:?}, so that path went untested");
    }
}
