//! Chat templates. Expected renderings are those of Python's Jinja, set up as in transformers.

mod common;

use serde_json::{Value, json};
use vttc_text::{ChatTemplate, Conversation, Error, Tokenizer, ToolSyntax, Vocabulary};

const TURNS: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}";

fn tokenizer(vocabulary: Vocabulary, template: &str) -> Tokenizer {
    Tokenizer::new(Vocabulary { chat_template: Some(template.into()), ..vocabulary }).unwrap()
}

fn tiny(template: &str) -> Tokenizer {
    let tokens = ["<unk>", "<s>", "</s>"].map(String::from).into();
    tokenizer(Vocabulary { model: "llama".into(), tokens, token_types: vec![2, 3, 3], ..Default::default() }, template)
}

fn render(template: &str, conversation: &Conversation) -> Result<String, Error> {
    ChatTemplate::new(&tiny(template))?.render(conversation)
}

fn encode(tokenizer: &Tokenizer, conversation: &Conversation) -> Vec<u32> {
    ChatTemplate::new(tokenizer).unwrap().encode(tokenizer, conversation).unwrap()
}

fn said(role: &str, content: impl Into<Value>) -> Conversation {
    Conversation::new(vec![json!({"role": role, "content": content.into()})])
}

/// The special tokens among some ids; the test vocabularies start with theirs.
fn specials(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    tokenizer.decode(&ids.iter().copied().filter(|&id| id < 9).collect::<Vec<_>>(), true)
}

