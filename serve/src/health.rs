//! Whether the server can take requests.

use std::sync::{Arc, OnceLock};

use vttc_engine::Monitor;

use crate::error::ApiError;
use crate::log::Log;

/// Says why the plan's weights can no longer be trusted, once that is so. It is called for every step.
pub type PlanCheck = Box<dyn Fn() -> Option<String> + Send + Sync>;

pub struct Health {
    plan_check: Option<PlanCheck>,
    monitor: Arc<dyn Monitor>,
    log: Log,
    failure: OnceLock<String>,
}

impl Health {
    pub fn new(plan_check: Option<PlanCheck>, monitor: Arc<dyn Monitor>, log: Log) -> Health {
        Health { plan_check, monitor, log, failure: OnceLock::new() }
    }

    /// Records a failure for good, and returns the first that was recorded.
    pub fn fail(&self, failure: String) -> &str {
        self.failure.get_or_init(|| {
            self.log.line(format_args!("error: {failure}; /health now reports it, and every request is refused"));
            failure
        })
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// The same after a look at the plan.
    pub fn check(&self) -> Option<&str> {
        self.failure().or_else(|| Some(self.fail(self.plan_check.as_ref()?()?)))
    }

    pub fn is_draining(&self) -> bool {
        self.monitor.check().is_err()
    }

    pub fn readiness(&self) -> Result<(), ApiError> {
        match self.check() {
            Some(failure) => Err(ApiError::DeviceFailed(failure.into())),
            None if self.is_draining() => Err(ApiError::Draining),
            None => Ok(()),
        }
    }
}
