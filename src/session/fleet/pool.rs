//! Sandboxes that nobody has yet: those of `--warm` and `--preload`, and those whose caller could not wait.
//!
//! One leaves the pool once, and never returns after its guest has been told anything. Each holds a
//! share of the operator's limits, as a sandbox does, and gives way to a launch that needs that share.
//!
//! A preloaded one serves the next launch with the same template and limits, and none that has its own variables,
//! secrets, packages, volumes, snapshot or GPUs. It keeps the image that it started on.

use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use super::pending::Pending;
use super::preparation::Preparations;
use crate::error::{ErrorCode, Result};
use crate::policy::{Basis, Config, FleetLimits, Request, SHELF_LIFE};
use crate::sync::lock;

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How long a sandbox is kept for a caller who was told to ask again.
const CALLERS_TIME: Duration = Duration::from_secs(300);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How many warm sandboxes are made at once, so that a large pool does not crowd out the launches.
const AT_ONCE: usize = 16;

/// A slot of `--max-sandboxes`, and a part of `--max-gpus`.
pub(super) type Share = [OwnedSemaphorePermit; 2];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// Its caller was told to ask again.
    Retry,
    Warm,
    Preloaded,
}

pub(super) struct Spare {
    pub pending: Pending,
    pub share: Share,
    /// What it is made for: a [`Request::for_warm_sandbox`].
    request: Request,
    purpose: Purpose,
    /// Of one that was made ahead, from before it was begun.
    basis: Option<Basis>,
    expires: Instant,
}

impl Spare {
    pub fn new(request: Request, pending: Pending, share: Share) -> Self {
        let expires = Instant::now() + CALLERS_TIME;
        Self { pending, share, request, purpose: Purpose::Retry, basis: None, expires }
    }

    fn is_preloaded_for(&self, request: &Request, basis: &Basis) -> bool {
        self.purpose == Purpose::Preloaded && self.request == *request && !self.is_outdated(basis)
    }

    fn is_outdated(&self, now: &Basis) -> bool {
        self.basis.as_ref().is_some_and(|then| then != now)
    }

    fn gpus(&self) -> usize {
        self.share[1].num_permits()
    }

    /// The failure of one that a caller has asked for is kept, to be told to that caller.
    fn is_useless(&self) -> bool {
        self.pending.is_up() == Some(false)
            || (self.purpose != Purpose::Retry && self.pending.failure().is_some())
    }
}

pub(super) struct Pool {
    pub images: Preparations,
    limits: FleetLimits,
    slots: Arc<Semaphore>,
    gpus: Arc<Semaphore>,
    state: Mutex<State>,
    upkeep: Once,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    spares: Vec<Spare>,
    /// What the warm ones are made for.
    usual: Option<(Request, Config)>,
    /// What the preloaded ones are made for.
    preloaded: Option<(Request, Config, Basis)>,
    /// After a failure: until when none is made, how long that is, and what the operator was told.
    setback: Option<(Instant, Duration, String)>,
}

impl Pool {
    pub fn new(limits: FleetLimits) -> Arc<Self> {
        Arc::new(Self {
            images: Preparations::default(),
            slots: Arc::new(Semaphore::new(limits.max_sandboxes as usize)),
            gpus: Arc::new(Semaphore::new(limits.max_gpus as usize)),
            state: Mutex::default(),
            upkeep: Once::new(),
            limits,
        })
    }

    pub fn is_closed(&self) -> bool {
        self.slots.is_closed()
    }

    /// Brings the warm sandboxes up to their number, and keeps them there.
    pub fn keep_warm(self: &Arc<Self>, usual: impl FnOnce() -> Option<(Request, Config)>) {
        let mut state = lock(&self.state);
        state.usual = state.usual.take().or_else(usual);
        self.refill(&mut state);
        self.begin_upkeep();
    }

    /// From the next upkeep on, so as not to slow the launch at hand, keeps sandboxes whose interpreter is ready.
    /// They take the place of those for another request, or on another basis.
    pub fn keep_preloaded(self: &Arc<Self>, request: Request, config: Config) {
        let basis = Basis::of(&config);
        lock(&self.state).preloaded = Some((request, config, basis));
        self.begin_upkeep();
    }

