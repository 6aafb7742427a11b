//! Gives commands and contexts one and the same Python.
//!
//! That is the package set of the policy where there is one, else the workspace's `.venv`, else the
//! `python3` on `PATH`. A set is read-only, so it is reached through a layer: a virtual environment in
//! the sandbox's home, which pip can add to. What callers ask for later is laid over whichever it is.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::watch;

use super::packages::{
    self, DeferredSet, Order, OwnCopy, Placed, Python, Set, check_requested, name_of, python3, site_line,
};
use crate::error::{ErrorCode, Result};
use crate::plan::Rootfs;
use crate::policy::built_in;
use crate::progress::Progress;
use crate::sandbox::{Command, Sandbox};
use crate::sync::lock;

type Outcome = Option<Result<Arc<Base>>>;

pub(crate) struct PythonEnvironment {
    pub sandbox: Sandbox,
    /// Of the policy's packages.
    pub progress: Progress,
    /// What it starts with: the base, and what is laid over that.
    sets: [Vec<String>; 2],
    /// The install of the base. A failure stays here until a caller has been told.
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
    deferred: DeferredSet,
}

struct Shared {
    set: Arc<Set>,
    inside: PathBuf,
}

impl PythonEnvironment {
    pub(super) fn new(sandbox: Sandbox) -> Self {
        #[cfg(feature = "images")]
        let saved = sandbox.saved_packages();
        #[cfg(not(feature = "images"))]
        let saved: Vec<Vec<String>> = Vec::new();
        // Without the operator's, a caller's packages make the base.
        let policy = sandbox.policy();
        let all = std::iter::once(&policy.packages).chain(&saved).chain([&policy.requested_packages]);
        let mut all = all.filter(|it| !it.is_empty() && policy.image.pip_installs.is_empty());
        let first = all.next().cloned().unwrap_or_default();
        let sets = [first, all.fold(Vec::new(), |earlier, later| merged(&earlier, later))];
        let (progress, base, asked, added) = Default::default();
        let this = Self { sandbox, progress, sets, base, asked, added };
        #[cfg(feature = "images")]
        this.list_for_snapshots(&this.sets[1]);
        this
    }

    fn base_packages(&self) -> (&[String], &[String]) {
        (&self.sets[0], &self.sets[1])
    }

    /// Set by set, so that a sandbox from a snapshot finds each in the cache.
    #[cfg(feature = "images")]
    fn list_for_snapshots(&self, added: &[String]) {
        let base = self.sandbox.policy().packages.is_empty().then(|| self.sets[0].clone());
        let sets = base.into_iter().chain([added.to_vec()]);
        self.sandbox.set_callers_packages(sets.filter(|it| !it.is_empty()).collect());
    }

    /// Checks the policy's packages, and installs them in the background.
    pub fn begin_installs(self: &Arc<Self>) -> Result<()> {
        if self.base_packages().0.is_empty() { Ok(()) } else { self.begin_base().map(drop) }
    }

    fn begin_base(self: &Arc<Self>) -> Result<watch::Receiver<Outcome>> {
        let mut slot = lock(&self.base);
        if let Some(making) = &*slot {
            return Ok(making.clone());
        }
        check_requested(&self.sandbox.policy().requested_packages)?;
        let deferred = built_in::deferred(self.base_packages().0);
        let mut wanted = self.base_packages().0.to_vec();
        wanted.retain(|it| deferred.iter().all(|other| other.requirement != it));
        let order = (!wanted.is_empty()).then(|| Order::new(&wanted, self.sandbox.policy())).transpose()?;
        let (this, link, progress) = (self.clone(), self.sandbox.link().clone(), self.progress.clone());
        let (outcome, making) = watch::channel(None);
        let (diagnostics, began) = (self.sandbox.diagnostics().clone(), Instant::now());
        tokio::spawn(async move {
            let mut make = Box::pin(this.make_base(order, &deferred));
            let (base, was_cut_short) = tokio::select! {
                base = &mut make => (base.map(Arc::new), false),
                _ = link.ended() => (Err(link.not_running()), true),
            };
            progress.finish();
            diagnostics.step("packages", began);
            outcome.send_replace(Some(base));
            // So large a set may outlast each sandbox that wants it, and would then never be finished.
            if was_cut_short && !deferred.is_empty() {
                let _ = make.await;
            }
        });
        Ok(slot.insert(making).clone())
    }

