//! Runs the git broker and the watch for one sandbox, and tells its users what they have done.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::json;
use tokio::sync::mpsc;

use super::WeakSandbox;
use crate::audit::{Audit, Notices, WarningKind};
use crate::error::{Error, ErrorCode, Result};
use crate::host::git::{Broker, Endpoint, Opener, Report, Reporter, Watch, Writes};
use crate::link::Link;
use crate::plan::GitPlan;

/// A sandbox decides how many reports there are. The audit log has them all.
const MAX_ANNOUNCED: usize = 100;
/// How long after its link has ended a sandbox's processes are surely gone.
const END_TIMEOUT: Duration = Duration::from_secs(2);

/// It is finished when it is dropped, if not before.
pub(crate) struct GitGuard {
    pub watch: Watch,
    broker: Option<Broker>,
}

/// Where reports go.
pub(super) struct Audience {
    pub notices: Notices,
    pub audit: Audit,
    /// The caller prints no warnings, as `tideyard run` does, so the operator must be told apart.
    pub tells_operator: bool,
    /// Paths in it are shown from there.
    pub workspace: PathBuf,
}

/// The reports that the sandbox itself must act on.
pub(super) struct Orders(mpsc::UnboundedReceiver<Report>);

impl GitGuard {
    pub(super) fn start(
        plan: GitPlan,
        socket: Option<(Endpoint, Opener)>,
        audience: Audience,
    ) -> Result<(Self, Orders)> {
        let ((sender, orders), announced) = (mpsc::unbounded_channel(), AtomicUsize::new(0));
        let report: Reporter = Arc::new(move |report| {
            audience.tell(&report, &announced);
            if matches!(report, Report::GuardLost | Report::End { .. }) {
                let _ = sender.send(report);
            }
        });
        let writes = plan.rules.as_ref().map(|_| Arc::new(Writes::default()));
        let watch = Watch::new(plan.scope, writes.clone(), report.clone());
        let broker = plan.rules.zip(writes).map(|(rules, writes)| {
            let socket =
                socket.ok_or_else(|| ErrorCode::Internal.because("the back end has no socket for git"))?;
            Broker::start(socket, rules, writes, watch.clone(), report)
                .map_err(|error| Error::io("start the git broker", error))
        });
        Ok((Self { watch, broker: broker.transpose()? }, Orders(orders)))
    }

    pub fn has_broker(&self) -> bool {
        self.broker.is_some()
    }

    /// What the sandbox writes from now until the result is called may be its own doing.
    pub fn enter(&self) -> Result<impl FnOnce() + Send + use<>> {
        let busy = self.watch.enter().map_err(|error| Error::io("watch the workspace", error))?;
        Ok(move || busy.release())
    }

    /// Call it once the sandbox's processes are gone. It may block.
    pub fn finish(&self) {
        self.broker.iter().for_each(|broker| broker.stop());
        self.watch.finish();
    }
}

impl Drop for GitGuard {
    fn drop(&mut self) {
        self.finish();
    }
}

impl Orders {
    /// The task does not keep the sandbox alive.
    pub fn follow(mut self, sandbox: WeakSandbox, link: Link) {
        tokio::spawn(async move {
            loop {
                let order = tokio::select! {
                    order = self.0.recv() => order,
                    () = link.ended() => None,
                };
                if order.is_none() {
                    // A server may keep a sandbox that has died, and the user's next edit is not its doing.
                    tokio::time::sleep(END_TIMEOUT).await;
                }
                let Some(sandbox) = sandbox.upgrade() else { return };
                match order {
                    Some(Report::End { reason }) => return Box::pin(sandbox.end(&reason)).await,
                    // If this fails, so does the next request.
                    Some(_) => _ = sandbox.renew_guards().await,
                    None => return sandbox.finish_git_guard().await,
                }
            }
        });
    }
}

impl Audience {
    fn tell(&self, report: &Report, announced: &AtomicUsize) {
        let Some((kind, message)) = self.words(report) else { return };
        let (action, path, what, kept) = match report {
            Report::Refused { path, what } => ("refused", Some(path), what.as_str(), None),
            Report::Changed { path, what } => ("allowed", Some(path), what.as_str(), None),
            Report::Undone { path, what, kept, .. } => ("undone", Some(path), what.as_str(), kept.as_ref()),
            Report::Found { path, what } | Report::Left { path, what } => {
                ("found", Some(path), what.as_str(), None)
            }
            Report::End { reason } => ("ended", None, reason.as_str(), None),
            Report::Unsigned | Report::GuardLost => ("unsigned", None, "a commit", None),
        };
        let text = |path: Option<&PathBuf>| path.map(|it| it.to_string_lossy().into_owned());
        let fields = || json!({"action": action, "path": text(path), "what": what, "kept": text(kept)});
        // What protects the host does not wait for a log that can be written.
        if let Err(error) = self.audit.record("guard", fields) {
            self.notices.add(WarningKind::Audit, &error.to_string());
        }
        self.notices.add(kind, &message);
        if self.tells_operator && announced.fetch_add(1, Ordering::Relaxed) < MAX_ANNOUNCED {
            crate::operator::warn(&message);
        }
    }

    fn words(&self, report: &Report) -> Option<(WarningKind, String)> {
        let shown = |path: &Path| match path.strip_prefix(&self.workspace) {
            Ok(rest) if rest.parent().is_some() => rest.display().to_string(),
            _ => path.display().to_string(),
        };
        let message = match report {
            Report::Refused { path, what } => format!(
                "a write to {} was refused ({what}), since git on the host could obey it, outside the sandbox; make \
                 that change on the host, or start Tideyard with --git write",
                shown(path)
            ),
            Report::Changed { path, what } => format!("{} changed: {what}", shown(path)),
            Report::Undone { path, what, kept, is_gits } => {
                let fate = match kept {
                    Some(kept) => format!("if the change was yours, copy {} back", kept.display()),
                    None => "what was written is not kept, since too much was".into(),
                };
                let remedy = match is_gits {
                    true => "--git write allows it".into(),
                    false => format!("once the file exists, --writable-root {} allows it", shown(path)),
                };
                format!(
                    "a change to {} was undone ({what}), since the host would obey it, outside the sandbox; {fate}; \
                     {remedy}",
                    shown(path)
                )
            }
            Report::Found { path, what } => format!(
                "{} changed ({what}). The host would obey it, outside the sandbox: check it before running git there",
                shown(path)
            ),
            Report::Left { path, what } => format!(
                "{} has changed ({what}) since a Tideyard was killed while its sandbox ran here. The host would obey \
                 it: check it, unless the change is yours",
                shown(path)
            ),
            Report::Unsigned => "your git config asks for signed commits, but your key stays outside, so commits made \
                                 in the sandbox are not signed; `git rebase --force-rebase BASE` on the host signs them, and \
                                 with --ssh-agent the sandbox does, if gpg.format is ssh and user.signingKey has a public half"
                .into(),
            Report::End { reason } => format!("the sandbox was ended, since {reason}; --git write allows that"),
            Report::GuardLost => return None,
        };
        let is_planted =
            !matches!(report, Report::Refused { .. } | Report::Changed { .. } | Report::Unsigned);
        Some((if is_planted { WarningKind::Planted } else { WarningKind::Git }, message))
    }
}
