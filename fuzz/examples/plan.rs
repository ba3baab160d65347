//! An input replaces one part of a good plan, and the checksums are redone. Its first byte names the plan and the kind
//! of part, and its second says which of that kind. A plan that is accepted is reported on, replayed on the host and
//! upgraded, which may fail but must not panic or hang.
#![no_main]

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use postcard::{from_bytes, to_allocvec};
use vttc_codegen_tt::{Options, Pool, Upgrade};
use vttc_ir::CacheType;
use vttc_plan::{Manifest, Plan, Sections};
use vttc_runtime::Job;
use xxhash_rust::xxh3::xxh3_64;

const HEADER: u8 = 0;
const NOTES: u8 = 1;
/// A stretch of the manifest as it is stored, which is how format 1 is reached.
const STRETCH: u8 = 2;
/// The manifest without its buffers, traces and programs. Small parts keep the mutations on target.
const SETTINGS: u8 = 3;
const BUFFERS: u8 = 4;
const TRACE: u8 = 5;
const PROGRAM: u8 = 6;
const KINDS: u8 = 8;

const STRETCH_BYTES: usize = 2048;
/// Without its checksum.
const HEADER_BYTES: usize = 136;
/// Where the header gives these sections' offset, length and checksum.
const MANIFEST_ENTRY: usize = 16;
const NOTES_ENTRY: usize = 88;
/// More than the two jobs need.
const STEPS: usize = 16;

const FORMAT_1: [&[u8]; 2] =
    [include_bytes!("../../tests/data/plans/v1.plan"), include_bytes!("../../tests/data/plans/v1-delta.plan")];

/// Each file, and the plan in it.
static GOOD: LazyLock<Vec<(Vec<u8>, Plan)>> = LazyLock::new(|| {
    let usual = vttc_fuzz::options();
    let current = [
        ("qwen35moe-q4_k_m", Options { chips: 2, drafts: 2, ..usual }),
        ("llama-f32", Options { chips: 4, drafts: 2, cache: Some(CacheType::F16), pool: Pool::OneContext, ..usual }),
        ("gpt-oss-f32", Options { cache: Some(CacheType::Q8_0), ..usual }),
        ("nemotron-f32", Options { cache: Some(CacheType::Bf16), ..usual }),
        ("deepseek2-f32", Options { cache: Some(CacheType::F32), ..usual }),
    ];
    let files =
        current.map(|(preset, options)| vttc_fuzz::plan_bytes(&vttc_fuzz::open(&vttc_fuzz::tiny(preset)), &options));
    let with_plan = |file: Vec<u8>| (file.clone(), Plan::map(&vttc_fuzz::file_of(&file)).unwrap());
    files.into_iter().chain(FORMAT_1.map(Vec::from)).map(with_plan).collect()
});

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (which, (file, plan)) in (0..).zip(&*GOOD) {
        let mut add = |kind: u8, parts: Vec<Vec<u8>>| {
            seeds.extend((0..=u8::MAX).zip(parts).map(|(at, part)| [vec![which * KINDS + kind, at], part].concat()));
        };
        assert!(replay(&vttc_fuzz::file_of(file)).and(report(&vttc_fuzz::file_of(file))).is_some());
        add(HEADER, vec![file[..HEADER_BYTES].into()]);
        add(NOTES, vec![plan.sections.notes.clone()]);
        if plan.version() == 1 {
            add(STRETCH, file[section(file, MANIFEST_ENTRY)].chunks(STRETCH_BYTES).map(Vec::from).collect());
            continue;
        }
        let good = plan.manifest();
        let settings = Manifest { buffers: Vec::new(), traces: Vec::new(), programs: Vec::new(), ..good.clone() };
        add(SETTINGS, vec![to_allocvec(&settings).unwrap()]);
        add(BUFFERS, vec![to_allocvec(&good.buffers).unwrap()]);
        add(TRACE, good.traces.iter().map(|trace| to_allocvec(trace).unwrap()).collect());
        add(PROGRAM, good.programs.iter().map(|program| to_allocvec(program).unwrap()).collect());
    }
    seeds
}

fn section(file: &[u8], entry: usize) -> Range<usize> {
    let [offset, bytes] = [entry, entry + 8].map(|at| usize::from_le_bytes(*file[at..].first_chunk().unwrap()));
    offset..offset + bytes
}