    async fn make_base(
        self: Arc<Self>,
        order: Option<Order>,
        deferred: &[built_in::Deferred],
    ) -> Result<Base> {
        let Some(order) = order else {
            // This one is only for pip's sake, and commands can do without it.
            let python = Python::probe(&self.sandbox, python3(["-I", "-", "over", "own"])).await;
            return Ok(Base { layer: python.ok().map(|it| it.layer), ..Base::default() });
        };
        let name = packages::digest(&order.key());
        let python = Python::probe(&self.sandbox, python3(["-I", "-", "layer", &name[..12]])).await?;
        let (config, progress) = (self.sandbox.config().clone(), self.progress.clone());
        let later = self.base_packages().1.to_vec();
        // An install must not keep the sandbox alive.
        let weak = Arc::downgrade(&self);
        drop(self);
        let set = order.fill(&config, &python, None, &progress).await?;
        let added = match &later[..] {
            [] => None,
            later => {
                Some(Order::new(later, &config.policy)?.fill(&config, &python, Some(&set), &progress).await?)
            }
        };
        let this = weak.upgrade().ok_or_else(|| ErrorCode::SandboxNotRunning.because("it was dropped"))?;
        let shared = this.show(set).await?;
        let site = shared.inside.join(&shared.set.site);
        this.sandbox.files().write(python.layer_site.join("_tideyard_set.pth"), site_line(&site)).await?;
        if let Some(added) = added {
            let added = this.show(added).await?;
            lock(&this.added).push(added);
        }
        let layer = Some(python.layer.clone());
        let deferred = DeferredSet::begin(&this.sandbox, deferred, python, shared.set.clone()).await?;
        Ok(Base { layer, set: Some(shared), deferred })
    }

    async fn show(&self, set: Set) -> Result<Shared> {
        Ok(Shared { inside: self.sandbox.files().share(&set.cached.path).await?, set: set.into() })
    }

    /// With `retry`, a failure counts as told, and the next call tries again.
    async fn base(self: &Arc<Self>, retry: bool) -> Result<Arc<Base>> {
        let mut making = self.begin_base()?;
        let outcome = making.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        let outcome = outcome.unwrap_or_else(|| Err(self.sandbox.link().not_running()));
        lock(&self.base).take_if(|it| retry && outcome.is_err() && it.same_channel(&making));
        outcome
    }

    /// Waits until the sandbox has the packages of its policy.
    pub async fn installed(self: &Arc<Self>, retry: bool) -> Result<()> {
        if self.base_packages().0.is_empty() { Ok(()) } else { self.base(retry).await.map(drop) }
    }

    /// If the policy has a set that `is_wanted`, has Python import from a writable copy of it.
    pub async fn import_from_copy(
        self: &Arc<Self>,
        copy: &OwnCopy,
        is_wanted: impl FnOnce(&Set) -> bool,
    ) -> Result<Option<Placed>> {
        let base = if self.base_packages().0.is_empty() { Arc::default() } else { self.base(true).await? };
        let (Some(layer), Some(Shared { set, .. })) = (&base.layer, &base.set) else { return Ok(None) };
        if !is_wanted(set) {
            return Ok(None);
        }
        let placed = copy.place(&self.sandbox, &set.cached).await?;
        // Python reads these files in the order of their names, so this one comes before the set's.
        let file = layer.join(&set.site).join("_tideyard_copy.pth");
        self.sandbox.files().write(file, site_line(&placed.path.join(&set.site))).await?;
        Ok(Some(placed))
    }

    /// Waits for the packages, and gives a command the variables that lead to them.
    pub async fn prepare(self: &Arc<Self>, command: Command) -> Result<Command> {
        let names_pip = command.words().iter().any(|word| word.to_string_lossy().contains("pip"));
        self.prepare_with(command, names_pip).await
    }

