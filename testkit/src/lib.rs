//! Builds small models for the tests, and holds llama.cpp's answers for them.
//!
//! ```
//! let bytes = vttc_testkit::Config::preset("qwen3-q4_k_m").gguf().to_bytes();
//! assert!(bytes.starts_with(b"GGUF"));
//! ```

mod answers;
mod config;
mod experts;
mod families;
mod gguf;
mod hugging_face;
mod notice;
mod presets;
mod random;
mod reciter;
mod stand_ins;
mod vocabulary;
mod weights;

pub use answers::{Run, answers};
pub use config::{Architecture, Config, DeltaNet, Scaling};
pub use experts::Experts;
pub use families::{Family, Gemma4, Latent, Mamba};
pub use gguf::{Gguf, Tensor, Value};
pub use notice::not_run_on;
pub use random::Random;
pub use reciter::reciter;
pub use vocabulary::Tokenizer;
pub use weights::Filler;
