//! Makes the names of `get_host` resolve in the SDKs' two languages, on a host that knows no names below `localhost`.
//!
//! Only root could change the host's resolver, and a proxy variable would send all of a program's traffic through this
//! server. So Python and Node each preload a few lines that take those names for the loopback.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, quoted};
use crate::host::store::{make_private, replace_private};

const PYTHON_FILE: &str = "sitecustomize.py";
const NODE_FILE: &str = "preload.cjs";

/// Judged by the settings, since a look-up would go to the network's resolver.
pub(super) fn host_resolves_them() -> bool {
    let has = |file: &str, start: &str, wanted: &str| {
        let text = fs::read_to_string(file).unwrap_or_default();
        let mut lines = text.lines().filter(|it| it.starts_with(start));
        lines.any(|line| line.split_whitespace().take_while(|it| !it.starts_with('#')).any(|it| it == wanted))
    };
    let has_module = |name| has("/etc/nsswitch.conf", "hosts:", name);
    // A container often has the settings for systemd-resolved, but not the service.
    let has_resolved = Path::new("/run/systemd/resolve/stub-resolv.conf").exists()
        && (has_module("resolve") || has("/etc/resolv.conf", "nameserver", "127.0.0.53"));
    has_resolved || has_module("myhostname")
}

/// The directory that has the files to preload.
pub(super) struct Preloads(PathBuf);

impl Preloads {
    /// Returns none for a directory that `PYTHONPATH` or `NODE_OPTIONS` could not name.
    pub fn write(directory: PathBuf) -> Result<Option<Self>> {
        if directory.to_str().is_none_or(|it| it.contains([':', '"', '\\'])) {
            return Ok(None);
        }
        make_private(&directory)
            .map_err(|error| Error::io(format!("make {}", directory.display()), error))?;
        replace_private(&directory.join(PYTHON_FILE), include_bytes!("sitecustomize.py"))?;
        replace_private(&directory.join(NODE_FILE), include_bytes!("preload.cjs"))?;
        Ok(Some(Self(directory)))
    }

    /// For a program that this process starts. Each keeps what the user has in it.
    pub fn variables(&self) -> [(&'static str, OsString); 2] {
        let extended = |name: &'static str, mut value: OsString, separator: &str| {
            if let Some(given) = std::env::var_os(name).filter(|it| !it.is_empty()) {
                value.push(separator);
                value.push(given);
            }
            (name, value)
        };
        [
            extended("PYTHONPATH", self.0.clone().into(), ":"),
            extended("NODE_OPTIONS", self.node_option().into(), " "),
        ]
    }

    /// The line for a shell. An empty entry would stand for the working directory, so ours takes its place.
    pub fn export_for_python(&self) -> String {
        let directory = quoted(self.0.as_os_str());
        format!("export PYTHONPATH={directory}:${{PYTHONPATH:-{directory}}}\n")
    }

    /// This is not among the lines for a shell: once the file was gone, no Node would start there.
    pub fn node_option(&self) -> String {
        format!("--require \"{}\"", self.0.join(NODE_FILE).display())
    }
}
