//! The directory in which one server keeps its sandboxes, templates, secrets and volumes, for the server after it.
//!
//! A server locks one as a whole, so two that run at once share nothing.
//!
//! All are in `serve/` of the store, which only the user can read. Nothing is encrypted or flushed. Each JSON file is
//! replaced whole before a change is acknowledged, and one that cannot be read is left as it is, with a warning. `N`
//! is one server's directory.
//!
//! - `FORMAT`: the version of this layout. Any other is refused.
//! - `ca.pem`, `ca.key`: the local CA, which all servers share. It is not the gateway's CA.
//! - `N/lock`, `N/server.json`: the lock, and the [`Owner`], whose key's digest is BLAKE3.
//! - `N/ca-bundle.pem`, `N/ca-extra.pem`, `N/port-names/`: what the printed variables name, written at each start.
//! - `N/sandboxes/ID.json`, `N/logs/ID.json`: a sandbox's [`Record`], and the log of its earlier starts.
//! - `N/files/ID/`: its `home`, `workspace`, `tmp` and `var-tmp`, and an image's writable `layer`, or without an
//!   image what root has written, in `root`. Without a record, it is deleted.
//! - `N/templates/`, `N/build-logs/`, `N/snapshots/`: see `templates/catalog.rs`.
//! - `N/secrets/ID.json`: what is `shown` of a secret, and its last four `values`, since a host may still echo an
//!   earlier one.
//! - `N/volumes/ID.json`: `id`, `name`, `token`, `is_operators` and `is_destroyed`. The files are those of the
//!   store's volume `ID`, beside which `staging-N/` has unfinished uploads and removals.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::FlockOperation;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::record::Record;
use super::templates::catalog::Template;
use crate::error::{Error, Result};
use crate::host::store::{Store, check_format, make_private, remove_tree, replace_private};
use crate::host::{all_children, children};
use crate::image::Images;
use crate::server::http::Token;
use crate::sync::on_thread;

const FORMAT: &str = "1";
const PARENT: &str = "serve";
const OWNER: &str = "server.json";
const FILES: &str = "files";
const SNAPSHOTS: &str = "snapshots";
/// How long to wait for a server that has given up our address, and is still ending.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);

/// Each is a directory of JSON files, named by id.
#[derive(Clone, Copy)]
pub enum Kind {
    Sandboxes,
    Logs,
    Secrets,
    Volumes,
    Templates,
    BuildLogs,
}

/// The server that has a directory, or had it last.
#[derive(Serialize, Deserialize)]
pub(crate) struct Owner {
    address: SocketAddr,
    /// Of its API key. Absent under `--no-auth`.
    key_digest: Option<String>,
    /// The server made the key, so no later one can be expected to have it.
    is_key_made: bool,
}

pub(crate) struct StateDirectory {
    /// Has no links in it.
    path: PathBuf,
    _lock: File,
}

impl Kind {
    const ALL: [Self; 6] =
        [Self::Sandboxes, Self::Logs, Self::Secrets, Self::Volumes, Self::Templates, Self::BuildLogs];

    fn name(self) -> &'static str {
        match self {
            Self::Sandboxes => "sandboxes",
            Self::Logs => "logs",
            Self::Secrets => "secrets",
            Self::Volumes => "volumes",
            Self::Templates => "templates",
            Self::BuildLogs => "build-logs",
        }
    }
}

impl Owner {
    pub fn new(address: SocketAddr, key: Token, is_key_made: bool) -> Self {
        Self { address, key_digest: key.digest(), is_key_made }
    }

    /// What was stored under a key that the operator chose is for that key alone, and what was stored under
    /// any key is never served without one.
    fn may_succeed(&self, last: &Self) -> bool {
        self.key_digest == last.key_digest || (last.is_key_made && self.key_digest.is_some())
    }
}

/// The parent of all servers' directories, locked against others that would pick or clean one.
pub(crate) fn lock_parent(store: &Store) -> Result<(PathBuf, File)> {
    let path = store.data.join(PARENT);
    store.check()?;
    check_format(&path, FORMAT)?;
    let lock =
        File::open(&path).and_then(|file| file.lock().map(|()| file)).map_err(failed("lock", &path))?;
    Ok((path, lock))
}

fn numbered(parent: &Path) -> Vec<PathBuf> {
    let number = |path: &PathBuf| path.file_name()?.to_str()?.parse::<u32>().ok();
    let mut all = Vec::from_iter(children(parent).filter(|it| number(it).is_some()));
    all.sort_by_key(number);
    all
}

