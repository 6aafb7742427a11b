//! Builds a package that has no wheel. That runs its code, so it happens where there is no network.

use std::path::Path;

use super::InstallSandbox;
use super::probe::Python;
use super::set::same_python;
use crate::error::Result;
use crate::host::store::Store;
use crate::policy::{Config, Policy};
use crate::progress::Progress;
use crate::sandbox::Command;

/// Where `install.py` leaves a package's source, with the wheels that building it needs.
const TO_BUILD: &str = "to-build";
/// Where it looks for the wheels that have been built.
const BUILT: &str = "built";
/// A set has a file of this name if any of it was built.
pub(super) const MARK: &str = "built-from-source";

/// Builds what the installer has set aside, and hands the wheel back. Returns false if there is nothing.
pub(super) async fn build(
    installer: &InstallSandbox,
    config: &Config,
    python: &Python,
    progress: &Progress,
) -> Result<bool> {
    let Ok(name) = installer.files().read(Path::new(TO_BUILD).join("name")).await else { return Ok(false) };
    let name = format!("{:.100}", String::from_utf8_lossy(&name));
    progress.report(format!("building {name}, without the network"));
    let (scratch, builder) =
        (Store::locate()?.scratch()?, InstallSandbox::launch(config.derive(Policy::for_offline_work)).await?);
    let [source, wheels] = [TO_BUILD, BUILT].map(|name| scratch.path.join(name));
    installer.files().pull(TO_BUILD, &source).await?;
    installer.files().remove(TO_BUILD.as_ref(), true).await?;
    builder.files().push(&source, TO_BUILD).await?;

    let python = same_python(&builder, python).await?;
    let options =
        "wheel --quiet --use-pep517 --no-deps --no-index --find-links=needs --wheel-dir=../built ./source";
    let pip = Command::new(python.executable).args(["-I", &python.pip]).args(options.split(' '));
    builder.run(&name, pip.cwd(TO_BUILD).env("PIP_CONFIG_FILE", "/dev/null"), progress).await?;
    builder.deliver(BUILT, &wheels).await?;
    installer.files().push(&wheels, BUILT).await.map(|_| true)
}
