//! Runs an installer, in a sandbox that is there for nothing else.

use std::path::Path;

use crate::error::{ErrorCode, Result};
use crate::policy::Config;
use crate::progress::Progress;
use crate::sandbox::files::Files;
use crate::sandbox::{Command, Event, Exit, Process, Sandbox};
use crate::session::log::Log;

/// An installer's lines that start with this are progress.
const PROGRESS: &str = "tideyard: ";
const REASON_CHARACTERS: usize = 3000;
const MAX_LINE_BYTES: usize = 4096;

pub(crate) struct InstallSandbox(pub Sandbox);

impl InstallSandbox {
    /// The policy comes from `Policy::for_download` or `Policy::for_offline_work`.
    pub async fn launch(config: Config) -> Result<Self> {
        Box::pin(Sandbox::launch(config)).await.map(Self)
    }

    pub fn files(&self) -> Files<'_> {
        self.0.files()
    }

    /// Fails with what the program said, and what the gateway refused it. `what` completes "cannot
    /// install ...".
    pub async fn run(&self, what: &str, command: Command, progress: &Progress) -> Result<()> {
        let process = self.0.spawn(command.has_input(false).merge_stderr()).await?;
        let (mut said, mut line) = (Log::default(), Vec::new());
        let exit = follow(process, &[], |bytes| {
            for part in bytes.split_inclusive(|byte| *byte == b'\n') {
                line.extend(part);
                if line.ends_with(b"\n") || line.len() > MAX_LINE_BYTES {
                    match String::from_utf8_lossy(&line).strip_prefix(PROGRESS) {
                        Some(step) => progress.report(without_credentials(step.trim_end())),
                        None => said.push(&line),
                    }
                    line.clear();
                }
            }
        })
        .await?;
        if exit == Exit::Code(0) {
            return Ok(());
        }
        said.push(&line);
        let mut reason = said.clip(REASON_CHARACTERS, |_| String::new()).text;
        reason.extend(self.0.take_warnings().await.iter().map(|warning| format!(" ({warning})")));
        let reason = without_credentials(&reason);
        let reason =
            if reason.is_empty() { format!("the installer exited with {}", exit.code()) } else { reason };
        Err(ErrorCode::InstallFailed.because(format!("cannot install {what}: {reason}")))
    }

    /// Copies the result to the host, and ends the sandbox.
    pub async fn deliver(self, inside: impl AsRef<Path>, local: &Path) -> Result<()> {
        let pulled = self.files().pull(inside, local).await;
        self.0.end(Sandbox::CLOSED).await;
        pulled.map(drop)
    }
}

/// Gives a process all of its input, and hands on its output until it exits.
pub(crate) async fn follow(
    mut process: Process,
    input: &[u8],
    mut output: impl FnMut(&[u8]),
) -> Result<Exit> {
    // If it reads none of this, its exit says why.
    let _ = process.handle.write(input, None).await;
    process.handle.end_input();
    loop {
        match process.next().await? {
            Event::Output(_, bytes) => output(&bytes),
            Event::Exited(exit) => return Ok(exit),
            Event::Closed => return Ok(Exit::KILLED),
            Event::WantsKeys => {}
        }
    }
}

/// On one line, and without the user names and passwords of any URLs.
pub(crate) fn without_credentials(text: &str) -> String {
    let word = |word: &str| {
        let hidden = word.split_once("://").and_then(|(scheme, rest)| {
            let authority = rest.split('/').next()?;
            // An unescaped `/` in a password leaves a port that is no number. Such a URL fails, and is then quoted.
            let is_cut_short = !authority.starts_with('[')
                && authority.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
            let at = authority.rfind('@').or_else(|| rest.find('@').filter(|_| is_cut_short))?;
            Some(format!("{scheme}://{}", &rest[at + 1..]))
        });
        hidden.unwrap_or_else(|| word.into())
    };
    text.split_whitespace().map(word).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_go_and_the_rest_of_a_url_stays() {
        let text = "from `https://me:p@ss@mirror/simple`,\n http://token@b:1/x@2 a@b";
        assert_eq!(without_credentials(text), "from `https://mirror/simple`, http://b:1/x@2 a@b");
        let text = "https://me:a/b@mirror/x@1 http://b:1/@scope http://[::1]/@scope";
        assert_eq!(without_credentials(text), "https://mirror/x@1 http://b:1/@scope http://[::1]/@scope");
    }
}
