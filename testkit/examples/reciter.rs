//! Writes a model that answers any prompt with the same tokens: `reciter FILE TEMPLATE TOKEN...`

fn main() -> std::io::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, template, script @ ..] = arguments.as_slice() else {
        return Err(std::io::Error::other("usage: reciter FILE TEMPLATE TOKEN..."));
    };
    let mut gguf = vttc_testkit::reciter(&Vec::from_iter(script.iter().map(String::as_bytes)), &[]);
    gguf.set("tokenizer.chat_template", template.as_str());
    gguf.write(path.as_ref())
}