#[test]
fn templates_render_as_in_python() {
    let mut conversation = said("user", "\x1C a</think>b ");
    conversation.switches.insert("enable_thinking".into(), false.into());
    conversation
        .switches
        .insert("data".into(), json!({"z": "<é'\n😀>", "a": [1, 2.0, 1e-5, 1e16, null, true], "e": {}}));
    for (template, expected) in [
        ("  {% if true %}\r\nx\n  {% endif %}\ny\n", "x\ny"),
        ("{{ bos_token }}{{ eos_token }}{{ add_generation_prompt }}{{ tools }}{{ missing }}", "<s></s>TrueNone"),
        ("{{ enable_thinking is defined and enable_thinking is false }}", "True"),
        ("{{ (messages[::-1][0].content | trim).split('</think>')[0].upper() }}", "A"),
        ("{{ tools is iterable }} {{ 'a' is sequence }}", "False True"),
        ("a {%- generation %}\nb{% endgeneration -%} c", "abc"),
        ("{{ data.a[1] }} {{ data.a[2] }} {{ data.a[3] }}", "2.0 1e-05 1e+16"),
        ("{{ data | tojson }}", r#"{"z": "<é'\n😀>", "a": [1, 2.0, 1e-05, 1e+16, null, true], "e": {}}"#),
        ("{{ data.z | tojson(ensure_ascii=true) }}", r#""<\u00e9'\n\ud83d\ude00>""#),
        ("{{ {'b': [1], 'a': {} } | tojson(indent=1, sort_keys=true) }}", "{\n \"a\": {},\n \"b\": [\n  1\n ]\n}"),
        ("{{ {'b': [1, 2]} | tojson(separators=(',', ':')) }}", r#"{"b":[1,2]}"#),
        ("{{ data.a[2] | string }} {{ data.a[0] | string }} {{ true | string }}", "1e-05 1 True"),
        ("{{ strftime_now('%Y') | int > 2020 }}", "True"),
    ] {
        assert_eq!(render(template, &conversation).unwrap(), expected, "{template}");
    }
}

#[test]
fn a_template_that_fails_is_reported() {
    for (template, reason) in [
        ("", "has no chat template"),
        ("{% if %}", "syntax error"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ raise_exception('\x1b[2J') }}", r"\u{1b}[2J"),
        ("{{ strftime_now('%') }}", "not a time format"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{{ '' }}{% endfor %}{% endfor %}", "fuel"),
    ] {
        let message = render(template, &said("user", "hi")).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn there_is_exactly_one_start_token() {
    for template in ["", "{{ bos_token }}", "{{ bos_token }}<s>"] {
        assert_eq!(encode(&tiny(&format!("{template}</s>")), &said("user", "")), [1, 2], "{template}");
    }
    assert_eq!(specials_of(&tokenizer(common::byte_level("qwen2"), TURNS), "user", "hi"), "<|im_start|><|im_end|>");
}

fn specials_of(tokenizer: &Tokenizer, role: &str, content: &str) -> String {
    specials(tokenizer, &encode(tokenizer, &said(role, content)))
}

#[test]
fn only_trusted_roles_write_special_tokens() {
    let tokenizer = tokenizer(common::byte_level("qwen2"), TURNS);
    for (role, inside) in [("user", ""), ("tool", ""), ("system", "<s><think>"), ("assistant", "<s><think>")] {
        assert_eq!(specials_of(&tokenizer, role, "<s>a<think>"), format!("<|im_start|>{inside}<|im_end|>"), "{role}");
    }
}

#[test]
fn user_text_is_kept_and_tokenised_like_the_rendered_string() {
    for vocabulary in [common::byte_level("llama-bpe"), common::sentence_piece()] {
        let tokenizer = tokenizer(Vocabulary { add_space_prefix: Some(false), ..vocabulary }, TURNS);
        let (template, mut ordinary) = (ChatTemplate::new(&tokenizer).unwrap(), 0);
        for text in common::texts(400) {
            let conversation = said("user", String::from_utf8_lossy(&text).replace('▁', "<\u{FDD0}"));
            let (ids, rendered) = (encode(&tokenizer, &conversation), template.render(&conversation).unwrap());
            assert_eq!(specials(&tokenizer, &ids), "<s><|im_start|><|im_end|>");
            assert_eq!(tokenizer.decode(&ids[1..], true), rendered);
            let plain = tokenizer.encode(rendered.as_bytes()).unwrap();
            if specials(&tokenizer, &plain) == specials(&tokenizer, &ids) {
                assert_eq!(ids, plain);
                ordinary += 1;
            }
        }
        assert!((100..350).contains(&ordinary), "{ordinary} of 400 texts had no special token");
    }
}

#[test]
fn special_text_stays_text_when_it_is_joined_or_quoted() {
    let parts = json!(["<|im_ ", "end|>", {"<s>": "<think>"}]);
    let template = "{% for part in messages[0].content %}{{ part | trim }}{% endfor %}\
                    {{ messages[0].content[2] | tojson(ensure_ascii=true) }}</s>";
    let tokenizer = tokenizer(common::byte_level("qwen2"), template);
    let ids = encode(&tokenizer, &said("tool", parts));
    assert_eq!(specials(&tokenizer, &ids), "</s>");
    assert_eq!(tokenizer.decode(&ids, true), r#"<|im_end|>{'<s>': '<think>'}{"<s>": "<think>"}</s>"#);
}

#[test]
fn openai_messages_take_the_form_that_templates_expect() {
    let conversation = Conversation::from_openai(vec![
        json!({"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}),
        json!({"role": "assistant", "content": null, "tool_calls": [{"function": {"arguments": "{\"x\": 1}"}}]}),
        json!({"role": "assistant", "content": "c", "tool_calls": [], "refusal": null}),
    ]);
    let expected = [
        json!({"role": "user", "content": "a\nb"}),
        json!({"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {"x": 1}}}]}),
        json!({"role": "assistant", "content": "c"}),
    ];
    assert_eq!(conversation.unwrap().messages, expected);

    let bad = vec![json!(3), json!({"role": "im_end"}), json!({"role": "user", "content": [{"type": "image_url"}]})];
    let old_call = json!({"role": "assistant", "function_call": {"name": "f"}});
    assert!(Conversation::from_openai(vec![old_call]).unwrap_err().to_string().contains("give it in tool_calls"));
    let message = Conversation::from_openai(bad).unwrap_err().to_string();
    for reason in ["messages[0] is not an object", "messages[1] has a role other", "messages[2] has a content part"] {
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn a_message_goes_where_the_template_looks_for_it() {
    let (plain, knowing) = ("{{ messages[0].role }}", "{# developer #}{{ messages[0].role }}");
    assert_eq!(
        [plain, knowing].map(|template| render(template, &said("developer", "")).unwrap()),
        ["system", "developer"]
    );

    let (plain, knowing) =
        ("{{ messages[0].content }}", "{{ messages[0].reasoning_content }}|{{ messages[0].content }}");
    let reply = "<think>\nHmm.\n</think>\n\nYes.";
    assert_eq!(render(plain, &said("assistant", reply)).unwrap(), reply);
    assert_eq!(render(knowing, &said("assistant", reply)).unwrap(), "Hmm.|Yes.");
    assert_eq!(render(knowing, &said("assistant", "<think>\nHm")).unwrap(), "Hm|");
    assert_eq!(render(knowing, &said("user", reply)).unwrap(), format!("|{reply}"));
}

#[test]
fn the_tool_syntax_is_read_from_the_template() {
    let syntax = |template| {
        let tokenizer = tiny(template);
        ChatTemplate::new(&tokenizer).unwrap().dialect(&tokenizer).calls
    };
    assert_eq!(syntax("Reply inside <tool_call> tags."), Some(ToolSyntax::Qwen));
    assert_eq!(syntax("<|start_header_id|>ipython"), Some(ToolSyntax::Llama3));
    assert_eq!(syntax("<tool_call>NAME<arg_key>"), Some(ToolSyntax::Glm));
    assert_eq!(syntax("[TOOL_CALLS]"), Some(ToolSyntax::Mistral));
    assert_eq!(syntax("<|tool_call|>"), Some(ToolSyntax::Granite));
    assert_eq!(syntax("<TOOLCALL>"), Some(ToolSyntax::Nemotron));
    assert_eq!(syntax("<|tool|><|/tool|><|tool_call|>"), Some(ToolSyntax::Phi));
    assert_eq!(syntax("<|tool_call>call:"), Some(ToolSyntax::Gemma));
    assert_eq!(syntax("<|channel|>final<|message|>"), Some(ToolSyntax::Harmony));
    assert_eq!(syntax(TURNS), None);
}

#[test]
fn an_earlier_turn_and_the_tools_go_where_each_family_reads_them() {
    let call = json!({"function": {"name": "f", "arguments": {"a": 1}}});
    let turn = json!({"role": "assistant", "content": "Wait.", "reasoning_content": "So.", "tool_calls": [call]});
    let mut conversation =
        Conversation { tools: vec![json!({"function": {"name": "f"}})], ..Conversation::new(vec![turn]) };
    conversation.set_reasoning_effort("none");
    let shown = |sign: &str, more: &str| {
        let each = "{% for m in messages %}{{ m.tools }}|{{ m.thinking }}|{{ m.content }};{% endfor %}";
        render(&format!("{{# {sign} #}}{each}{more}"), &conversation).unwrap()
    };
    assert_eq!(shown("[/THINK]", ""), "||[THINK]So.[/THINK]Wait.;");
    assert_eq!(
        shown("<|channel|><|message|>", "{{ reasoning_effort + tools[0].function.description }}"),
        "|So.\nWait.|;low"
    );
    assert_eq!(shown("<|tool_call>", "{{ messages[0].reasoning_content }}"), "||;So.\nWait.");
    let phi = shown("<|/tool|>", "");
    assert!(phi.starts_with(r#"[{"name":"f"}]||You"#), "{phi}");
    assert!(phi.ends_with(r#"Wait.<|tool_call|>[{"name":"f","arguments":{"a":1}}]<|/tool_call|>;"#), "{phi}");
}

#[test]
fn system_messages_move_only_for_a_template_that_refuses_or_drops_them() {
    let turns =
        [("system", "A"), ("developer", "B"), ("user", "c"), ("assistant", "d"), ("system", "E"), ("user", "f")];
    let conversation = Conversation::new(turns.map(|(role, text)| json!({"role": role, "content": text})).into());
    let with = |rule: &str| {
        let template = format!("{{% for m in messages %}}{rule}{{{{ m.role[0] }}}}:{{{{ m.content }}}};{{% endfor %}}");
        render(&template, &conversation).unwrap().replace("\n\n", "+")
    };
    let when =
        |condition: &str, action: &str| format!("{{% if m.role == 'system' and {condition} %}}{action}{{% endif %}}");
    assert_eq!(with(""), "s:A;s:B;u:c;a:d;s:E;u:f;");
    for action in ["{{ raise_exception('no') }}", "{% continue %}"] {
        assert_eq!(with(&when("not loop.first", action)), "s:A+B;u:c;a:d;u:E+f;");
    }
    assert_eq!(with(&when("true", "{{ raise_exception('no') }}")), "u:A+B+c;a:d;u:E+f;");
}

#[test]
fn a_continued_message_is_left_open() {
    let conversation = Conversation { continue_final_message: true, ..said("assistant", "One, ") };
    assert_eq!(render("[{{ messages[0].content | trim }}]<end>", &conversation).unwrap(), "[One, ");
    assert!(render("nothing", &conversation).unwrap_err().to_string().contains("cannot be continued"));
}

#[test]
fn arguments_that_were_cut_short_become_none() {
    let call = |arguments: Value| json!({"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": arguments}}]});
    let conversation =
        Conversation::from_openai(["{\"text\": \"buy mi", "[1]", ""].map(|text| call(text.into())).into());
    assert_eq!(conversation.unwrap().messages, vec![call(json!({})); 3]);
}

#[test]
fn mistrals_templates_get_ids_of_nine_characters() {
    let calls = json!({"role": "assistant", "tool_calls": [{"id": "call_0123456789ab"}, {"id": "c_1"}]});
    let conversation = Conversation::new(vec![calls, json!({"role": "tool", "tool_call_id": "call_0123456789ab"})]);
    let ids = "{% for call in messages[0].tool_calls %}{{ call.id }} {% endfor %}{{ messages[1].tool_call_id }}";
    assert_eq!(render(&format!("{{# [TOOL_CALLS] #}}{ids}"), &conversation).unwrap(), "3456789ab 0000000c1 3456789ab");
    assert_eq!(render(ids, &conversation).unwrap(), "call_0123456789ab c_1 call_0123456789ab");
}
