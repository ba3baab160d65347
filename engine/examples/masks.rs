//! Times the mask of each token of some typical replies, with a plan's vocabulary: `masks PLAN`

use std::time::Instant;

use serde_json::json;
use vttc_engine::Grammars;
use vttc_text::{Calls, ChatTemplate, Demands, Tokenizer, Tool, Vocabulary};

const PROSE: &str = "The user wants a trip of three days. I should pick a city with good trains, check what is open on \
    Mondays, and keep each day under 120 euros.";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: masks PLAN")?;
    let vocabulary: Vocabulary = serde_json::from_slice(&vttc_plan::Plan::open(path.as_ref())?.sections.vocabulary)?;
    let chat_template = Some("<think></think><tool_call><function=".into());
    let tokenizer =
        Tokenizer::new(Vocabulary { chat_template, tool_template: None, add_space_prefix: Some(false), ..vocabulary })?;
    let (dialect, start) = (ChatTemplate::new(&tokenizer)?.dialect(&tokenizer), Instant::now());
    let grammars = Grammars::new(&tokenizer, tokenizer.len() as u32, &dialect)?;
    println!("{} tokens, prepared in {:.2?}", tokenizer.len(), start.elapsed());

    let object = |properties: serde_json::Value| {
        let required = Vec::from_iter(properties.as_object().into_iter().flatten().map(|(key, _)| key.clone()));
        json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
    };
    let day = object(json!({
        "date": {"type": "string", "format": "date"}, "by": {"enum": ["train", "foot"]},
        "euros": {"type": "number", "minimum": 0}, "sights": {"type": "array", "items": {"type": "string", "maxLength": 40}},
    }));
    let schema = object(json!({"why": {"type": "string"}, "days": {"type": "array", "items": day}}));
    let day =
        |date| json!({"date": date, "by": "train", "euros": 84.5, "sights": ["Torre de Belém", "The old market"]});
    let trip = json!({"why": PROSE, "days": (["2027-05-01", "2027-05-02", "2027-05-03"].map(day))});
    let tools = (0..20).map(|number| Tool { name: format!("plan_{number}"), schema: Some(schema.clone()) }).collect();
    let call = format!(
        "{PROSE}\n\n<tool_call>\n<function=plan_7>\n<parameter=why>\n{PROSE}\n</parameter>\n\
         <parameter=days>\n{}\n</parameter>\n</function>\n</tool_call>",
        trip["days"]
    );
    let format = |schema| Demands { format: Some(schema), ..Demands::default() };
    for (name, demands, reply) in [
        ("any object", format(json!({"type": "object"})), format!("{trip:#}")),
        ("a schema", format(schema), format!("{trip:#}")),
        (
            "20 strict tools",
            Demands { format: None, tools, calls: Calls::Any },
            format!("<think>{PROSE}</think>{call}"),
        ),
    ] {
        let start = Instant::now();
        let mut masker = grammars.compile(&demands, &dialect, &tokenizer, &[])?.masker();
        let (compiling, mut times) = (start.elapsed(), Vec::new());
        for last in [None].into_iter().chain(tokenizer.encode_bare(reply.as_bytes(), &[])?.into_iter().map(Some)) {
            let start = Instant::now();
            masker.mask(last).ok_or("the grammar refuses its sample")?;
            times.push(start.elapsed());
        }
        times.sort();
        let [median, tail, most] = [50, 95, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
        println!("{name}: compiled in {compiling:.1?}; masks: median {median:.1?}, 95% {tail:.1?}, most {most:.1?}");
    }
    Ok(())
}