fn failed(verb: &str, path: &Path) -> impl Fn(io::Error) -> Error + use<> {
    let attempt = format!("{verb} {}", path.display());
    move |error| Error::io(&attempt, error)
}

fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    // The parser's own message could quote a secret.
    let damaged =
        |error: serde_json::Error| io::Error::other(format!("it is damaged at column {}", error.column()));
    serde_json::from_slice(&fs::read(path)?).map_err(damaged)
}

/// Removes the sandboxes that have expired while no server had them, or `all` of those. Returns what it removed.
pub(crate) fn clean(store: &Store, all: bool, older_than: Option<Duration>) -> Result<Vec<PathBuf>> {
    if !store.data.join(PARENT).exists() {
        return Ok(Vec::new());
    }
    let ((parent, _lock), mut removed) = (lock_parent(store)?, Vec::new());
    let is_old = |record: &Record| {
        let idle = jiff::Timestamp::now().duration_since(record.end).try_into().unwrap_or(Duration::ZERO);
        older_than.is_none_or(|age| idle >= age)
    };
    for state in numbered(&parent).iter().filter_map(|it| StateDirectory::try_lock(it).ok()) {
        for files in state.forget_sandboxes(|it| it.has_expired() || (all && is_old(it))) {
            remove_tree(&files).map_err(failed("remove", &files))?;
            removed.push(files);
        }
    }
    Ok(removed)
}

/// The ids of the images of all stored sandboxes and templates, which need theirs as much as a running sandbox does.
pub(crate) fn needed_images(store: &Store) -> Result<BTreeSet<String>> {
    let (parent, mut ids) = (store.data.join(PARENT), BTreeSet::new());
    for state in all_children(&parent).map_err(failed("list", &parent))?.iter().filter(|it| it.is_dir()) {
        ids.extend(read_every::<Record>(state, Kind::Sandboxes)?.into_iter().filter_map(|it| it.image));
        for template in read_every::<Template>(state, Kind::Templates)? {
            ids.extend(template.products().filter_map(|it| it.image.clone()));
        }
    }
    Ok(ids)
}

