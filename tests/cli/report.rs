//! `vttc report`

use std::fs;

use serde_json::{Value, json};
use vttc_testkit::{Config, Tensor};

use crate::files::{assert_refused, listing, small};
use crate::support::Sandbox;

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a size"))
}

fn sum(object: &Value, fields: &[&str]) -> u64 {
    fields.iter().map(|field| number(&object[field])).sum()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

struct Entry<'a> {
    space: &'a str,
    bytes: std::ops::Range<u64>,
    trace: Option<&'a str>,
    steps: std::ops::Range<u64>,
}

fn entry(buffer: &Value) -> Entry<'_> {
    Entry {
        space: buffer["space"].as_str().unwrap(),
        bytes: number(&buffer["offset"])..sum(buffer, &["offset", "size"]),
        trace: buffer["trace"].as_str(),
        steps: number(&buffer["first"])..number(&buffer["last"]) + 1,
    }
}

fn assert_consistent(report: &Value) {
    const PARTS: [&str; 6] = ["weights", "kv_cache", "state", "activations", "tables", "padding"];
    let (dram, banks, buffers) = (&report["dram"], list(&report["banks"]), list(&report["buffers"]));
    assert_eq!(number(&dram["total"]), sum(dram, &PARTS));
    assert_eq!(number(&dram["total"]), banks.iter().map(|bank| number(&bank["total"])).sum::<u64>());
    for (kind, field) in [("weight", "weights"), ("kv_cache", "kv_cache"), ("state", "state")] {
        let listed = buffers.iter().filter(|buffer| buffer["kind"] == kind).map(|buffer| number(&buffer["size"]));
        let by_layer = list(&report["layers"]).iter().map(|layer| number(&layer[field]));
        assert_eq!(listed.sum::<u64>(), number(&dram[field]), "{kind}");
        assert!(kind == "state" || by_layer.sum::<u64>() == number(&dram[field]), "{kind}");
    }

    let entries: Vec<Entry> = buffers.iter().map(entry).collect();
    let steps = entries.iter().map(|entry| entry.steps.end).max().unwrap();
    let meet = |a: &std::ops::Range<u64>, b: &std::ops::Range<u64>| a.start < b.end && b.start < a.end;
    let mut shared = 0;
    for (index, a) in entries.iter().enumerate() {
        let limit = match a.space.strip_prefix("dram:") {
            Some(bank) => &banks[bank.parse::<usize>().unwrap()]["total"],
            None => &report[a.space]["capacity"],
        };
        assert!(!a.bytes.is_empty() && a.bytes.end <= number(limit), "{}", buffers[index]);
        assert!(a.trace.is_some() || a.steps == (0..steps), "{}", buffers[index]);
        for b in entries[..index].iter().filter(|b| meet(&a.bytes, &b.bytes) && a.space == b.space) {
            let together = a.trace.zip(b.trace).is_none_or(|(a, b)| a == b) && meet(&a.steps, &b.steps);
            assert!(!together, "{} overlaps another", buffers[index]);
            shared += 1;
        }
    }
    assert!(shared > 0, "no memory is used twice");
}

#[test]
fn the_figures_add_up_and_nothing_live_overlaps() {
    let sandbox = Sandbox::with_preset("qwen35-q4_k_m");
    for options in ["", "--target p100 --cores 7 --batch 3 --kv q8_0", "--cores 1 --precision exact --ctx 100"] {
        assert_consistent(&sandbox.json(&format!("report model.gguf {options}")));
    }
}

