//! The parts of a job that all callers fill in alike.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};

use vttc_plan::Manifest;
use vttc_runtime::{Engine, Error, Job, MAX_STOP_TOKENS};

/// Says why a [`crate::Dispatcher`] would refuse a job, without needing a device.
pub fn validate(manifest: &Manifest, job: &Job) -> Result<(), Error> {
    Engine::validate(manifest, &for_device(job))
}

/// A device watches for only so many stop tokens. The dispatcher watches for the rest.
pub(crate) fn for_device(job: &Job) -> Cow<'_, Job> {
    let mut job = Cow::Borrowed(job);
    if job.stop_tokens.len() > MAX_STOP_TOKENS {
        job.to_mut().stop_tokens.truncate(MAX_STOP_TOKENS);
    }
    job
}

/// A seed as the device takes it. Without one, each call gives another.
pub fn seed(given: Option<u64>) -> [u32; 2] {
    let seed = given.unwrap_or_else(random);
    [seed as u32, (seed >> 32) as u32]
}

/// For seeds and names, not for secrets.
pub fn random() -> u64 {
    RandomState::new().hash_one(())
}
