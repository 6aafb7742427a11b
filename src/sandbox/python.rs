//! Gives commands and contexts one and the same Python.
//!
//! That is the package set of the policy where there is one, else the workspace's `.venv`, else the
//! `python3` on `PATH`. A set is read-only, so it is reached through a layer: a virtual environment in
//! the sandbox's home, which pip can add to. What callers ask for later is laid over whichever it is.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use super::Sandbox;
use crate::error::{ErrorCode, Result};
use crate::guest::wire::Spawn;
use crate::session::interpreter::Contexts;
use crate::session::packages::{self, InstallStatus, Order, Python, Set, check_requested, name_of, python3};
use crate::sync::lock;

type Outcome = Option<Result<Arc<Base>>>;

#[derive(Default)]
pub(crate) struct State {
    pub contexts: Contexts,
    /// Of the policy's packages.
    pub progress: InstallStatus,
    /// The making of the base. One that has failed stays here until a caller has been told.
    base: Mutex<Option<watch::Receiver<Outcome>>>,
    /// What callers have asked for so far. It is held while that is installed.
    asked: tokio::sync::Mutex<Vec<String>>,
    /// Newest last. A context may still be using one that a later one has replaced.
    added: Mutex<Vec<Shared>>,
}

#[derive(Default)]
struct Base {
    layer: Option<PathBuf>,
    set: Option<Shared>,
}

struct Shared {
    set: Set,
    inside: PathBuf,
}

impl Sandbox {
    pub(crate) fn python(&self) -> &State {
        &self.0.python
    }

    /// Without the operator's, a caller's packages make the set.
    fn base_packages(&self) -> (&[String], &[String]) {
        match self.policy() {
            policy if !policy.image.pip_installs.is_empty() => (&[], &[]),
            policy if policy.packages.is_empty() => (&policy.requested_packages, &[]),
            policy => (&policy.packages, &policy.requested_packages),
        }
    }

    /// Checks the policy's packages, and installs them in the background.
    pub(crate) fn begin_installs(&self) -> Result<()> {
        if self.base_packages().0.is_empty() { Ok(()) } else { self.begin_base().map(drop) }
    }

    fn begin_base(&self) -> Result<watch::Receiver<Outcome>> {
        let mut slot = lock(&self.python().base);
        if let Some(making) = &*slot {
            return Ok(making.clone());
        }
        check_requested(&self.policy().requested_packages)?;
        let wanted = Some(self.base_packages().0).filter(|it| !it.is_empty());
        let order = wanted.map(|it| Order::new(it, self.policy())).transpose()?;
        let (sandbox, link, progress) = (self.clone(), self.0.link.clone(), self.python().progress.clone());
        let (outcome, making) = watch::channel(None);
        tokio::spawn(async move {
            let base = tokio::select! {
                base = Box::pin(sandbox.make_base(order)) => base.map(Arc::new),
                _ = link.ended() => Err(link.not_running()),
            };
            progress.finish();
            outcome.send_replace(Some(base));
        });
        Ok(slot.insert(making).clone())
    }

    async fn make_base(self, order: Option<Order>) -> Result<Base> {
        let Some(order) = order else {
            // This one is only for pip's sake, and commands can do without it.
            let python = Python::probe(&self, Spawn::new(python3(["-I", "-", "over", "own"]))).await;
            return Ok(Base { layer: python.ok().map(|it| it.layer), set: None });
        };
        let name = packages::digest(&order.key());
        let python = Python::probe(&self, Spawn::new(python3(["-I", "-", "layer", &name[..12]]))).await?;
        let (policy, progress) = (self.0.policy.clone(), self.python().progress.clone());
        let later = self.base_packages().1.to_vec();
        // An install must not keep the sandbox alive.
        let weak = Arc::downgrade(&self.0);
        drop(self);
        let set = order.fill(&policy, &python, None, &progress).await?;
        let added = match &later[..] {
            [] => None,
            later => Some(Order::new(later, &policy)?.fill(&policy, &python, Some(&set), &progress).await?),
        };
        let this =
            weak.upgrade().map(Self).ok_or_else(|| ErrorCode::SandboxNotRunning.because("it was dropped"))?;
        let shared = this.show(set).await?;
        let site = shared.inside.join(&shared.set.site);
        // Python reads JSON's escapes, and not Rust's.
        let line = format!("import site; site.addsitedir({})\n", serde_json::json!(site.to_string_lossy()));
        this.write_file(python.layer_site.join("_tideyard_set.pth"), line).await?;
        if let Some(added) = added {
            let added = this.show(added).await?;
            lock(&this.python().added).push(added);
        }
        Ok(Base { layer: Some(python.layer), set: Some(shared) })
    }

    async fn show(&self, set: Set) -> Result<Shared> {
        Ok(Shared { inside: self.share(&set.cached.path).await?, set })
    }

