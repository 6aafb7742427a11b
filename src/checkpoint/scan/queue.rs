//! Shares a scan's directories among threads, and joins their listings into a tree.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::super::snapshot::{Directory, Listing};
use super::super::tree::{self, Entry, Node};
use super::{Job, Missing, Scan};
use crate::error::{Error, Result};
use crate::sync::lock;

const MAX_THREADS: usize = 8;

#[derive(Default)]
struct Queue<'a> {
    waiting: Vec<Job<'a>>,
    running: usize,
    done: HashMap<PathBuf, Result<Listing, Missing>>,
    failure: Option<Error>,
}

impl<'a> Scan<'a> {
    pub(super) fn run(&self, first: Job<'a>) -> Result<Arc<Directory>> {
        let queue = Mutex::new(Queue { waiting: vec![first], ..Queue::default() });
        let (threads, changed) =
            (std::thread::available_parallelism().map_or(1, usize::from), Condvar::new());
        std::thread::scope(|scope| {
            // Where no thread can be had, this one does it all.
            for _ in 1..threads.min(MAX_THREADS) {
                let _ = std::thread::Builder::new().spawn_scoped(scope, || self.work(&queue, &changed));
            }
            self.work(&queue, &changed);
        });
        let Queue { mut done, failure, .. } = queue.into_inner().unwrap_or_else(PoisonError::into_inner);
        failure.map_or(Ok(()), Err)?;
        self.seal(Path::new(""), &mut done)?.map_err(|_| {
            let root = self.contents.workspace.access.root.display();
            Error::io(format!("read {root}"), rustix::io::Errno::ACCESS)
        })
    }

    fn work(&self, queue: &Mutex<Queue<'a>>, changed: &Condvar) {
        let mut state = lock(queue);
        while state.failure.is_none() && (state.running > 0 || !state.waiting.is_empty()) {
            let Some(job) = state.waiting.pop() else {
                state = changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.running += 1;
            drop(state);
            let path = job.path.clone();
            let found = |inner: Job<'a>| {
                lock(queue).waiting.push(inner);
                changed.notify_one();
            };
            let listed = match self.list(job, &found) {
                Ok(listing) => Ok(Ok(listing)),
                Err(failure) => self.classify(&path, failure).map(Err),
            };
            state = lock(queue);
            state.running -= 1;
            match listed {
                Ok(listed) => _ = state.done.insert(path, listed),
                Err(error) => state.failure = Some(error),
            }
        }
        changed.notify_all();
    }

    /// Hashes a directory's listing, after those of the directories in it.
    fn seal(
        &self,
        path: &Path,
        done: &mut HashMap<PathBuf, Result<Listing, Missing>>,
    ) -> Result<Result<Arc<Directory>, Missing>> {
        let mut listing = match done.remove(path).unwrap_or(Err(None)) {
            Ok(listing) => listing,
            Err(missing) => return Ok(Err(missing)),
        };
        let (Listing { entries, inner, unwatched, .. }, mut gone) = (&mut listing, Vec::new());
        for (at, Entry { name, node, .. }) in
            entries.iter_mut().enumerate().filter(|it| it.1.node.is_directory())
        {
            let sealed = match inner.get(&*name) {
                Some(same) => Ok(same.clone()),
                None => self.seal(&path.join(&*name), done)?,
            };
            unwatched.extend(sealed.is_err().then(|| name.clone()));
            match sealed {
                Ok(directory) => {
                    *node = directory.node();
                    inner.insert(name.clone(), directory);
                }
                Err(Some(reason)) => *node = Node::LeftOut(reason),
                Err(None) => gone.push(at),
            }
        }
        gone.into_iter().rev().for_each(|at| _ = entries.remove(at));
        let tree = self.contents.keep(&tree::encode(entries))?;
        Ok(Ok(Arc::new(Directory::new(path, listing, tree))))
    }
}
