//! What the server counts, for Prometheus.

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use vttc_runtime::Engine;

pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;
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

pub struct Metrics {
    registry: Registry,
    healthy: Gauge,
    pub running: Gauge,
    waiting: Gauge,
    outcomes: [Counter; OUTCOMES.len()],
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub first_token: Histogram,
    pub whole_request: Histogram,
    /// In the order of [`Metrics::follow`].
    pool_gauges: [Gauge; 4],
    engine_counters: [Counter; 5],
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new(slots: usize, queue: usize) -> Metrics {
        let mut registry = Registry::with_prefix("vttc");
        let mut gauge = |name, help| add(&mut registry, name, help, Gauge::<i64>::default());
        let healthy = gauge("healthy", "1 while new requests are taken");
        gauge("slots", "Requests that can run at once").set(slots as i64);
        gauge("queue_limit", "Requests that can wait").set(queue as i64);
        let running = gauge("requests_running", "Requests that have a slot");
        let waiting = gauge("requests_waiting", "Requests that wait for a slot");
        let pool_gauges = [
            gauge("pool_pages", "Pages of the KV pool, of 128 positions each"),
            gauge("pool_pages_used", "Pages that running requests hold"),
            gauge("pool_pages_cached", "Pages that are kept for later prompts"),
            gauge("pool_checkpoints", "Checkpoints of recurrent state or of windows that are kept"),
        ];

        let outcomes = Family::<[(&str, &str); 1], Counter>::default();
        let outcomes = add(&mut registry, "requests", "Requests for a completion, by how they ended", outcomes);
        let mut counter = |name, help| add(&mut registry, name, help, Counter::default());
        let prompt_tokens = counter("prompt_tokens", "Tokens of prompts, cached or not");
        let cached_tokens = counter("cached_tokens", "Tokens of prompts found in the cache");
        let generated_tokens = counter("generated_tokens", "Tokens that the device generated");
        let engine_counters = [
            counter("pool_pages_evicted", "Cached pages that were given to another request"),
            counter("requests_set_aside", "Times that a request gave up its pages to an older one"),
            counter("draft_rounds", "Times that the model took a request's drafts"),
            counter("drafted_tokens", "Drafts that the model took"),
            counter("accepted_tokens", "Drafts that were right"),
        ];

        let mut histogram = |name, help| add(&mut registry, name, help, Histogram::new(BUCKET_SECONDS));
        Metrics {
            first_token: histogram("first_token_seconds", "From arrival to the first token"),
            whole_request: histogram("request_seconds", "From arrival to leaving the slot"),
            outcomes: OUTCOMES.map(|outcome| outcomes.get_or_create_owned(&[("outcome", outcome)])),
            registry,
            healthy,
            running,
            waiting,
            prompt_tokens,
            cached_tokens,
            generated_tokens,
            pool_gauges,
            engine_counters,
        }
    }

    /// Takes over the figures that the engine keeps.
    pub fn follow(&self, engine: &Engine) {
        let (usage, drafts) = (engine.pool_usage().unwrap_or_default(), engine.draft_counts());
        let counts = [usage.evicted_pages, usage.jobs_set_aside, drafts.rounds, drafts.drafted, drafts.accepted];
        let levels = [usage.pages, usage.used_pages, usage.cached_pages, usage.checkpoints];
        self.pool_gauges.iter().zip(levels).for_each(|(gauge, level)| _ = gauge.set(level as i64));
        for (counter, count) in self.engine_counters.iter().zip(counts) {
            counter.inc_by(count - counter.get());
        }
    }

    pub fn count(&self, outcome: Outcome) {
        self.outcomes[outcome as usize].inc();
    }

    pub fn render(&self, open_requests: usize, healthy: bool) -> String {
        self.healthy.set(healthy.into());
        self.waiting.set((open_requests as i64 - self.running.get()).max(0));
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}
