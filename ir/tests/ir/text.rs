//! The text form and the verifier.

use vttc_ir::{Error, Graph, Op, verify};

use crate::support::Random;

pub const EVERY_OP: &str = include_str!("every-op.txt");

#[test]
fn every_op_prints_as_it_was_parsed() {
    let graph: Graph = format!("# a comment\n\n{EVERY_OP}").parse().unwrap();
    verify(&graph).unwrap();
    assert_eq!(graph.to_string(), EVERY_OP);
}

#[test]
fn the_words_of_format_1_give_the_same_ops() {
    assert_eq!(include_str!("format-1.txt").parse::<Graph>().unwrap().to_string(), EVERY_OP);
}

#[test]
fn a_name_may_hold_any_character() {
    let mut graph = Graph::default();
    let wide = ['\u{301}', '\u{2028}', '\u{10ffff}', '字'];
    for name in [String::new(), " \\\" : (".into(), ('\0'..='\u{ff}').chain(wide).collect()] {
        graph.add(Op::Token, name, &[]).unwrap();
    }
    assert_eq!(graph.to_string().parse(), Ok(graph));
}

#[test]
fn syntax_errors_name_the_line() {
    let lines = [
        r#"v2 = token() : token "a""#,
        r#"v1 = silu(v1) : f32[4] "a""#,
        r#"v1 = relu(v0) : f32[4] "a""#,
        r#"v1 = rms_norm(v0) : f32[4] "a""#,
        r#"v1 = rms_norm(v0) epsilon=small : f32[4] "a""#,
        r#"v1 = rms_norm(v0) epsilon=1 epsilon=2 : f32[4] "a""#,
        r#"v1 = elementwise(v0) expression=add(x0) : f32[4] "a""#,
        r#"v1 = elementwise(v0) expression=mul(x0,inf) : f32[4] "a""#,
        "output logits = v1",
        r#"v1 = silu(v0) : f64[4] "a""#,
        r#"v1 = silu(v0) f32[4] "a""#,
        r#"v1 = silu(v0) : f32[4] "a"#,
        r#"v1 = silu(v0) : f32[4] "\u{d800}""#,
    ];
    let errors = lines.map(|line| format!("v0 = token() : token \"\"\n\n{line}").parse::<Graph>().unwrap_err());
    insta::assert_snapshot!(errors.map(|error| error.to_string()).join("\n"));
}

#[test]
fn the_verifier_lists_every_violation() {
    let faults = [
        ("rows=50 columns=32", "rows=50 columns=33"),
        ("\"narrow\"", "\"taps\""),
        ("(v7, v2) epsilon=1e-6", "(v7, v2) epsilon=NaN"),
        ("elementwise(v11, v12)", "elementwise(v11)"),
        ("(v13, v2)", "(v13, v3)"),
        ("start=16", "start=17"),
        ("rotary=8", "rotary=18"),
        ("store=bf16", "store=q8_0"),
        ("kv_heads=2", "kv_heads=3"),
        ("key_heads=2", "key_heads=18446744073709551615"),
        ("exact[64]", "f32[64]"),
        ("product(v27, v28) : f32[50]", "product(v25, v28) : exact[50]"),
    ];
    let text = faults.iter().fold(EVERY_OP.to_owned(), |text, (right, wrong)| text.replace(right, wrong));
    insta::assert_snapshot!(verify(&text.parse().unwrap()).unwrap_err());
    assert_eq!(verify(&Graph::default()), Err(Error::Empty));
}

#[test]
fn no_damage_makes_the_parser_or_the_verifier_panic() {
    let words: Vec<&str> = EVERY_OP.split_inclusive(|character: char| !character.is_alphanumeric()).collect();
    let absurd = ["0", "1", "268435456", "9223372036854775808", "18446744073709551615", "-1", "inf", "é", "\\u{", "v1"];
    let mut random = Random(1);
    let (mut parsed, mut refused) = (0, 0);
    for _ in 0..6000 {
        let mut damaged: Vec<String> = words.iter().map(|&word| word.into()).collect();
        for _ in 0..=random.below(2) {
            let word = &mut damaged[random.below(words.len())];
            let separator = word.pop().unwrap();
            let choices = if random.below(4) == 0 { &words[..] } else { &absurd[..] };
            *word = format!("{}{separator}", choices[random.below(choices.len())]);
        }
        if let Ok(graph) = damaged.concat().parse::<Graph>() {
            assert_eq!(graph.to_string().parse().as_ref(), Ok(&graph));
            parsed += 1;
            refused += usize::from(verify(&graph).is_err());
        }
    }
    assert!(refused > 100 && parsed > refused, "the damage should reach the verifier: {refused} of {parsed}");
}
