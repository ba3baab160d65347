//! An input replaces one part of a good plan, which its first byte names, and the checksums are redone. A plan that is
//! accepted is reported on and replayed on the host, which may fail but must not panic or hang.
#![no_main]

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use vttc_plan::{Manifest, Plan, PlanWriter, Sections};
use vttc_runtime::{Device, Engine, HostOptions, Job};

const HEADER: u8 = 0;
/// The manifest without its buffers, traces and programs. Small parts keep the mutations on target.
const SETTINGS: u8 = 1;
const BUFFERS: u8 = 2;
/// The next byte says which of these.
const TRACE: u8 = 3;
const PROGRAM: u8 = 4;
/// Without the graphs, which have a target of their own.
const NOTES: u8 = 5;

/// Without its checksum.
const HEADER_BYTES: usize = 136;
/// More than the two jobs need.
const STEPS: usize = 8;

static GOOD: LazyLock<Plan> = LazyLock::new(|| {
    let model = vttc_frontend::open_gguf_bytes(vttc_fuzz::tiny("qwen35moe-q4_k_m").gguf().to_bytes()).unwrap();
    let (mut compiled, file) = (vttc_fuzz::compile(&model, 2).unwrap(), tempfile::tempfile().unwrap());
    compiled.notes.graphs.clear();
    compiled.sections.notes = serde_json::to_vec(&compiled.notes).unwrap();
    Plan::map(&compiled.write(file, &|name, rows| model.rows(name, rows), &|_| Ok(())).unwrap()).unwrap()
});

fn write(sections: &Sections) -> File {
    let mut writer = PlanWriter::new(tempfile::tempfile().unwrap(), sections).unwrap();
    writer.write_all(GOOD.data().unwrap()).unwrap();
    writer.finish().unwrap()
}

fn seeds() -> Vec<Vec<u8>> {
    let (good, mut header) = (GOOD.manifest(), vec![0; HEADER_BYTES]);
    write(&GOOD.sections).read_exact_at(&mut header, 0).unwrap();
    let settings = Manifest { buffers: Vec::new(), traces: Vec::new(), programs: Vec::new(), ..good.clone() };
    let mut parts = vec![
        (HEADER, 0, header),
        (SETTINGS, 0, postcard::to_allocvec(&settings).unwrap()),
        (NOTES, 0, GOOD.sections.notes.clone()),
        (BUFFERS, 0, postcard::to_allocvec(&good.buffers).unwrap()),
    ];
    parts.extend((0..).zip(&good.traces).map(|(at, trace)| (TRACE, at, postcard::to_allocvec(trace).unwrap())));
    parts.extend((0..).zip(&good.programs).map(|(at, code)| (PROGRAM, at, postcard::to_allocvec(code).unwrap())));
    assert!(replay(&write(&GOOD.sections)).and(report(&write(&GOOD.sections))).is_some());
    parts.into_iter().map(|(part, index, bytes)| [&[part, index], &bytes[..]].concat()).collect()
}

fn changed(part: u8, index: usize, bytes: &[u8]) -> Option<File> {
    if part == HEADER {
        let (file, header) = (write(&GOOD.sections), bytes.get(..HEADER_BYTES)?);
        file.write_all_at(&[header, &xxhash_rust::xxh3::xxh3_64(header).to_le_bytes()].concat(), 0).unwrap();
        return Some(file);
    }
    let (mut manifest, mut notes) = (GOOD.manifest().clone(), &GOOD.sections.notes[..]);
    match part {
        SETTINGS => {
            let Manifest { buffers, traces, programs, .. } = manifest;
            manifest = Manifest { buffers, traces, programs, ..postcard::from_bytes(bytes).ok()? };
        }
        BUFFERS => manifest.buffers = postcard::from_bytes(bytes).ok()?,
        TRACE => *manifest.traces.get_mut(index)? = postcard::from_bytes(bytes).ok()?,
        PROGRAM => *manifest.programs.get_mut(index)? = postcard::from_bytes(bytes).ok()?,
        NOTES => notes = bytes,
        _ => return None,
    }
    let sections = Sections { manifest, code: GOOD.sections.code.clone(), vocabulary: Vec::new(), notes: notes.into() };
    // Most are refused, and need not go through a file for that.
    vttc_plan::violations(&sections, GOOD.data().map(|data| data.len() as u64)).ok()?;
    Some(write(&sections))
}

/// `Some` if both jobs end: a greedy one, and one that needs all of the sampler.
fn replay(file: &File) -> Option<()> {
    let plan = vttc_plan::check(Plan::map(file).ok()?).ok()?;
    let mut options = HostOptions::default();
    options.threads = 1;
    let mut engine = Engine::load(Arc::new(plan), Device::Host(options), &mut |_| Ok(())).ok()?;
    let mut job = Job::new(vec![1], 1);
    engine.submit(&job).ok()?;
    (job.max_tokens, job.sampling.temperature, job.sampling.top_p) = (2, 1.0, 0.9);
    (job.sampling.repetition_penalty, job.sampling.top_logprobs) = (1.5, 2);
    _ = engine.submit(&job);
    for _ in 0..STEPS {
        engine.poll().ok()?;
    }
    engine.is_idle().then_some(())
}

fn report(file: &File) -> Option<String> {
    let plan = vttc::Plan::open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
    plan.report().ok().map(|report| report.to_html() + &report.to_string())
}

libfuzzer_sys::fuzz_target!(init: vttc_fuzz::seed("plan", seeds()), |input: &[u8]| {
    if let [part, index, bytes @ ..] = input
        && let Some(file) = changed(*part, usize::from(*index), bytes)
    {
        if *part != NOTES {
            replay(&file);
        }
        if *part != PROGRAM {
            report(&file);
        }
    }
});
