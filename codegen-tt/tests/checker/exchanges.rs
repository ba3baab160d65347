//! The rules for a plan of several chips.

use std::sync::LazyLock;

use vttc_plan::exchange::{Exchange, Form, Gathering};
use vttc_plan::mailbox::port;
use vttc_plan::{Access, Command, Manifest, Mode, RowSet, RowSetId, Word, Work};

use crate::rules::{self, Good, command};

static GOOD: LazyLock<Good> = LazyLock::new(|| Good::of(crate::hybrid_on(2).1));

/// The first in the decode trace that gathers f32 values.
fn exchange(manifest: &mut Manifest) -> &mut Command {
    let gathers = |command: &&mut Command| {
        matches!(command.work, Work::Exchange(Exchange::Rows(Gathering { form: Form::Planes { .. }, .. })))
    };
    manifest.traces[1].phases[0].commands.iter_mut().find(gathers).unwrap()
}

fn gathering(manifest: &mut Manifest) -> &mut Gathering {
    let Work::Exchange(Exchange::Rows(gathering)) = &mut exchange(manifest).work else { unreachable!() };
    gathering
}

#[test]
fn the_chips_must_agree_on_each_step() {
    assert_eq!(GOOD.violations(|_| ()), [""; 0]);
    GOOD.refused("does not hand each step", |m| m.traces[0].phases[0].commands.pop());
    GOOD.refused("changes the step", |m| {
        let operands = &mut command(m, "blk.0.attn_norm").operands;
        operands.push(Access { mode: Mode::Update, ..operands[0] });
    });
    GOOD.refused("may differ on the set of rows", |m| {
        let count = Word { buffer: m.ports[port::PAGES], offset: 0 };
        m.row_sets.push(RowSet { count, members: None, ..m.row_sets[0].clone() });
    });
    GOOD.refused("there is no other chip", |m| m.chips = 1);
    GOOD.refused("asks for 3 chips", |m| m.chips = 3);
    rules::refused("does not hand each step", |m| m.chips = 2);
}

#[test]
fn an_exchange_must_fill_its_result() {
    let refused = |corrupt: fn(&mut Manifest)| GOOD.refused("does not fill its result", corrupt);
    refused(|m| gathering(m).width *= 2);
    refused(|m| gathering(m).share /= 2);
    refused(|m| gathering(m).run = 8);
    refused(|m| gathering(m).run = 0);
    refused(|m| gathering(m).rows = RowSetId(200));
    refused(|m| gathering(m).form = Form::Planes { choices: 2 });
    refused(|m| gathering(m).form = Form::Panels(2));
    refused(|m| exchange(m).operands[Gathering::RESULT].mode = Mode::Read);
    refused(|m| exchange(m).operands.truncate(Gathering::X));
    refused(|m| {
        let operands = &mut exchange(m).operands;
        operands.push(operands[Gathering::RESULT]);
    });
    GOOD.refused("the cores that carry messages", |m| exchange(m).items -= 1);
}

#[test]
fn an_exchange_needs_a_barrier_on_both_sides() {
    for after in [0, 1] {
        let found = GOOD.violations(|manifest| {
            let name = exchange(manifest).name.clone();
            let body = &mut manifest.traces[1].phases[0].commands;
            let at = body.iter().position(|command| command.name == name).unwrap();
            body[at + after - 1].barrier = false;
        });
        assert!(found.iter().any(|violation| violation.contains("does not find")), "{found:#?}");
    }
}

#[test]
fn a_stage_has_only_one_exchange() {
    GOOD.refused("has 2 exchanges", |manifest| {
        let twin = Command { barrier: false, ..exchange(manifest).clone() };
        let body = &mut manifest.traces[1].phases[0].commands;
        body.insert(body.iter().position(|command| command.name == twin.name).unwrap(), twin);
    });
}
