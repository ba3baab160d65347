//! Writes a model that answers any prompt with the same tokens: `reciter FILE TEMPLATE TOKEN...`
//!
//! A token that starts with `<|` is a control token. So a template can end a prompt with one, and the script goes on from
//! there.

fn main() -> std::io::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, template, script @ ..] = arguments.as_slice() else {
        return Err(std::io::Error::other("usage: reciter FILE TEMPLATE TOKEN..."));
    };
    let control = Vec::from_iter(script.iter().map(String::as_str).filter(|token| token.starts_with("<|")));
    let mut gguf = vttc_testkit::reciter(&Vec::from_iter(script.iter().map(String::as_bytes)), &control);
    gguf.set("tokenizer.chat_template", template.as_str());
    gguf.write(path.as_ref())
}