/// Passes over a file that is gone or damaged, but not over one that could be read at another time.
fn read_every<T: DeserializeOwned>(state: &Path, kind: Kind) -> Result<Vec<T>> {
    let (directory, mut all) = (state.join(kind.name()), Vec::new());
    for path in all_children(&directory).map_err(failed("list", &directory))? {
        match fs::read(&path) {
            Ok(bytes) => all.extend(serde_json::from_slice::<T>(&bytes).ok()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(failed("read", &path)(error)),
        }
    }
    Ok(all)
}

/// Removes the images that nothing wants any more. What a failure leaves goes with the next sweep.
pub(super) async fn sweep_images() {
    let sweep = || {
        let store = Store::locate()?;
        if !store.data.join("images").exists() {
            return Ok(());
        }
        Images::open(&store)?.sweep(&|| needed_images(&store))
    };
    on_thread(sweep).await.unwrap_or_else(crate::operator::warn);
}

impl StateDirectory {
    /// Takes the directory that an earlier server has left, or else a new one. It also frees what has expired
    /// in the others that no server has.
    pub fn claim(store: &Store, owner: &Owner) -> Result<Self> {
        let (parent, _lock) = lock_parent(store)?;
        let (mut free, mut garbage) = (Vec::new(), Vec::new());
        for path in numbered(&parent) {
            let last = read_json::<Owner>(&path.join(OWNER)).ok();
            let had_address = last.as_ref().is_some_and(|it| it.address == owner.address);
            let Some(state) =
                Self::lock_within(&path, if had_address { HANDOVER_TIMEOUT } else { Duration::ZERO })?
            else {
                continue;
            };
            garbage.extend(state.forget_sandboxes(Record::has_expired));
            let is_empty = Kind::ALL.iter().all(|kind| state.paths(*kind).next().is_none());
            if is_empty || last.as_ref().is_none_or(|last| owner.may_succeed(last)) {
                let had_key = last.is_some_and(|it| it.key_digest == owner.key_digest);
                free.push(((is_empty, !had_key, !had_address), state));
            }
        }
        let state = match free.into_iter().min_by_key(|(rank, _)| *rank) {
            Some((_, state)) => state,
            None => {
                let mut paths = (0u32..).map(|number| parent.join(number.to_string()));
                let path = paths.find(|it| !it.exists()).unwrap_or_default();
                make_private(&path).and_then(|()| Self::try_lock(&path)).map_err(failed("make", &path))?
            }
        };
        for name in Kind::ALL.map(Kind::name).into_iter().chain([FILES, SNAPSHOTS]) {
            make_private(&state.path.join(name)).map_err(failed("use", &state.path))?;
        }
        replace_private(&state.path.join(OWNER), &serde_json::to_vec(owner).map_err(Error::internal)?)?;
        // No record will name these again, so the start need not wait. What is left is found next time.
        std::thread::spawn(move || garbage.iter().for_each(|files| _ = remove_tree(files)));
        Ok(state)
    }

    /// Unlike `flock`, this kind of lock is not inherited, so it does not linger in a killed server's children.
    fn try_lock(path: &Path) -> io::Result<Self> {
        let lock = File::options().append(true).create(true).mode(0o600).open(path.join("lock"))?;
        rustix::fs::fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive)?;
        Ok(Self { path: path.canonicalize()?, _lock: lock })
    }

    /// `None` if another server has it.
    fn lock_within(path: &Path, timeout: Duration) -> Result<Option<Self>> {
        let began = Instant::now();
        loop {
            match Self::try_lock(path) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    return Err(failed("lock", path)(error));
                }
                Err(_) if began.elapsed() < timeout => std::thread::sleep(Duration::from_millis(10)),
                outcome => return Ok(outcome.ok()),
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Holds each sandbox's files, under its id.
    pub fn files(&self) -> PathBuf {
        self.path.join(FILES)
    }

    /// Holds the files of each snapshot that is no image, under its build's id.
    pub(super) fn snapshots(&self) -> PathBuf {
        self.path.join(SNAPSHOTS)
    }

    pub(super) fn count(&self, kind: Kind) -> usize {
        self.paths(kind).count()
    }

    fn path_of(&self, kind: Kind, id: &str) -> PathBuf {
        self.path.join(kind.name()).join(format!("{id}.json"))
    }

    fn paths(&self, kind: Kind) -> impl Iterator<Item = PathBuf> + use<> {
        children(&self.path.join(kind.name())).filter(|path| path.extension().is_some_and(|it| it == "json"))
    }

    pub(super) fn write(&self, kind: Kind, id: &str, value: &impl Serialize) -> Result<()> {
        replace_private(&self.path_of(kind, id), &serde_json::to_vec(value).map_err(Error::internal)?)
    }

    pub(super) fn read<T: DeserializeOwned>(&self, kind: Kind, id: &str) -> Option<T> {
        read_json(&self.path_of(kind, id)).ok()
    }

    /// One that cannot be read is left as it is, with a warning.
    pub(super) fn read_all<T: DeserializeOwned>(&self, kind: Kind) -> impl Iterator<Item = T> + use<T> {
        let warn =
            |error: Error| crate::operator::warn(error.advise("it is left out, until you mend or delete it"));
        self.paths(kind)
            .filter_map(move |path| read_json(&path).map_err(failed("read", &path)).map_err(warn).ok())
    }

    pub(super) fn sandboxes(&self) -> impl Iterator<Item = Record> + use<> {
        self.read_all(Kind::Sandboxes)
    }

    /// With what a kill has left of a later version. Removing what is not there is no error.
    pub(super) fn remove(&self, kind: Kind, id: &str) -> Result<()> {
        let path = self.path_of(kind, id);
        let _ = fs::remove_file(path.with_extension("new"));
        match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failed("remove", &path)(error)),
            _ => Ok(()),
        }
    }

    /// Of a sandbox that has no record. What cannot be removed now is tried again at the next start.
    pub(super) async fn remove_files(&self, id: &str) {
        let _ = self.remove(Kind::Logs, id);
        let files = self.files().join(id);
        let _ = tokio::task::spawn_blocking(move || remove_tree(&files)).await;
    }

    /// Removes these records, and returns all the directories of files that have none.
    fn forget_sandboxes(&self, is_over: impl Fn(&Record) -> bool) -> Vec<PathBuf> {
        let unfinished = Kind::ALL.iter().flat_map(|kind| children(&self.path.join(kind.name())));
        unfinished
            .filter(|path| path.extension().is_some_and(|it| it == "new"))
            .for_each(|it| _ = fs::remove_file(it));
        for path in
            self.paths(Kind::Sandboxes).filter(|it| read_json(it).is_ok_and(|record| is_over(&record)))
        {
            let _ = fs::remove_file(path);
        }
        let has_no_record = |path: &PathBuf| {
            let id = path.file_stem().unwrap_or_default().to_string_lossy();
            self.path_of(Kind::Sandboxes, &id).try_exists().is_ok_and(|exists| !exists)
        };
        self.paths(Kind::Logs).filter(has_no_record).for_each(|log| _ = fs::remove_file(log));
        children(&self.files()).filter(has_no_record).collect()
    }
}
