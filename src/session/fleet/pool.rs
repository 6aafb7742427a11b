//! Sandboxes that nobody has yet: those of `--warm`, and those whose caller could not wait.
//!
//! One leaves the pool once, and never returns after its guest has been told anything. Each holds a
//! share of the operator's limits, as a sandbox does, and gives way to a launch that needs that share.

use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use super::pending::Pending;
use super::preparation::Preparations;
use crate::error::{ErrorCode, Result};
use crate::policy::{Config, FleetLimits, Request, SHELF_LIFE};
use crate::sync::lock;

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How long a sandbox is kept for a caller who was told to ask again.
const CALLERS_TIME: Duration = Duration::from_secs(300);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How many warm sandboxes are made at once, so that a large pool does not crowd out the launches.
const AT_ONCE: usize = 16;

/// A slot of `--max-sandboxes`, and a part of `--max-gpus`.
pub(super) type Share = [OwnedSemaphorePermit; 2];

pub(super) struct Spare {
    pub pending: Pending,
    pub share: Share,
    /// What it is made for: a [`Request::for_warm_sandbox`].
    request: Request,
    is_warm: bool,
    expires: Instant,
}

impl Spare {
    pub fn new(request: Request, pending: Pending, share: Share) -> Self {
        Self { pending, share, request, is_warm: false, expires: Instant::now() + CALLERS_TIME }
    }

    fn gpus(&self) -> usize {
        self.share[1].num_permits()
    }

    /// The failure of one that a caller has asked for is kept, to be told to that caller.
    fn is_useless(&self) -> bool {
        self.pending.is_up() == Some(false) || (self.is_warm && self.pending.failure().is_some())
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

    /// One that is made for this request: a ready one, or else the one that was begun first.
    pub fn take(&self, request: &Request) -> Option<Spare> {
        let spares = &mut lock(&self.state).spares;
        let fitting = spares.iter().enumerate().filter(|(_, it)| it.request == *request && !it.is_useless());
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
        let warm = || state.spares.iter().filter(|it| it.is_warm);
        let at_once = match &state.setback {
            Some((until, ..)) => usize::from(*until <= Instant::now()),
            None => AT_ONCE,
        };
        let room = at_once.saturating_sub(warm().filter(|it| it.pending.is_up().is_none()).count());
        for _ in 0..(self.limits.warm as usize).saturating_sub(warm().count()).min(room) {
            let (Ok(slot), Ok(no_gpus)) =
                (self.slots.clone().try_acquire_owned(), self.gpus.clone().try_acquire_many_owned(0))
            else {
                return;
            };
            // A launch would fail alike, and say why.
            let Ok(pending) = Pending::start(config, &self.images) else { return };
            let spare = Spare::new(request.clone(), pending, [slot, no_gpus]);
            state.spares.push(Spare { is_warm: true, expires: Instant::now() + SHELF_LIFE, ..spare });
        }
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
        if let Some(failure) = spent.iter().find_map(|it| it.pending.failure().filter(|_| it.is_warm)) {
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
