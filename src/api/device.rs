use vttc_runtime::Route;

use super::{Error, ErrorKind};
use crate::device::DeviceName;

/// Where a plan runs. The default is the host, and the others are parsed from the names that `--device` takes.
///
/// ```
/// let card: vttc::Device = "tt:0".parse()?;
/// let host = vttc::Device::default().with_threads(4);
/// assert!("gpu".parse::<vttc::Device>().is_err());
/// # Ok::<(), vttc::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Device {
    pub(crate) name: DeviceName,
    pub(crate) threads: usize,
    pub(crate) route: Route,
}

impl Device {
    /// Sets the threads of the host device. 0, the default, is one for each CPU core.
    #[must_use]
    pub fn with_threads(self, threads: usize) -> Device {
        Device { threads, ..self }
    }
}

impl Default for Device {
    fn default() -> Device {
        Device { name: DeviceName::Host, threads: 0, route: Route::Auto }
    }
}

impl std::str::FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Device, Error> {
        let name = name.parse().map_err(|why: String| Error::new(ErrorKind::InvalidInput, anyhow::anyhow!(why)))?;
        Ok(Device { name, ..Device::default() })
    }
}
