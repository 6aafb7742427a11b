//! Builds a package that has no wheel. That runs its code, so it happens where there is no network.

use std::path::Path;

use super::probe::Python;
use super::set::same_python;
use super::{Errand, InstallStatus};
use crate::error::Result;
use crate::guest::wire::{Program, Spawn};
use crate::host::store::Store;
use crate::policy::Policy;

/// Where `install.py` leaves a package's source, with the wheels that building it needs.
const TO_BUILD: &str = "to-build";
/// Where it looks for the wheels that have been built.
const BUILT: &str = "built";
/// A set has a file of this name if any of it was built.
pub(super) const MARK: &str = "built-from-source";

/// Builds what the installer has set aside, and hands the wheel back. Returns false if there is nothing.
pub(super) async fn build(
    installer: &Errand,
    policy: &Policy,
    python: &Python,
    progress: &InstallStatus,
) -> Result<bool> {
    let Ok(name) = installer.0.read_file(Path::new(TO_BUILD).join("name")).await else { return Ok(false) };
    let name = format!("{:.100}", String::from_utf8_lossy(&name));
    progress.report(&format!("building {name}, without the network"));
    let (scratch, builder) = (Store::locate()?.scratch()?, Errand::launch(&policy.for_offline_work()).await?);
    let [source, wheels] = [TO_BUILD, BUILT].map(|name| scratch.path.join(name));
    installer.0.pull(TO_BUILD, &source).await?;
    installer.0.remove(TO_BUILD.as_ref(), true).await?;
    builder.0.push(&source, TO_BUILD).await?;

    let python = same_python(&builder, python).await?;
    let options =
        "wheel --quiet --use-pep517 --no-deps --no-index --find-links=needs --wheel-dir=../built ./source";
    let start = [python.executable.into(), "-I".into(), python.pip.into()];
    let argv = start.into_iter().chain(options.split(' ').map(Into::into)).collect();
    let env = vec![("PIP_CONFIG_FILE".into(), "/dev/null".into())];
    builder
        .run(&name, Spawn { cwd: TO_BUILD.into(), env, ..Spawn::new(Program::Argv { argv }) }, progress)
        .await?;
    builder.deliver(BUILT, &wheels).await?;
    installer.0.push(&wheels, BUILT).await.map(|_| true)
}