    /// The oldest, whose imports have come furthest.
    pub fn take_preloaded(&self, request: &Request, basis: &Basis) -> Option<Spare> {
        let fits = |it: &mut Spare| it.is_preloaded_for(request, basis) && !it.is_useless();
        lock(&self.state).spares.extract_if(.., fits).next()
    }

    /// One that is made for this request: a ready one, or else the one that was begun first.
    pub fn take(&self, request: &Request, config: &Config) -> Option<Spare> {
        let basis = Basis::of(config);
        let is_like = |it: &Spare| it.purpose != Purpose::Preloaded && it.request == *request;
        let spares = &mut lock(&self.state).spares;
        for outdated in spares.iter_mut().filter(|it| is_like(it) && it.is_outdated(&basis)) {
            outdated.expires = Instant::now();
        }
        let fits = |it: &Spare| is_like(it) && !it.is_outdated(&basis) && !it.is_useless();
        let fitting = spares.iter().enumerate().filter(|(_, it)| fits(it));
        let (at, _) = fitting.min_by_key(|(_, it)| it.pending.is_up().is_none())?;
        Some(spares.remove(at))
    }

    /// Keeps one that is still being made for its caller's next try.
    pub fn put_back(self: &Arc<Self>, Spare { pending, share, request, .. }: Spare) {
        let mut state = lock(&self.state);
        if !self.is_closed() {
            state.spares.insert(0, Spare::new(request, pending, share));
            self.begin_upkeep();
        }
    }

    /// A share for a sandbox with so many GPUs. If none is free, a spare sandbox gives up its own.
    pub async fn share(&self, gpus: u32) -> Result<Share> {
        let gpus = self.gpus(gpus).await?;
        let displaced = {
            let mut state = lock(&self.state);
            match self.slots.clone().try_acquire_owned() {
                Ok(slot) => return Ok([slot, gpus]),
                Err(_) if self.is_closed() => return Err(super::shut_down()),
                Err(_) => state.spares.pop(),
            }
        };
        let Spare { pending, share: [slot, _], .. } = displaced.ok_or_else(|| {
            let most = self.limits.max_sandboxes;
            ErrorCode::LimitReached
                .because(format!("{most} sandboxes are running, which is the operator's --max-sandboxes"))
                .advise("end one with terminate_sandbox")
        })?;
        pending.discard().await;
        Ok([slot, gpus])
    }

    async fn gpus(&self, wanted: u32) -> Result<OwnedSemaphorePermit> {
        let most = self.limits.max_gpus;
        loop {
            let displaced = {
                let spares = &mut lock(&self.state).spares;
                if let Ok(gpus) = self.gpus.clone().try_acquire_many_owned(wanted) {
                    return Ok(gpus);
                }
                let free = self.gpus.available_permits() + spares.iter().map(Spare::gpus).sum::<usize>();
                let holder = spares.iter().rposition(|it| it.gpus() > 0).filter(|_| free >= wanted as usize);
                spares.remove(holder.ok_or_else(|| {
                    let code =
                        if wanted > most { ErrorCode::PermissionDenied } else { ErrorCode::LimitReached };
                    code.because(format!(
                        "`gpu_count` is {wanted}, and {free} of the operator's --max-gpus of {most} are free"
                    ))
                    .advise("ask for fewer, or end a sandbox that holds some")
                })?)
            };
            discard(vec![displaced]).await;
        }
    }

    fn refill(&self, state: &mut State) {
        let Some((request, config)) = &state.usual else { return };
        let warm = || state.spares.iter().filter(|it| it.purpose == Purpose::Warm);
        let at_once = match &state.setback {
            Some((until, ..)) => usize::from(*until <= Instant::now()),
            None => AT_ONCE,
        };
        let room = at_once.saturating_sub(warm().filter(|it| it.pending.is_up().is_none()).count());
        for _ in 0..(self.limits.warm as usize).saturating_sub(warm().count()).min(room) {
            let Some(share) = self.free_share() else { return };
            let basis = Some(Basis::of(config));
            // A launch would fail alike, and say why.
            let Ok(pending) = Pending::start(config, &self.images) else { return };
            let spare = Spare::new(request.clone(), pending, share);
            state.spares.push(Spare {
                purpose: Purpose::Warm,
                basis,
                expires: Instant::now() + SHELF_LIFE,
                ..spare
            });
        }
    }