#[test]
fn the_figures_follow_from_the_model() {
    let config = Config::preset("qwen35-q4_k_m");
    let sandbox = Sandbox::with_model(&config);
    let report = sandbox.json("report model.gguf --draft none --ctx 1024 --batch 2");
    let (draft, used): (Vec<Tensor>, Vec<Tensor>) =
        config.gguf().tensors.into_iter().partition(|tensor| tensor.name.starts_with("blk.4."));
    let bytes = |tensors: &[Tensor]| tensors.iter().map(|tensor| tensor.data.len()).sum::<usize>();
    assert_eq!(report["weights"]["in_file"], bytes(&used));
    assert_eq!(report["weights"]["as_bf16"], used.iter().map(|t| 2 * t.shape.iter().product::<usize>()).sum::<usize>());
    assert_eq!((list(&report["skipped"]).len(), number(&report["skipped_bytes"])), (draft.len(), bytes(&draft) as u64));

    // Two of the four blocks keep keys and values, in two bytes and in one, each with an f32 for a head.
    let per_position = 2 * config.kv_heads * (3 * config.head_dim + 8);
    assert_eq!(report["per_slot"]["kv_cache_per_position"], per_position);
    assert_eq!(report["dram"]["kv_cache"], 2 * 1024 * per_position);
    let alone = sandbox.json("report model.gguf --draft none --ctx 1024");
    let kept = |report: &Value| sum(&report["dram"], &["kv_cache", "state"]);
    assert_eq!(report["per_slot"]["total"], kept(&report) - kept(&alone));

    let text = sandbox.ok("report model.gguf --draft none --ctx 1024 --batch 2");
    let total = format!("{} bytes", report["dram"]["total"]);
    for words in
        ["It fits", &total, "34.23 GB", "bank 7", "1536.0 KiB", "keep-quant saves", "blk.4.ffn_up.weight", "estimated"]
    {
        assert!(text.contains(words), "no {words:?} in:\n{text}");
    }
    let [low, high] = ["pessimistic_decode_tokens_per_s", "decode_tokens_per_s"]
        .map(|name| report["estimate"][name].as_f64().unwrap());
    assert!(
        text.contains(&format!("{low:.1} to {high:.1} tokens/s")) && (low / high * 512.0).round() == 460.0,
        "{text}"
    );
    assert!(list(&report["planes"]).iter().all(|plane| text.contains(plane["reason"].as_str().unwrap())));
}

#[test]
fn a_plan_reports_what_its_model_does() {
    let sandbox = Sandbox::with_model(&small("qwen35-f32"));
    sandbox.ok("compile model.gguf -o plan.bin --batch 2");
    assert!(sandbox.json("report plan.bin") == sandbox.json("report model.gguf --batch 2"));
    assert_refused(&sandbox.output("report plan.bin --ctx 8"), &["compiled already"]);
}

/// Its cache takes about 195 KiB a position.
fn hungry_model() -> Sandbox {
    let config = Config { blocks: 8, heads: 32, kv_heads: 32, head_dim: 256, context: 1 << 20, ..small("llama-f32") };
    Sandbox::with_model(&config)
}

#[test]
fn a_model_that_does_not_fit_is_reported_but_not_compiled() {
    let sandbox = hungry_model();
    let report = sandbox.json("report model.gguf --ctx 192k");
    let shorter = format!("--ctx {}", report["largest_context"]);
    assert_eq!([&report["fits"], &report["remedies"]], [&json!(false), &json!([shorter, "--kv q8_0", "--chips 2"])]);
    assert!(
        number(&report["dram"]["shortfall"]) >= number(&report["dram"]["total"]) - number(&report["dram"]["capacity"])
    );
    assert_eq!(sandbox.json("report model.gguf --ctx 192k --kv q8_0")["fits"], true);
    let text = sandbox.ok("report model.gguf --ctx 192k");
    assert!(text.contains("It does not fit") && text.contains(&shorter), "{text}");
    assert_refused(
        &sandbox.output("compile model.gguf -o plan.bin --ctx 192k"),
        &["overflow by", &shorter, "--kv q8_0"],
    );
    assert_eq!(listing(&sandbox), ["model.gguf"]);
}

#[test]
fn ctx_max_is_the_largest_that_fits() {
    let sandbox = hungry_model();
    let report = sandbox.json("report model.gguf --ctx max");
    assert_eq!([&report["fits"], &report["context"]], [&json!(true), &report["largest_context"]]);
    let longer = number(&report["context"]) + 1;
    assert_eq!(sandbox.json(&format!("report model.gguf --ctx {longer}"))["fits"], false);
}

/// The page table of so many slots and positions crowds L1, so the largest context gets fewer rows than the default does.
#[test]
fn ctx_max_gives_the_plan_that_its_number_does() {
    let narrow = Config { blocks: 1, heads: 1, kv_heads: 1, head_dim: 32, context: 1 << 22, ..small("llama-f32") };
    let sandbox = Sandbox::with_model(&Config { feed_forward: 8192, ..narrow });
    let report = |context: &str| sandbox.json(&format!("report model.gguf --batch 64 --ctx {context}"));
    let largest = report("max");
    assert_eq!([&largest["fits"], &largest["rows"], &report("4096")["rows"]], [&json!(true), &json!(96), &json!(1056)]);
    assert!(report(&largest["context"].to_string()) == largest);
    assert_eq!(report(&(number(&largest["context"]) + 256).to_string())["fits"], false);
}

