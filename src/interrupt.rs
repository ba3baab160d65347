//! Turns Ctrl-C and SIGTERM into an error, so that devices are stopped and unfinished files removed on the way out.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Once};

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;

static ASKED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static ALLOWED: AtomicBool = AtomicBool::new(false);

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// Lets [`watch`] take the signals. A program that only uses the library keeps its own.
pub fn allow() {
    ALLOWED.store(true, Ordering::Relaxed);
}

/// From now on the first signal only sets a flag, and a second ends the process.
pub fn watch() {
    static INSTALLED: Once = Once::new();
    if ALLOWED.load(Ordering::Relaxed) {
        // Should this fail, a signal ends the process at once, like `kill -9`.
        INSTALLED.call_once(|| {
            for signal in [SIGINT, SIGTERM] {
                _ = flag::register_conditional_shutdown(signal, 1, ASKED.clone());
                _ = flag::register(signal, ASKED.clone());
            }
            // A limit on file sizes then shows as a failed write.
            _ = flag::register(SIGXFSZ, Arc::default());
        });
    }
}

pub fn check() -> Result<(), Interrupted> {
    if ASKED.load(Ordering::Relaxed) { Err(Interrupted) } else { Ok(()) }
}

/// For a command that has dealt with a signal and goes on. The next is a first one again.
pub fn forget() {
    ASKED.store(false, Ordering::Relaxed);
}
