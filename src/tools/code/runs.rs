//! Cells from their call to their last reply. One that outlasts its call goes on, and a later call rejoins it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::transcript::{Ran, Transcript};
use crate::error::{ErrorCode, Result};
use crate::policy::paths::normalize;
use crate::progress::Progress;
use crate::sandbox::Killed;
use crate::session::Session;
use crate::session::interpreter::{Cell, Context, Ending, Event, Language, Source};
use crate::sync::lock;
use crate::tools::Reply;

/// Of the runs that have ended with no call there to hear it, the newest are kept.
const UNREAD_RUNS: usize = 32;

pub(super) struct Work {
    pub cell: Cell,
    pub files: BTreeMap<String, String>,
    pub packages: Vec<String>,
}

/// Those whose end has not been reported, oldest first.
pub(in crate::tools) struct Runs {
    all: Mutex<Vec<Arc<Run>>>,
    /// For the sandboxes of `--stateless`.
    slots: Arc<Semaphore>,
    most: u32,
    /// Those of the runs that have a slot.
    own_sessions: Arc<Mutex<Vec<Session>>>,
}

pub(super) struct Run {
    /// Absent if the sandbox is the run's own.
    sandbox_id: Option<String>,
    /// Its context's, or for a throw-away one a name that nobody can guess.
    name: String,
    is_throw_away: bool,
    /// Its context is its language's default one.
    is_in_default: bool,
    called: Instant,
    installs: [Progress; 2],
    transcript: watch::Sender<Transcript>,
    wish: watch::Sender<Wish>,
    /// No call waits for it any more.
    was_left: AtomicBool,
}

/// What the callers want of a run. It only ever grows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Wish {
    Finish,
    Interrupt,
    /// The same, and nobody will hear how it ends.
    Abandon,
}

impl Runs {
    pub fn new(most: u32) -> Self {
        Self {
            all: Mutex::default(),
            slots: Arc::new(Semaphore::new(most as usize)),
            most,
            own_sessions: Arc::default(),
        }
    }

    fn interrupt_all(&self) {
        self.slots.close();
        lock(&self.all).drain(..).for_each(|run| run.interrupt());
    }

    /// Interrupts them all, and returns when the sandboxes that are their own are gone.
    pub async fn close(&self) {
        self.interrupt_all();
        let own = std::mem::take(&mut *lock(&self.own_sessions));
        JoinSet::from_iter(own.into_iter().map(|it| async move { it.close_or_warn().await }))
            .join_all()
            .await;
    }

    pub(super) fn reserve(&self) -> Result<OwnedSemaphorePermit> {
        self.slots.clone().try_acquire_owned().map_err(|_| {
            ErrorCode::LimitReached
                .because(format!("{} calls are running, which is the operator's --max-sandboxes", self.most))
                .advise("wait for one to end")
        })
    }

    /// With a `slot`, the sandbox is the run's own, and ends with it.
    pub(super) fn start(
        &self,
        session: &Session,
        context: Context,
        work: Work,
        slot: Option<OwnedSemaphorePermit>,
    ) -> Result<Arc<Run>> {
        let run = Arc::new(Run {
            sandbox_id: slot.is_none().then(|| session.id().into()),
            name: match context.id.as_str() {
                "" => format!("fresh-{}", crate::host::random_hex(8)?),
                name => name.into(),
            },
            is_throw_away: context.id.is_empty(),
            is_in_default: context.id == context.language.default_context(),
            called: Instant::now(),
            installs: [session.python().progress.clone(), Progress::default()],
            transcript: watch::Sender::default(),
            wish: watch::Sender::new(Wish::Finish),
            was_left: false.into(),
        });
        let mut all = lock(&self.all);
        let unheard = |it: &mut Arc<Run>| it.has_ended() && it.was_left.load(Ordering::Relaxed);
        for earlier in
            all.extract_if(.., |it| unheard(it) && it.sandbox_id == run.sandbox_id && it.name == run.name)
        {
            let unread = earlier.transcript.send_replace(Transcript::finished());
            run.transcript.send_modify(|it| it.inherit(unread));
        }
        let surplus =
            all.iter_mut().filter_map(|it| unheard(it).then_some(())).count().saturating_sub(UNREAD_RUNS);
        all.extract_if(.., unheard).take(surplus).for_each(drop);
        all.push(run.clone());

        lock(&self.own_sessions).extend(slot.is_some().then(|| session.clone()));
        let (this, session, own_sessions) = (run.clone(), session.clone(), self.own_sessions.clone());
        tokio::spawn(async move {
            let outcome = Box::pin(this.perform(&session, context, work)).await;
            let mut hints = this.transcript.borrow().hints(&session);
            if let Some(_slot) = slot {
                session.close_or_warn().await;
                lock(&own_sessions).retain(|it| it.id() != session.id());
                hints.extend(session.sandbox().take_warning_texts().await);
            }
            this.transcript.send_modify(|it| it.end(outcome, hints));
        });
        Ok(run)
    }