/// The verdict of a model that does not fit, after a check that `compile` and the table say the same.
fn refusal(config: &Config, options: &str) -> (String, Value) {
    let sandbox = Sandbox::new();
    config.write_header_only(&sandbox.path("model.gguf")).unwrap();
    let text = sandbox.ok(&format!("report model.gguf {options}"));
    let verdict = text.lines().nth(1).unwrap().strip_prefix("It does not fit: ").unwrap().trim_end_matches('.');
    assert_refused(&sandbox.output(&format!("compile model.gguf -o plan.bin {options}")), &[verdict]);

    let report = sandbox.json(&format!("report model.gguf {options}"));
    let l1 = &report["l1"];
    let data = sum(l1, &["scratch", "control", "activations", "ring", "code_capacity"]);
    let lack = data.saturating_sub(number(&l1["capacity"]));
    assert_eq!(lack, number(&l1["shortfall"]));
    let row = text.lines().find(|line| line.starts_with("  all data ")).unwrap();
    assert_eq!([verdict.contains("for data"), row.contains("too much")], [lack > 0; 2], "{text}");
    assert_eq!(
        verdict.contains("DRAM"),
        list(&report["banks"]).iter().any(|it| number(&it["total"]) > number(&it["capacity"]))
    );
    (verdict.into(), report["remedies"].clone())
}

#[test]
fn a_refusal_names_what_is_short() {
    let (verdict, remedies) = refusal(&Config { blocks: 1, feed_forward: 1 << 17, ..small("llama-f32") }, "");
    assert!(verdict.contains("for activations") && verdict.ends_with("narrower layers"), "{verdict}");
    assert_eq!(remedies, json!([]));

    let heavy = |blocks| Config { blocks, hidden: 16384, feed_forward: 16384, ..small("llama-f32") };
    let (verdict, remedies) = refusal(&heavy(6), "--cores 1");
    assert!(verdict.contains("DRAM in bank") && verdict.contains("for weights"), "{verdict}");
    assert_eq!(remedies, json!(["--cores 120", "--chips 2"]));
}

#[test]
fn the_remedies_undo_the_options_that_were_given() {
    let hungry = Config { blocks: 8, heads: 32, kv_heads: 32, head_dim: 256, context: 1 << 20, ..small("llama-f32") };
    let (verdict, _) = refusal(&hungry, "--ctx 96k --kv f32");
    assert!(verdict.contains("for the KV cache") && verdict.contains("--kv q8_0, or without --kv,"), "{verdict}");

    // The layers are too wide for the precision, and the weights too large for one core's bank.
    let both = Config { blocks: 6, hidden: 4096, feed_forward: 1 << 16, ..small("llama-f32") };
    assert_eq!(refusal(&both, "--cores 1 --precision exact").1, json!(["without any option but --ctx"]));
}

#[test]
fn hostile_names_stay_text() {
    const NAME: &str = "</script><!--<img src=x onerror=alert(1)>\x1b[2J{data}";
    let (sandbox, mut gguf) = (Sandbox::new(), small("llama-f32").gguf());
    gguf.set("general.name", NAME);
    gguf.tensors.push(Tensor::f32(NAME, &[1], &[1.0]));
    gguf.write(&sandbox.path("model.gguf")).unwrap();
    assert!(!sandbox.ok("report model.gguf").contains('\x1b'));

    assert_eq!(sandbox.ok("report model.gguf --html page.html"), "");
    let page = fs::read_to_string(sandbox.path("page.html")).unwrap();
    let (_, data) = page.split_once(r#"type="application/json">"#).unwrap();
    let (data, rest) = data.split_once('<').unwrap();
    assert!(rest.starts_with("/script>\n<script>"));
    let data: Value = serde_json::from_str(data).unwrap();
    assert_eq!(data["summary"]["skipped"][0]["name"], NAME);
    for markup_or_link in ["innerHTML", "insertAdjacentHTML", "document.write", "<img", "http:", "https:", "href="] {
        assert!(!page.contains(markup_or_link), "{markup_or_link}");
    }
    let drawn: usize = list(&data["spaces"]).iter().map(|space| list(&space[1]).len() / 3).sum();
    assert_eq!(drawn, list(&sandbox.json("report model.gguf")["buffers"]).len());
}