fn with_header(file: &[u8], header: &[u8], appended: &[u8]) -> File {
    vttc_fuzz::file_of(&[header, &xxh3_64(header).to_le_bytes(), &file[HEADER_BYTES + 8..], appended].concat())
}

fn with_section(file: &[u8], entry: usize, bytes: &[u8]) -> File {
    let mut header = file[..HEADER_BYTES].to_vec();
    let fields = [file.len() as u64, bytes.len() as u64, xxh3_64(bytes)].map(u64::to_le_bytes);
    header[entry..][..24].copy_from_slice(fields.as_flattened());
    with_header(file, &header, bytes)
}

fn changed((file, good): &(Vec<u8>, Plan), kind: u8, index: usize, bytes: &[u8]) -> Option<File> {
    match kind {
        HEADER => Some(with_header(file, bytes.get(..HEADER_BYTES)?, &[])),
        NOTES => Some(with_section(file, NOTES_ENTRY, bytes)),
        STRETCH => {
            let mut stretches: Vec<_> = file[section(file, MANIFEST_ENTRY)].chunks(STRETCH_BYTES).collect();
            *stretches.get_mut(index)? = bytes;
            Some(with_section(file, MANIFEST_ENTRY, &stretches.concat()))
        }
        _ => {
            let sections =
                Sections { manifest: changed_manifest(good.manifest(), kind, index, bytes)?, ..good.sections.clone() };
            // Most are refused, and need not go through a file for that.
            vttc_plan::violations(&sections, good.data().map(|data| data.len() as u64)).ok()?;
            Some(with_section(file, MANIFEST_ENTRY, &to_allocvec(&sections.manifest).unwrap()))
        }
    }
}

/// Decodes before it copies, since most inputs end there.
fn changed_manifest(good: &Manifest, kind: u8, index: usize, bytes: &[u8]) -> Option<Manifest> {
    fn with<T: Clone>(items: &[T], index: usize, item: T) -> Option<Vec<T>> {
        Some([items.get(..index)?, &[item], items.get(index + 1..)?].concat())
    }
    Some(match kind {
        SETTINGS => {
            let (settings, Manifest { buffers, traces, programs, .. }) = (from_bytes(bytes).ok()?, good.clone());
            Manifest { buffers, traces, programs, ..settings }
        }
        BUFFERS => Manifest { buffers: from_bytes(bytes).ok()?, ..good.clone() },
        TRACE => Manifest { traces: with(&good.traces, index, from_bytes(bytes).ok()?)?, ..good.clone() },
        PROGRAM => Manifest { programs: with(&good.programs, index, from_bytes(bytes).ok()?)?, ..good.clone() },
        _ => return None,
    })
}

/// `Some` if both jobs end: a greedy one, and one that needs all of the sampler.
fn replay(file: &File) -> Option<()> {
    let (_, mut engine) = vttc_fuzz::load(file)?;
    let mut job = Job::new(vec![1, 1], 2);
    engine.submit(&job).ok()?;
    (job.sampling.temperature, job.sampling.top_p) = (1.0, 0.9);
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

fn upgrade(file: &File) -> Option<()> {
    let plan = vttc_plan::check(Plan::map(file).ok()?).ok()?;
    let upgrade = Upgrade::new(&plan).ok().filter(|upgrade| upgrade.compiled.notes.memory.fits())?;
    upgrade.write(std::io::empty(), &|_| Ok(())).ok().map(drop)
}

vttc_fuzz::mutate_json!("codegen-tt/src/notes.rs", "ir/src/text");

libfuzzer_sys::fuzz_target!(init: vttc_fuzz::seed("plan", seeds()), |input: &[u8]| {
    let [first, index, bytes @ ..] = input else { return };
    let (good, kind) = (GOOD.get(usize::from(first / KINDS)), first % KINDS);
    let Some(file) = good.and_then(|good| changed(good, kind, usize::from(*index), bytes)) else { return };
    if kind != NOTES {
        replay(&file);
    }
    if kind != PROGRAM {
        report(&file);
    }
    if [NOTES, STRETCH, SETTINGS, BUFFERS].contains(&kind) {
        vttc_fuzz::now_and_then(|| _ = upgrade(&file));
    }
});