    /// A layer takes a start of Python to make. So without the network, where pip is of little use, a
    /// `.venv` that lacks pip is lent one only for a program that `may_use_pip`.
    pub async fn prepare_with(self: &Arc<Self>, mut command: Command, may_use_pip: bool) -> Result<Command> {
        let (plan, is_online) = (self.sandbox.plan(), self.sandbox.policy().network.is_on());
        let usual = |name: &str| self.sandbox.env().get(OsStr::new(name));
        let path = usual("PATH").cloned().unwrap_or_default();
        let is_read_only_venv =
            |entry: PathBuf| entry.parent().and_then(|it| plan.toolchains.get(it)) == Some(&"venv");
        let has_set = !self.base_packages().0.is_empty();
        let venv = if has_set { None } else { plan.venv() };
        let pip_would_fail = match &venv {
            Some((_, has_pip)) => !has_pip && (is_online || may_use_pip),
            None => is_online && std::env::split_paths(&path).any(is_read_only_venv),
        };
        let base = if has_set || pip_would_fail { self.base(true).await? } else { Arc::default() };
        let environments: Vec<_> = venv.map(|(venv, _)| venv).into_iter().chain(base.layer.clone()).collect();
        let added = lock(&self.added).last().map(|it| (it.inside.clone(), it.inside.join(&it.set.site)));
        // Where installers put programs. If the user's PATH has it, it keeps its place there.
        let user = Some(plan.home.join(".local"))
            .filter(|user| std::env::split_paths(&path).all(|it| it != user.join("bin")));
        let is_inherited =
            plan.rootfs == Rootfs::Host && !self.sandbox.policy().env.contains_key(OsStr::new("PATH"));
        let last =
            user.as_ref().filter(|_| is_inherited && !is_online).map(|it| it.join("bin").into_os_string());
        let user = user.filter(|_| is_online);
        let prefixes = added
            .iter()
            .map(|(top, _)| top)
            .chain(&environments)
            .chain(base.set.iter().map(|it| &it.inside))
            .chain(base.deferred.inside());
        let programs: Vec<_> = prefixes.chain(&user).map(|it| it.join("bin").into_os_string()).collect();

        if let Some((_, site)) = added {
            let others = command.variable("PYTHONPATH").or(usual("PYTHONPATH")).cloned();
            let entries: Vec<_> = others.into_iter().chain([site.into()]).collect();
            command = command.env("PYTHONPATH", entries.join(OsStr::new(":")));
        }
        if (!programs.is_empty() || last.is_some()) && command.variable("PATH").is_none() {
            let active = environments.first().filter(|_| command.variable("VIRTUAL_ENV").is_none());
            command = command.envs(active.map(|it| ("VIRTUAL_ENV", it)));
            command = command
                .env("PATH", [programs, vec![path], Vec::from_iter(last)].concat().join(OsStr::new(":")));
        }
        Ok(command)
    }

    /// The directory of the packages that callers have added.
    pub fn added_packages(&self) -> Option<PathBuf> {
        lock(&self.added).last().map(|it| it.inside.join(&it.set.site))
    }

    /// Installs a caller's packages, together with those asked for earlier that they do not replace.
    pub async fn add_packages(self: &Arc<Self>, requirements: &[String], progress: &Progress) -> Result<()> {
        self.sandbox.policy().check_packages(requirements)?;
        self.add_own_packages(requirements, progress).await
    }

    /// The same for packages that Tideyard itself names, which need no --allow-install.
    pub async fn add_own_packages(
        self: &Arc<Self>,
        requirements: &[String],
        progress: &Progress,
    ) -> Result<()> {
        let base = if self.base_packages().0.is_empty() { Arc::default() } else { self.base(true).await? };
        let mut asked = self.asked.lock().await;
        let earlier = if asked.is_empty() { self.base_packages().1 } else { &asked[..] };
        if requirements.iter().all(|it| earlier.contains(it)) {
            return Ok(());
        }
        let wanted = merged(earlier, requirements);
        check_requested(&wanted)?;
        let (order, python) = (Order::new(&wanted, self.sandbox.policy())?, self.survey().await?);
        let below = base.set.as_ref().map(|it| &*it.set);
        let set = order.fill(self.sandbox.config(), &python, below, progress).await?;
        let shared = self.show(set).await?;
        lock(&self.added).push(shared);
        #[cfg(feature = "images")]
        self.list_for_snapshots(&wanted);
        *asked = wanted;
        Ok(())
    }

    /// The Python that commands get now, with its packages.
    pub async fn survey(self: &Arc<Self>) -> Result<Python> {
        Python::probe(&self.sandbox, self.prepare(python3(["-", "packages"])).await?).await
    }
}

/// The later requirements, after the earlier ones that they do not replace.
fn merged(earlier: &[String], later: &[String]) -> Vec<String> {
    let names: Vec<_> = later.iter().map(|it| name_of(it)).collect();
    earlier.iter().filter(|it| !names.contains(&name_of(it))).chain(later).cloned().collect()
}
