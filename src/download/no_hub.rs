//! A build without the `hub` feature refuses every `hf:` name.

use anyhow::{Result, anyhow};
use vttc_engine::Monitor;
use vttc_frontend::Model;

use super::DownloadFailed;

pub enum Download {}

pub fn open(name: &str, _: &dyn Monitor) -> Result<(Model, Option<Download>)> {
    let why = anyhow!("this program was built without vttc's `hub` feature; turn that on, or give the model's path");
    Err(why.context(DownloadFailed(name.into())))
}

impl Download {
    pub fn finish(&self, _: &dyn Monitor) -> Result<Model> {
        match *self {}
    }
}
