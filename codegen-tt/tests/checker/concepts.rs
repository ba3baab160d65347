//! What the format can say beyond what the compiler makes: other pages and narrower extents.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use vttc_plan::mailbox::port;
use vttc_plan::{BufferId, Kind, Manifest, Plan, PlanWriter};
use vttc_runtime::{Device, Engine, HostOptions, Job, Pause, Token};

use crate::rules::command;

static GOOD: LazyLock<Plan> = LazyLock::new(|| {
    let (model, compiled) = crate::hybrid();
    let file = compiled.write(tempfile::tempfile().unwrap(), &|name, rows| model.rows(name, rows), &|_| Ok(()));
    Plan::map(&file.unwrap()).unwrap()
});

fn load(change: fn(&mut Manifest)) -> Engine {
    let mut sections = GOOD.sections.clone();
    change(&mut sections.manifest);
    let mut writer = PlanWriter::new(tempfile::tempfile().unwrap(), &sections).unwrap();
    writer.write_all(GOOD.data().unwrap()).unwrap();
    let plan = vttc_plan::check(Plan::map(&writer.finish().unwrap()).unwrap()).unwrap();
    Engine::load(Arc::new(plan), Device::Host(HostOptions::default()), &mut |_| Ok(())).unwrap()
}

/// Runs a job on the host with these words at the start of the page table. Also tells which of the two pages of a KV
/// cache it has written to.
fn run(words: &[u32]) -> (Vec<Token>, [bool; 2]) {
    let mut engine = load(|_| ());
    let manifest = GOOD.manifest();
    let (cache, buffer) = (0..).map(BufferId).zip(&manifest.buffers).find(|(_, it)| it.kind == Kind::KvCache).unwrap();
    let (mut tokens, mut is_used) = (Vec::new(), [false; 2]);
    let mut inspect = |pause: &mut Pause| {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        is_used = [0, buffer.records / 2].map(|record| pause.read(cache, record).unwrap().iter().any(|&it| it != 0));
        pause.write(manifest.ports[port::PAGES], 0, &bytes)
    };
    engine.set_eager(true);
    engine.submit(&Job::new(vec![1, 2, 3], 3)).unwrap();
    while !engine.is_idle() {
        tokens.extend(engine.poll_inspecting(&mut inspect).unwrap().into_iter().filter_map(|update| update.token));
    }
    (tokens, is_used)
}

#[test]
fn the_host_decides_which_page_a_slot_has() {
    let (given, swapped) = (run(&[]), run(&[1, 0]));
    assert_eq!((given.1, swapped.1), ([true, false], [false, true]));
    assert_eq!(given.0, swapped.0);
}

#[test]
fn the_host_holds_a_command_to_its_extent() {
    // The tokens are all in the table's first band.
    let skip_a_band = |manifest: &mut Manifest| {
        let table = &mut command(manifest, "token_embd").operands[2].extent;
        (table.first, table.count) = (1, table.count - 1);
    };
    let error = load(skip_a_band).generate(&Job::new(vec![1], 1));
    assert!(error.unwrap_err().to_string().contains("reaches outside token_embd.weight"));
}
