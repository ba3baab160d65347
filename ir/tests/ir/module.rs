//! Named outputs, and graphs that work together.

use vttc_ir::reference::{Planes, outputs};
use vttc_ir::{Module, verify_module};

use crate::support::Tensors;

const MODULE: &str = include_str!("module.txt");

#[test]
fn it_prints_as_it_was_parsed() {
    let module: Module = MODULE.parse().unwrap();
    verify_module(&module).unwrap();
    assert_eq!(module.to_string(), MODULE);
}

#[test]
fn one_graph_takes_the_output_of_another() {
    let module: Module = MODULE.parse().unwrap();
    let weights = Tensors([("table".into(), vec![1.0, 2.0, 3.0, 4.0])].into());
    let main = outputs(module.main(), &weights, &[&[1]], &Planes::new()).unwrap();
    assert_eq!(main, [("hidden".into(), vec![3.0, 4.0]), ("logits".into(), vec![11.0, 25.0])].into());
    let (_, draft) = module.graphs().last().unwrap();
    assert_eq!(outputs(draft, &weights, &[&[1]], &main).unwrap()["logits"], [110.0, 250.0]);
    let error = outputs(draft, &weights, &[&[1, 1]], &main).unwrap_err();
    assert!(error.to_string().ends_with("the input \"hidden\" needs 4 values"));
}

#[test]
fn the_verifier_names_the_graph_at_fault() {
    for (right, wrong, problem) in [
        ("output hidden = v2\n", "", "draft: no graph has the output \"hidden\" of the type f32[2]"),
        ("output logits = v3\n", "", "main: it has no logits"),
        ("logits = v3", "logits = v2", "main: v2 \"embedding\": it is the logits, which only the sampler may read"),
        ("hidden = v2", "hidden = v1", "it is the output \"hidden\" and must be a plane"),
        ("hidden = v2", "logits = v3", "the output's name \"logits\" must be a word that no other has"),
        ("graph draft", "graph main", "main: a graph's name must be a word that no other has"),
        ("F32 rows=2 columns=2 : F32", "F16 rows=2 columns=2 : F16", "\"table\" is F32[2x2], but F16[2x2] in main"),
    ] {
        let error = verify_module(&MODULE.replacen(right, wrong, 1).parse().unwrap()).unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
    }
}
