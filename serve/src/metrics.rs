//! What the server counts, and its text for Prometheus.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

const BUCKET_SECONDS: [f64; 13] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];
/// In the order of [`Outcome`].
const OUTCOMES: [&str; 5] = ["finished", "dropped", "failed", "refused", "queue_full"];

#[derive(Clone, Copy)]
pub enum Outcome {
    Finished,
    Dropped,
    Failed,
    Refused,
    QueueFull,
}

#[derive(Clone, Default)]
pub struct Counts {
    /// What went wrong with the device, if anything has.
    pub failure: Option<String>,
    pub running: usize,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub first_token: Histogram,
    pub whole_request: Histogram,
    outcomes: [usize; OUTCOMES.len()],
}

#[derive(Clone, Default)]
pub struct Histogram {
    at_most: [usize; BUCKET_SECONDS.len()],
    count: usize,
    seconds: f64,
}

impl Histogram {
    pub fn observe(&mut self, time: Duration) {
        for (count, bound) in self.at_most.iter_mut().zip(BUCKET_SECONDS) {
            *count += usize::from(time.as_secs_f64() <= bound);
        }
        self.count += 1;
        self.seconds += time.as_secs_f64();
    }

    fn samples(&self) -> Vec<String> {
        let Histogram { at_most, count, seconds } = self;
        let buckets = BUCKET_SECONDS.iter().zip(at_most).map(|(bound, n)| format!("_bucket{{le=\"{bound}\"}} {n}"));
        let totals = [format!("_bucket{{le=\"+Inf\"}} {count}"), format!("_sum {seconds}"), format!("_count {count}")];
        buckets.chain(totals).collect()
    }
}

pub struct Metrics {
    slots: usize,
    queue: usize,
    counts: Mutex<Counts>,
}

impl Metrics {
    pub fn new(slots: usize, queue: usize) -> Metrics {
        Metrics { slots, queue, counts: Mutex::default() }
    }

    pub fn record<T>(&self, change: impl FnOnce(&mut Counts) -> T) -> T {
        change(&mut self.counts.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn count(&self, outcome: Outcome) {
        self.record(|counts| counts.outcomes[outcome as usize] += 1);
    }

    pub fn failure(&self) -> Option<String> {
        self.record(|counts| counts.failure.clone())
    }

    /// In the text exposition format, version 0.0.4.
    pub fn render(&self, open_requests: usize, healthy: bool) -> String {
        let counts = self.record(|counts| counts.clone());
        let one = |value: usize| vec![format!(" {value}")];
        let outcomes = OUTCOMES.iter().zip(counts.outcomes).map(|(name, n)| format!("{{outcome=\"{name}\"}} {n}"));
        let waiting = open_requests.saturating_sub(counts.running);
        let families = [
            ("healthy", "gauge", "1 while new requests are taken.", one(healthy.into())),
            ("slots", "gauge", "Requests that can run at once.", one(self.slots)),
            ("queue_limit", "gauge", "Requests that can wait.", one(self.queue)),
            ("requests_running", "gauge", "Requests that have a slot.", one(counts.running)),
            ("requests_waiting", "gauge", "Requests that wait for a slot.", one(waiting)),
            ("requests_total", "counter", "Requests for a completion, by how they ended.", outcomes.collect()),
            ("prompt_tokens_total", "counter", "Tokens of prompts, cached or not.", one(counts.prompt_tokens)),
            ("cached_tokens_total", "counter", "Tokens of prompts found in the cache.", one(counts.cached_tokens)),
            ("generated_tokens_total", "counter", "Tokens that the device generated.", one(counts.generated_tokens)),
            ("first_token_seconds", "histogram", "From arrival to the first token.", counts.first_token.samples()),
            ("request_seconds", "histogram", "From arrival to leaving the slot.", counts.whole_request.samples()),
        ];
        let mut text = String::new();
        for (name, kind, help, samples) in families {
            text += &format!("# HELP vttc_{name} {help}\n# TYPE vttc_{name} {kind}\n");
            text.extend(samples.iter().map(|sample| format!("vttc_{name}{sample}\n")));
        }
        text
    }
}
