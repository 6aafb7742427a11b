//! The threads on which a server carries connections, at most one for each core.
//!
//! A server decides everything on one thread, and its code relies on that between two awaits. Only work that shares
//! nothing with it but locks and channels may come here.
//!
//! Each worker has a single-threaded runtime of its own, and ends once it has no work. All connections of one sandbox
//! are on the same worker.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak, mpsc};
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinSet;

use crate::sync::lock;

/// How often a worker looks whether it is still needed.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// A new connection takes one turn to be started, one to be seen readable, and one for the tasks that it wakes.
const TURNS_TO_CATCH_UP: usize = 3;

static IS_ENABLED: AtomicBool = AtomicBool::new(false);
/// Each further reference to one is a lane that uses it.
static WORKERS: Mutex<Vec<Arc<Handle>>> = Mutex::new(Vec::new());

/// Without this, work stays on the caller's runtime, as it should for one command and in a program that embeds us.
pub(crate) fn enable() {
    IS_ENABLED.store(true, Ordering::Relaxed);
}

/// Whether this process is a server.
pub(crate) fn is_enabled() -> bool {
    IS_ENABLED.load(Ordering::Relaxed)
}

/// All that runs in one lane at a time is on one thread. Clones are the same lane.
#[derive(Clone, Default)]
pub(crate) struct Lane(Arc<Mutex<Weak<Place>>>);

/// A lane's hold on a worker, for as long as it has work.
struct Place(Arc<Handle>);

impl Lane {
    /// The result completes with `work`, and dropping it ends that. A socket that `work` uses must be made or
    /// registered inside it, or this thread would be woken for each of its events.
    pub fn run(
        &self,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        let Some(place) = self.place() else { return Box::pin(work) };
        let mut task = JoinSet::new();
        task.spawn_on(work, &place.0);
        Box::pin(async move {
            task.join_next().await;
            drop(place);
        })
    }

    /// Returns once the lane's work has seen what happened before the call, on its sockets or to what it waits for.
    pub async fn catch_up(&self) {
        let Some(place) = lock(&self.0).upgrade() else { return };
        let turns = async {
            for _ in 0..TURNS_TO_CATCH_UP {
                // The runtime polls its sockets before it comes back to a task that has yielded.
                tokio::task::yield_now().await;
            }
        };
        let _ = place.0.spawn(turns).await;
    }

    fn place(&self) -> Option<Arc<Place>> {
        if !is_enabled() {
            return None;
        }
        let mut known = lock(&self.0);
        let place = known.upgrade().or_else(|| Some(Arc::new(Place(least_busy()?))))?;
        *known = Arc::downgrade(&place);
        Some(place)
    }
}

/// `None` if there is none, and the host has no room for one.
fn least_busy() -> Option<Arc<Handle>> {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, |cores| cores.get()));
    let mut workers = lock(&WORKERS);
    if workers.len() < *CORES && workers.iter().all(|it| Arc::strong_count(it) > 1) {
        workers.extend(start());
    }
    workers.iter().min_by_key(|it| Arc::strong_count(it)).cloned()
}

fn start() -> Option<Arc<Handle>> {
    // The thread comes first: if it could not be made, a runtime would be dropped in a task, which panics.
    let (hand_over, handed) = mpsc::channel::<(Runtime, Weak<Handle>)>();
    let work = move || {
        if let Ok((runtime, worker)) = handed.recv() {
            runtime.block_on(until_idle(worker));
            runtime.shutdown_background();
        }
    };
    std::thread::Builder::new().name("worker".into()).spawn(work).ok()?;
    let runtime = Builder::new_current_thread().thread_keep_alive(IDLE_INTERVAL).enable_all().build().ok()?;
    let worker = Arc::new(runtime.handle().clone());
    hand_over.send((runtime, Arc::downgrade(&worker))).is_ok().then_some(worker)
}

async fn until_idle(worker: Weak<Handle>) {
    loop {
        tokio::time::sleep(IDLE_INTERVAL).await;
        // A lane takes a worker only under this lock.
        let mut workers = lock(&WORKERS);
        // A task that the lanes' work has left behind may still be delivering bytes.
        if worker.strong_count() <= 1 && Handle::current().metrics().num_alive_tasks() == 0 {
            return workers.retain(|it| Arc::as_ptr(it) != worker.as_ptr());
        }
    }
}
