//! The checker refuses a product of experts that some choice could lead outside its buffers.

use vttc_codegen_tt::{Context, Options};
use vttc_plan::experts::{ExpertProduct, Mixture};
use vttc_plan::{Command, Manifest, Work};
use vttc_testkit::Config;

fn find<'m>(manifest: &'m mut Manifest, trace: usize, name: &str) -> &'m mut Command {
    manifest.traces[trace].phases[0].commands.iter_mut().find(|command| command.name == name).unwrap()
}

#[test]
fn each_size_that_a_choice_is_cut_down_to_must_fit_its_buffer() {
    let config = Config { blocks: 1, ..Config::preset("qwen3moe-q4_k_m") };
    let options = Options { cores: 4, context: Context::Positions(64), ..Options::default() };
    let good = crate::compile(&config.gguf(), &options).1.unwrap().sections;
    type Corrupt = fn(&mut ExpertProduct, &mut Command);
    let faults: [(&str, Corrupt); 11] = [
        ("room for every choice", |op, _| op.mixture.experts += 1),
        ("room for every choice", |op, _| op.mixture.chosen += 1),
        ("room for every choice", |_, command| command.operands[ExpertProduct::WEIGHTS].extent.count -= 1),
        ("room for every choice", |_, command| command.operands[ExpertProduct::X].extent.rows -= 1),
        ("room for every choice", |_, command| command.operands[ExpertProduct::RESULT].extent.rows -= 1),
        ("room for every choice", |op, _| op.product.addend = vttc_plan::Addend::Vector),
        ("unknown kind", |op, _| op.mixture.experts = 0),
        ("unknown kind", |op, _| op.bands = u32::MAX),
        ("unknown kind", |op, _| op.product.legs = u32::MAX),
        ("unknown kind", |op, _| (op.product.tokens, op.mixture.group_size) = (96, 96)),
        ("unknown kind", |op, _| op.mixture.rows = u32::MAX),
    ];
    let early: (&str, Corrupt) = ("before they are ready", |op, _| op.starts_early = true);
    for (trace, (words, corrupt)) in faults.into_iter().flat_map(|fault| [(1, fault), (2, fault)]).chain([(1, early)]) {
        let mut sections = good.clone();
        let command = find(&mut sections.manifest, trace, "blk.0.ffn_gate_exps");
        let Work::ExpertProduct(mut op) = command.work else { panic!("it is no product of experts") };
        corrupt(&mut op, command);
        command.work = Work::ExpertProduct(op);
        let found = vttc_plan::violations(&sections, None).expect_err(words).to_string();
        assert!(found.contains(words), "{found}");
    }
}

#[test]
fn no_table_names_what_is_not_there() {
    let mut random = vttc_testkit::Random::new(1);
    for (rows, group_size) in [(1, 1), (32, 32), (500, 16)] {
        let mixture = Mixture { experts: 5, chosen: 3, rows, group_size };
        let word = |_| (random.bits() as u32 >> random.below(32)).to_le_bytes();
        let groups = mixture.groups(&(0..mixture.steering_bytes() / 4).flat_map(word).collect::<Vec<u8>>());
        assert!((1..=mixture.most_groups() as usize).contains(&groups.len()));
        for (expert, choices) in groups {
            assert!(expert < 5 && choices.len() <= group_size as usize && choices.iter().all(|&it| it < 3 * rows));
        }
    }
}

#[test]
fn bunches_and_wide_products_cannot_both_have_the_top_of_l1() {
    let config = Config { blocks: 1, ..Config::preset("qwen3moe-q4_k_m") };
    let options = Options { cores: 4, context: Context::Positions(64), ..Options::default() };
    let mut sections = crate::compile(&config.gguf(), &options).1.unwrap().sections;
    let commands = &mut sections.manifest.traces.last_mut().unwrap().phases[0].commands;
    let wide = commands.iter().rfind(|command| matches!(command.work, Work::WideProduct(_))).unwrap().clone();
    let experts = commands.iter().position(|command| matches!(command.work, Work::ExpertProduct(_))).unwrap();
    commands.insert(experts, Command { barrier: false, ..wide });
    let found = vttc_plan::violations(&sections, None).unwrap_err().to_string();
    assert!(found.contains("blk.0.ffn_gate_exps shares its stage with a wide product"), "{found}");
}