    /// Begins one at most, since each keeps a core busy.
    fn refill_preloaded(&self, state: &mut State) -> Option<()> {
        let (request, config, basis) = state.preloaded.as_ref()?;
        let count = state.spares.iter().filter(|it| it.purpose == Purpose::Preloaded).count();
        let share = self.free_share().filter(|_| count < self.limits.warm.max(1) as usize)?;
        let spare = Spare::new(request.clone(), Pending::start_preloaded(config, &self.images).ok()?, share);
        state.spares.push(Spare {
            purpose: Purpose::Preloaded,
            basis: Some(basis.clone()),
            expires: Instant::now() + SHELF_LIFE,
            ..spare
        });
        Some(())
    }

    /// One without GPUs.
    fn free_share(&self) -> Option<Share> {
        Some([
            self.slots.clone().try_acquire_owned().ok()?,
            self.gpus.clone().try_acquire_many_owned(0).ok()?,
        ])
    }

    fn begin_upkeep(self: &Arc<Self>) {
        let upkeep = async |pool: Weak<Self>| loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            let Some(spent) = pool.upgrade().filter(|it| !it.is_closed()).map(|it| it.tend()) else { return };
            discard(spent).await;
        };
        self.upkeep.call_once(|| drop(tokio::spawn(upkeep(Arc::downgrade(self)))));
    }

    /// Takes out what is spent, and begins what is missing.
    fn tend(&self) -> Vec<Spare> {
        let (mut state, now) = (lock(&self.state), Instant::now());
        let mut spent: Vec<Spare> = state.spares.extract_if(.., |it| it.is_useless()).collect();
        // One at a time, so that those of one age do not leave the pool empty.
        spent.extend(state.spares.extract_if(.., |it| it.expires <= now).next());
        // After a failure, or a long time with no caller and no --warm, the next launch asks for them anew.
        let is_last = |it: &Spare| it.is_useless() || self.limits.warm == 0;
        if spent.iter().any(|it| it.purpose == Purpose::Preloaded && is_last(it)) {
            state.preloaded = None;
        }
        let State { spares, preloaded, .. } = &mut *state;
        let is_wanted = |it: &Spare| {
            preloaded.as_ref().is_some_and(|(request, _, basis)| it.is_preloaded_for(request, basis))
        };
        spent.extend(spares.extract_if(.., |it| it.purpose == Purpose::Preloaded && !is_wanted(it)));
        if let Some(failure) =
            spent.iter().find_map(|it| it.pending.failure().filter(|_| it.purpose == Purpose::Warm))
        {
            let (_, pause, told) = state.setback.take().unwrap_or((now, UPKEEP_INTERVAL, String::new()));
            let (pause, reason) = ((pause * 2).min(LONGEST_PAUSE), failure.to_string());
            if reason != told {
                crate::operator::warn(format!("--warm cannot keep a sandbox ready: {reason}"));
            }
            state.setback = Some((now + pause, pause, reason));
        } else if let Some((until, ..)) = state.setback
            && state.spares.iter().any(|it| it.expires >= until + SHELF_LIFE && it.pending.is_up().is_some())
        {
            state.setback = None;
        }
        self.refill(&mut state);
        self.refill_preloaded(&mut state);
        spent
    }

    /// Gives out nothing from now on. The future ends every spare sandbox.
    pub fn close(&self) -> impl Future<Output = ()> + use<> {
        let mut state = lock(&self.state);
        self.slots.close();
        discard(std::mem::take(&mut state.spares))
    }
}

async fn discard(spares: Vec<Spare>) {
    let each = spares.into_iter().map(async |Spare { pending, share, .. }| {
        pending.discard().await;
        drop(share);
    });
    each.collect::<JoinSet<()>>().join_all().await;
}
