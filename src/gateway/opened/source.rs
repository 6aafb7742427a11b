//! Reads a secret's value from its source, on the host.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use crate::error::{ErrorCode, describe};
use crate::policy::Policy;
use crate::policy::network::{MAX_VALUE_BYTES, SecretValues, Source, Value};
use crate::policy::paths::{self, Untrusted};

/// Long enough for the user to unlock a password manager.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const COMMAND_LIFETIME: Duration = Duration::from_secs(5 * 60);

/// How long a value is used before its source is asked again.
pub(super) fn lifetime(source: &Source) -> Duration {
    match source {
        Source::Variable(_) | Source::Given(_) | Source::File(_) => Duration::ZERO,
        Source::Command(_) | Source::GitCredential(_) => COMMAND_LIFETIME,
    }
}

/// The error reaches the sandbox, and so holds nothing that the source has printed.
pub(super) async fn read(source: &Source, untrusted: &Untrusted) -> Result<Value, String> {
    match source {
        Source::Variable(value) | Source::Given(value) => Ok(value.clone()),
        Source::File(path) => Value::in_file(path),
        Source::GitCredential(authority) => super::git_credential::read(authority, untrusted).await,
        Source::Command(script) => Ok(Value::new(&run(script, b"", untrusted).await?)?),
    }
}

/// Runs the commands that give the policy's secrets, and adds what they print.
pub(in crate::gateway) async fn add_printed(
    policy: &Policy,
    values: &mut SecretValues,
) -> crate::error::Result<()> {
    for secret in policy.network.secrets.iter().filter(|it| !lifetime(&it.source).is_zero()) {
        match read(&secret.source, &policy.untrusted()).await {
            Ok(value) => values.add(secret, value.text),
            // Git has no login there, so no setting can hold it.
            Err(_) if secret.variable().is_none() => {}
            Err(cause) => {
                let cause = format!(
                    "the command gives no value for {}, so the registry settings cannot be checked for it: {cause}",
                    secret.name
                );
                return Err(ErrorCode::InstallFailed.because(cause).advise("try it on the host"));
            }
        }
    }
    Ok(())
}

/// Ends the process if it still runs, and collects it.
struct Running(Option<Child>);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take()
            && matches!(child.try_wait(), Ok(None))
        {
            let _ = child.kill();
            let _ = std::thread::Builder::new().spawn(move || child.wait());
        }
    }
}

/// Returns what a script prints. It runs outside every sandbox, so neither its directory nor its `PATH` is one
/// that a sandbox can write. `input` must fit into a pipe.
pub(super) async fn run(script: &str, input: &[u8], untrusted: &Untrusted) -> Result<Vec<u8>, String> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::split_paths(&path).filter(|it| it.is_absolute() && untrusted.trusted(it).is_some());
    let path = std::env::join_paths(path).ok().filter(|it| !it.is_empty());
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script]).env("PATH", path.unwrap_or("/usr/bin:/bin".into()));
    command.current_dir(paths::home().filter(|it| untrusted.trusted(it).is_some()).unwrap_or("/".into()));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let finish = async {
        let mut running = Running(None);
        let child = running.0.insert(command.spawn()?);
        // It need not read its input.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
        let stdout = OwnedFd::from(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let mut output = Vec::new();
        pipe::Receiver::from_owned_fd(stdout)?
            .take(MAX_VALUE_BYTES as u64 + 1)
            .read_to_end(&mut output)
            .await?;
        loop {
            match child.try_wait()? {
                _ if output.len() > MAX_VALUE_BYTES => return Err(io::Error::other("it prints over 16 KiB")),
                Some(status) if status.success() => return Ok(output),
                Some(status) => return Err(io::Error::other(format!("it ended with {status}"))),
                None => tokio::time::sleep(Duration::from_millis(2)).await,
            }
        }
    };
    let outcome = tokio::time::timeout(COMMAND_TIMEOUT, finish).await;
    outcome.or(Err("it did not end within a minute"))?.map_err(|error| describe(&error))
}