    /// With `retry`, a failure counts as told, and the next call tries again.
    async fn base(&self, retry: bool) -> Result<Arc<Base>> {
        let mut making = self.begin_base()?;
        let outcome = making.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        let outcome = outcome.unwrap_or_else(|| Err(self.0.link.not_running()));
        lock(&self.python().base).take_if(|it| retry && outcome.is_err() && it.same_channel(&making));
        outcome
    }

    /// Waits until the sandbox has the packages of its policy.
    pub(crate) async fn installed(&self, retry: bool) -> Result<()> {
        if self.base_packages().0.is_empty() { Ok(()) } else { self.base(retry).await.map(drop) }
    }

    /// Waits for the packages, and adds the variables that lead to them.
    pub(crate) async fn prepare_command(&self, spawn: &mut Spawn) -> Result<()> {
        let names_pip = spawn.program.words().iter().any(|word| word.to_string_lossy().contains("pip"));
        self.prepare(spawn, names_pip).await
    }

    /// A layer takes a start of Python to make. So without the network, where pip is of little use, a
    /// `.venv` that lacks pip is lent one only for a program that `may_use_pip`.
    pub(crate) async fn prepare(&self, spawn: &mut Spawn, may_use_pip: bool) -> Result<()> {
        let (layout, is_online) = (&self.0.layout, self.policy().network.is_on());
        let has_set = !self.base_packages().0.is_empty();
        let venv = if has_set { None } else { layout.venv() };
        let pip_would_fail = match &venv {
            Some((_, has_pip)) => !has_pip && (is_online || may_use_pip),
            None => is_online && layout.has_read_only_venv(),
        };
        let base = if has_set || pip_would_fail { self.base(true).await? } else { Arc::default() };
        let environments: Vec<_> = venv.map(|(venv, _)| venv).into_iter().chain(base.layer.clone()).collect();
        let added =
            lock(&self.python().added).last().map(|it| (it.inside.clone(), it.inside.join(&it.set.site)));
        let user = is_online.then(|| layout.home.join(".local"));
        let prefixes =
            added.iter().map(|(top, _)| top).chain(&environments).chain(base.set.iter().map(|it| &it.inside));
        let programs: Vec<_> = prefixes.chain(&user).map(|it| it.join("bin").into_os_string()).collect();

        let given =
            |spawn: &Spawn, name: &str| spawn.env.iter().rfind(|(it, _)| it == name).map(|it| it.1.clone());
        if let Some((_, site)) = added {
            let others = given(spawn, "PYTHONPATH").or(layout.env.get(OsStr::new("PYTHONPATH")).cloned());
            let entries: Vec<_> = others.into_iter().chain([site.into()]).collect();
            spawn.env.push(("PYTHONPATH".into(), entries.join(OsStr::new(":"))));
        }
        if !programs.is_empty() && given(spawn, "PATH").is_none() {
            let path = [programs, vec![layout.path().into()]].concat().join(OsStr::new(":"));
            let active = environments.first().map(|it| ("VIRTUAL_ENV".into(), it.into()));
            spawn.env.splice(..0, active.into_iter().chain([("PATH".into(), path)]));
        }
        Ok(())
    }

    /// The directory of the packages that callers have added.
    pub(crate) fn added_packages(&self) -> Option<PathBuf> {
        lock(&self.python().added).last().map(|it| it.inside.join(&it.set.site))
    }

    /// Installs a caller's packages, together with those asked for earlier that they do not replace.
    pub(crate) async fn add_packages(&self, requirements: &[String], progress: &InstallStatus) -> Result<()> {
        self.policy().check_packages(requirements)?;
        self.add_own_packages(requirements, progress).await
    }

    /// The same for packages that Tideyard itself names, which need no --allow-install.
    pub(crate) async fn add_own_packages(
        &self,
        requirements: &[String],
        progress: &InstallStatus,
    ) -> Result<()> {
        let base = if self.base_packages().0.is_empty() { Arc::default() } else { self.base(true).await? };
        let mut asked = self.python().asked.lock().await;
        let earlier = if asked.is_empty() { self.base_packages().1 } else { &asked[..] };
        if requirements.iter().all(|it| earlier.contains(it)) {
            return Ok(());
        }
        let names: Vec<_> = requirements.iter().map(|it| name_of(it)).collect();
        let kept = earlier.iter().filter(|it| !names.contains(&name_of(it)));
        let wanted: Vec<_> = kept.chain(requirements).cloned().collect();
        check_requested(&wanted)?;
        let (order, python) = (Order::new(&wanted, self.policy())?, self.survey().await?);
        let below = base.set.as_ref().map(|it| &it.set);
        let set = order.fill(self.policy(), &python, below, progress).await?;
        let shared = self.show(set).await?;
        lock(&self.python().added).push(shared);
        *asked = wanted;
        Ok(())
    }

    /// The Python that commands get now, with its packages.
    pub(crate) async fn survey(&self) -> Result<Python> {
        let mut spawn = Spawn::new(python3(["-", "packages"]));
        self.prepare_command(&mut spawn).await?;
        Python::probe(self, spawn).await
    }
}
