//! A `podman system service` of our own, where none is listening.

use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorCode, Result};
use crate::host::random_hex;

const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Ends the service when its own stdin ends, which it does however we end. Rootless Podman forks, so
/// a parent-death signal would miss it; the whole process group is told. The pause lets it close the
/// containers' input first.
const KEEPER: &str = r#"directory=$1; shift
podman "$@" system service --time=0 "unix://$directory/api" </dev/null || : >"$directory/failed" &
read -r orderly || sleep 1
trap '' TERM; kill -TERM 0; wait; rm -rf "$directory""#;

pub(super) struct Service {
    pub socket: PathBuf,
    runtime: Option<String>,
    keeper: Child,
}

impl Service {
    /// One serves all of a process's sandboxes that use the same runtime.
    pub async fn shared(runtime: Option<&str>, path: &OsStr) -> Result<Arc<Self>> {
        static RUNNING: tokio::sync::Mutex<Vec<Weak<Service>>> = tokio::sync::Mutex::const_new(Vec::new());
        let mut running = RUNNING.lock().await;
        running.retain(|service| service.strong_count() > 0);
        let serves = |it: &Arc<Self>| it.runtime.as_deref() == runtime && it.answers();
        if let Some(service) = running.iter().filter_map(Weak::upgrade).find(serves) {
            return Ok(service);
        }
        let service = Arc::new(Self::start(runtime, path).await?);
        running.push(Arc::downgrade(&service));
        Ok(service)
    }

    fn answers(&self) -> bool {
        std::os::unix::net::UnixStream::connect(&self.socket).is_ok()
    }

    async fn start(runtime: Option<&str>, path: &OsStr) -> Result<Self> {
        // Not in the cache, whose path may be too long for a socket's.
        let parent = crate::policy::paths::directory_from("XDG_RUNTIME_DIR", &std::env::temp_dir(), "");
        let directory = parent.join(format!("tideyard-{}", random_hex(6)?));
        let spawn = || {
            std::fs::DirBuilder::new().mode(0o700).create(&directory)?;
            let log = std::fs::File::options()
                .read(true)
                .append(true)
                .create_new(true)
                .open(directory.join("log"))?;
            let mut command = Command::new("/bin/sh");
            command
                .args(["-c", KEEPER, "sh"])
                .arg(&directory)
                .args(runtime.map(|name| format!("--runtime={name}")));
            // Not in the workspace, where it could find files that a sandbox wrote.
            command
                .current_dir("/")
                .env("PATH", path)
                .process_group(0)
                .stdin(Stdio::piped())
                .stdout(Stdio::null());
            std::io::Result::Ok((command.stderr(log.try_clone()?).spawn()?, log))
        };
        let (keeper, mut log) =
            spawn().map_err(|error| Error::io(format!("start podman in {}", directory.display()), error))?;
        let service = Self { socket: directory.join("api"), runtime: runtime.map(String::from), keeper };
        let started = Instant::now();
        while !service.answers() {
            if directory.join("failed").exists() || started.elapsed() > START_TIMEOUT {
                let mut said = String::new();
                let _ = log.rewind().and_then(|()| log.take(4096).read_to_string(&mut said));
                let said = said.lines().last().unwrap_or("it said nothing");
                return Err(ErrorCode::BackendUnavailable
                    .because(format!(
                        "no podman service answers, and `podman system service` did not start: {said}"
                    ))
                    .advise(if runtime.is_some() {
                        "check --runtime, and that Podman is installed"
                    } else {
                        "install Podman, or set CONTAINER_HOST"
                    }));
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(service)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if let Some(mut input) = self.keeper.stdin.take() {
            let _ = std::io::Write::write_all(&mut input, b"\n");
        }
        let _ = self.keeper.wait();
    }
}
