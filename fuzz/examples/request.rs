//! An input is the body of a request, for every route that generates.
#![no_main]

const SEEDS: [&str; 7] = [
    r#"{"prompt":"a","max_tokens":5,"temperature":0.5,"top_k":3,"top_p":1,"min_p":0.1,"seed":-1,"stop":["é"],"n":1}"#,
    r#"{"prompt":[[1,2]],"logprobs":1,"stream":true,"stream_options":{"include_usage":true},"echo":false,"stop":"a"}"#,
    r#"{"model":"m","messages":[{"role":"user","content":[{"text":"a"}]}],"logprobs":true,"top_logprobs":2}"#,
    r#"{"messages":[{"role":"assistant","content":null,"tool_calls":[{"function":{"arguments":"{\"a\":1}"}}]}],
        "tools":[{"type":"function","function":{"name":"f","strict":false}}],"logit_bias":{"5":-1},
        "tool_choice":{"type":"allowed_tools","allowed_tools":{"mode":"required","tools":[{"function":{"name":"f"}}]}}}"#,
    r#"{"messages":[{"role":"system","content":"a"}],"chat_template_kwargs":{"a":1},"max_completion_tokens":9,
        "presence_penalty":1,"frequency_penalty":-1,"repetition_penalty":2,
        "response_format":{"type":"json_schema","json_schema":{"schema":{}}}}"#,
    r#"{"instructions":"a","input":[{"role":"user","content":[{"text":"b"}]},{"type":"reasoning","summary":[]},
        {"type":"function_call","name":"f","arguments":"{}"},{"type":"function_call_output","output":"c"}],
        "tools":[{"type":"namespace","name":"n","tools":[{"type":"function","name":"f"}]}],"reasoning":{"effort":"low"}}"#,
    r#"{"max_tokens":9,"system":"a","tools":[{"name":"f","input_schema":{}}],"thinking":{"type":"disabled"},"messages":[
        {"role":"assistant","content":[{"type":"thinking","thinking":"b"},{"type":"tool_use","name":"f","input":{}}]},
        {"role":"user","content":[{"type":"tool_result","content":"c"},{"type":"text","text":"d"}]}]}"#,
];

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    SEEDS.into_iter().map(Vec::from).inspect(|body| assert!(vttc_serve::accepts_request(body).contains(&true)))
}

libfuzzer_sys::fuzz_target!(init: vttc_fuzz::seed("request", seeds()), |body: &[u8]| {
    let [chat, completions, responses, messages] = vttc_serve::accepts_request(body);
    assert!(u8::from(chat || messages) + u8::from(completions) + u8::from(responses) <= 1, "each takes only its own prompt");
});
