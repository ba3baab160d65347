//! Compiles a stored plan anew, in the current format.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use vttc_codegen_tt::Upgrade;
use vttc_engine::{Amount, Monitor};
use vttc_plan::{CheckedPlan, Plan};

fn write(old: &CheckedPlan, file: &File, monitor: &dyn Monitor) -> Result<()> {
    let upgrade = Upgrade::new(old)?;
    ensure!(
        upgrade.compiled.notes.memory.fits(),
        "with its old options the plan no longer fits its card; compile the model again, with a smaller --ctx"
    );
    let advance = monitor.progress("upgrading", Amount::Bytes(upgrade.compiled.data_bytes()));
    upgrade.write(file, &|bytes| {
        advance(bytes);
        monitor.check().map_err(std::io::Error::other)
    })?;
    Ok(())
}

/// `path` may be the old plan's own, which stays until the new one is whole.
#[cfg(feature = "cli")]
pub fn save(old: &CheckedPlan, path: &std::path::Path, monitor: &dyn Monitor) -> Result<()> {
    crate::output::replace(path, &[], monitor, |file| write(old, file, monitor))
}

/// The new plan, in a file that has no name and goes when the process does.
pub fn in_passing(old: &CheckedPlan, monitor: &dyn Monitor) -> Result<Plan> {
    monitor.note(format_args!(
        "the plan has format {}, whose machine code can hang a card, so it is upgraded for this run; \
         `vttc upgrade PLAN -o PLAN` does that once and for all",
        old.version()
    ));
    monitor.defer_interrupts();
    let advice = || format!("cannot upgrade the plan in {}; use `vttc upgrade`", std::env::temp_dir().display());
    let file = tempfile::tempfile().with_context(advice)?;
    write(old, &file, monitor).with_context(advice)?;
    Ok(Plan::map(&file)?)
}
