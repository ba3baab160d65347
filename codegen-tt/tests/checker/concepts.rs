//! What the format can say beyond what the compiler makes: other pages, narrower extents, and weights that data chooses.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use vttc_emulator::Emulator;
use vttc_plan::mailbox::port;
use vttc_plan::{Access, BufferId, Choice, Extent, Home, Kind, Manifest, Mode, Plan, PlanWriter, Segment, Word, Work};
use vttc_runtime::{Device, Engine, Error, HostOptions, Job, Pause, Token};

use crate::rules::{command, refused};

static GOOD: LazyLock<Plan> = LazyLock::new(|| {
    let (model, compiled) = crate::hybrid();
    let file = compiled.write(tempfile::tempfile().unwrap(), &|name, rows| model.rows(name, rows), &|_| Ok(()));
    Plan::map(&file.unwrap()).unwrap()
});

fn load(change: fn(&mut Manifest), device: Device) -> Result<Engine, Error> {
    let mut sections = GOOD.sections.clone();
    change(&mut sections.manifest);
    let mut writer = PlanWriter::new(tempfile::tempfile().unwrap(), &sections).unwrap();
    writer.write_all(GOOD.data().unwrap()).unwrap();
    let plan = vttc_plan::check(Plan::map(&writer.finish().unwrap()).unwrap()).unwrap();
    Engine::load(Arc::new(plan), device, &mut |_| Ok(()))
}

/// Runs a job on the host with these words at the start of the page table. Also tells which of the two pages of a KV
/// cache it has written to.
fn run(change: fn(&mut Manifest), words: &[u32]) -> (Vec<Token>, [bool; 2]) {
    let mut engine = load(change, Device::Host(HostOptions::default())).unwrap();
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
    let (given, swapped) = (run(|_| (), &[]), run(|_| (), &[1, 0]));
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
    let error = load(skip_a_band, Device::Host(HostOptions::default())).unwrap().generate(&Job::new(vec![1], 1));
    assert!(error.unwrap_err().to_string().contains("reaches outside token_embd.weight"));
}

const PAIR: [&str; 2] = ["blk.0.ffn_gate", "blk.0.ffn_up"];

/// Makes the weights of two products, which follow each other in every stream, the alternatives of one buffer. The
/// words after the page table's two entries choose for them.
fn choose_weights(manifest: &mut Manifest) {
    let [both, spare] = PAIR.map(|name| command(manifest, name).operands[1].buffer);
    let (first, pages) = (manifest.buffer(both).clone(), manifest.ports[port::PAGES]);
    let choice = |index: usize| Choice { by: Word { buffer: pages, offset: 8 + 4 * index as u32 }, alternatives: 2 };
    let Home::Streams { first_core, .. } = first.home else { panic!("a product's weights are streamed") };
    for (core, (_, offset, bytes)) in (first_core..).zip(GOOD.manifest().ranges(&first)) {
        let segments = &mut manifest.streams[core as usize % 4].segments;
        let (body, after) = (segments[0], offset + 2 * bytes);
        let chosen = |index| Segment { offset, bytes, choice: Some(choice(index)) };
        let before = Segment { bytes: offset - body.offset, ..body };
        let after = Segment { offset: after, bytes: body.offset + body.bytes - after, choice: None };
        segments.splice(0..1, [before, chosen(0), chosen(1), after]);
    }
    // A wide product has no choice, so those two do nothing. No prompt here is long enough for them.
    manifest.programs.push(Default::default());
    for command in manifest.traces[3].phases[0].commands.iter_mut().filter(|it| PAIR.contains(&it.name.as_str())) {
        command.work = Work::Lanes(manifest.programs.len() as u32 - 1);
        command.operands.remove(1);
    }
    for trace in &mut manifest.traces[1..3] {
        (trace.phases[0].segments, trace.phases[1].segments) = (0..4, 4..5);
        for command in &mut trace.phases[0].commands {
            let index = PAIR.iter().position(|name| *name == command.name);
            let (Some(index), Work::Product(product)) = (index, &mut command.work) else { continue };
            product.choice = Some(choice(index));
            (command.operands[1].buffer, command.operands[1].extent.rows) = (both, 2);
            command.operands.push(Access { buffer: pages, mode: Mode::Read, extent: Extent::leading(1) });
        }
    }
    manifest.traces[3].phases[1].segments = 4..5;
    manifest.buffers[both.0 as usize].records *= 2;
    // Nothing uses it any more, and activations may overlap.
    manifest.buffers[spare.0 as usize] =
        manifest.buffers.iter().find(|it| it.kind == Kind::Activation).unwrap().clone();
}

#[test]
fn data_chooses_among_weights_and_cannot_leave_them() {
    let expected = run(|_| (), &[]).0;
    assert_eq!(run(choose_weights, &[0, 1, 0, 1]).0, expected);
    assert_eq!(run(choose_weights, &[0, 1, 0, u32::MAX]).0, expected);
    assert_ne!(run(choose_weights, &[0, 1, 1, 0]).0, expected);

    let error = load(choose_weights, Device::Chip(Box::new(Emulator::new(Default::default())))).err().unwrap();
    assert!(error.to_string().contains("more than one range of a bank"), "{error}");
}

#[test]
fn a_chosen_segment_must_match_its_product() {
    fn chosen(manifest: &mut Manifest) -> &mut Segment {
        choose_weights(manifest);
        &mut manifest.streams[0].segments[1]
    }
    refused("is not next in the streams", |m| chosen(m).choice = None);
    refused("is not next in the streams", |m| chosen(m).choice.as_mut().unwrap().alternatives = 3);
    refused("is not next in the streams", |m| chosen(m).choice.as_mut().unwrap().by.offset = 0);
    refused("is not next in the streams", |m| chosen(m).bytes *= 2);
    refused("a word that it does not read", |m| (choose_weights(m), command(m, PAIR[0]).operands.pop()));
    refused("extents that its product touches", |m| {
        choose_weights(m);
        let Work::Product(product) = &mut command(m, PAIR[0]).work else { panic!("it is not a product") };
        product.choice.as_mut().unwrap().alternatives = 3;
    });
}