    /// Cells that are sent together take turns. One that is sent after a cell was reported as running
    /// could wait for an hour, so it is refused, unless it is to `displace` that cell.
    pub(super) fn make_way(&self, session: &Session, name: &str, displace: bool) -> Result<()> {
        let is_there = |run: &&Arc<Run>| run.sandbox_id.as_deref() == Some(session.id()) && run.name == name;
        let earlier: Vec<_> = lock(&self.all).iter().filter(is_there).cloned().collect();
        for run in earlier.iter().filter(|run| !run.has_ended()) {
            match (displace, run.was_left.load(Ordering::Relaxed)) {
                (true, true) => self.abandon(run),
                (true, false) => run.interrupt(),
                (false, false) => {}
                (false, true) => {
                    return Err(ErrorCode::LimitReached
                        .because(format!("the context {name:?} is still running a cell"))
                        .advise(
                            "call without code to wait for it, set `interrupt`, or use another context",
                        ));
                }
            }
        }
        Ok(())
    }

    /// Without a name: the run of the language's default context, or else the newest throw-away one, or else, if no
    /// language is given either, the newest of any language's default context.
    pub(super) fn find(
        &self,
        session: Option<&Session>,
        name: Option<&str>,
        language: Option<Language>,
    ) -> Result<Arc<Run>> {
        let (all, is_any) = (lock(&self.all), name.is_none() && language.is_none());
        let language = language.unwrap_or_default();
        let wanted = name.unwrap_or(language.default_context());
        let here = || all.iter().filter(|run| run.sandbox_id.as_deref() == session.map(Session::id));
        let unnamed = || here().rfind(|run| name.is_none() && run.is_throw_away);
        let any = || here().rfind(|run| is_any && run.is_in_default);
        here().find(|run| run.name == wanted).or_else(unnamed).or_else(any).cloned().ok_or_else(|| {
            ErrorCode::NotRunning
                .because(format!("no cell is running in the context {wanted:.64?}"))
                .advise("give `code` or `path` to run one")
        })
    }

    /// If this costs the context its variables, the next cell is told.
    pub(super) fn abandon(&self, run: &Arc<Run>) {
        run.wish.send_replace(Wish::Abandon);
        self.forget(run);
    }

    fn forget(&self, run: &Arc<Run>) {
        lock(&self.all).retain(|it| !Arc::ptr_eq(it, run));
    }

    /// What has happened since the last report.
    pub(super) fn report(&self, run: &Arc<Run>) -> Result<Reply<Ran>> {
        run.was_left.store(true, Ordering::Relaxed);
        if run.has_ended() {
            self.forget(run);
        }
        let mut reply = Err(ErrorCode::Internal.because("the run made no report"));
        run.transcript.send_modify(|it| reply = it.report(&run.name, !run.is_throw_away, run.install_step()));
        reply
    }
}

impl Drop for Runs {
    fn drop(&mut self) {
        self.interrupt_all();
    }
}

impl Run {
    async fn perform(&self, session: &Session, context: Context, work: Work) -> Result<Ending> {
        let Work { mut cell, files, packages } = work;
        let (mut wish, stopped) =
            (self.wish.subscribe(), Ending { killed: Some(Killed::Stopped), ..Ending::default() });
        let absolute = |path: &Path| normalize(&session.plan().resolve(path));
        let prepare = async {
            for (path, text) in &files {
                session.write_file(path, text).await?;
                cell.rewritten.push(absolute(path.as_ref()));
            }
            if let Source::Path(path) = &mut cell.source {
                session.files().read_part(path, 0, 0).await?;
                *path = absolute(path);
            }
            session.python().add_packages(&packages, &self.installs[1]).await
        };
        let prepared = tokio::select! {
            biased;
            _ = wish.wait_for(|it| *it > Wish::Finish) => None,
            prepared = prepare => Some(prepared),
        };
        self.installs[1].finish();
        let Some(()) = prepared.transpose()? else { return Ok(stopped) };
        let mut execution = session.contexts().execute(&context, cell)?;
        loop {
            tokio::select! {
                event = execution.next() => match event? {
                    Event::Ended(ending) => return Ok(ending),
                    // Only the end is waited for.
                    event => _ = self.transcript.send_if_modified(|it| (it.record(event), false).1),
                },
                Ok(()) = wish.changed() => match *wish.borrow() {
                    Wish::Abandon => return Ok(stopped),
                    _ => execution.interrupt(),
                },
            }
        }
    }

    fn has_ended(&self) -> bool {
        self.transcript.borrow().has_ended()
    }

    pub async fn finished(&self) {
        let _ = self.transcript.subscribe().wait_for(Transcript::has_ended).await;
    }

    fn install_step(&self) -> Option<String> {
        self.installs.iter().find_map(Progress::latest)
    }

    /// For a progress report.
    pub fn status(&self) -> String {
        let doing = self.install_step().unwrap_or_else(|| self.transcript.borrow().last_line());
        format!("{} s: {doing}", self.called.elapsed().as_secs())
    }

    pub fn interrupt(&self) {
        self.wish.send_modify(|wish| *wish = Wish::Interrupt.max(*wish));
    }
}
