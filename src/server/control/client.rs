//! The operator's side: asks every Tideyard process of this user, and waits for none that hangs.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use rustix::process::Signal;
use tokio::task::JoinSet;

use super::directory::{Directory, Socket};
use super::peer;
use super::protocol::{Action, Connection, Reply, Request, Status, Summary, garbled, gone};
use crate::audit::journal::Entry;
use crate::error::{Error, ErrorCode, Result, printable};
use crate::host::processes::is_suspended;
use crate::policy::network::Rule;
use crate::sandbox::{Command, Process, StartError, caller};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// One process.
#[derive(Clone)]
struct Owner {
    directory: Arc<Directory>,
    socket: Socket,
}

fn owners() -> Result<Vec<Owner>> {
    // All are asked at once.
    crate::host::descriptor_limit();
    let Some(directory) = Directory::find()?.map(Arc::new) else { return Ok(Vec::new()) };
    Ok(directory.sockets().into_iter().map(|socket| Owner { directory: directory.clone(), socket }).collect())
}

impl Owner {
    /// With `resumes`, a suspended process is continued.
    async fn dial(&self, resumes: bool) -> Result<Connection> {
        let stream = match self.directory.connect(&self.socket).await {
            Ok(stream) => stream.ok_or_else(gone)?,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(self.silent()),
            Err(error) => return Err(Error::io(format!("connect to process {}", self.socket.pid), error)),
        };
        let pid = peer::identify(&stream)?;
        if is_suspended(pid) && !(resumes && rustix::process::kill_process(pid, Signal::CONT).is_ok()) {
            return Err(self.silent());
        }
        self.in_time(peer::introduce(stream)).await
    }

    async fn in_time<T>(&self, answer: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(ANSWER_TIMEOUT, answer).await.map_err(|_| self.silent())?
    }

    fn silent(&self) -> Error {
        let pid = self.socket.pid;
        ErrorCode::NotRunning
            .because(format!("Tideyard's process {pid} is suspended, or does not answer"))
            .advise(format!("`fg` or `kill -CONT {pid}` resumes it"))
    }

    async fn ask(self, request: Request, resumes: bool) -> (Self, Result<(Connection, Reply)>) {
        let exchange = async {
            let mut connection = self.dial(resumes).await?;
            connection.send(&request).await?;
            let reply = self.in_time(connection.reply()).await?;
            Ok((connection, reply))
        };
        let outcome = exchange.await;
        (self, outcome)
    }

    /// All that its socket's name tells.
    fn stopped(&self) -> Option<Summary> {
        let started = Timestamp::try_from(self.directory.made_at(&self.socket)?).ok()?;
        Some(Summary {
            id: printable(self.socket.sandbox.as_ref()?),
            name: self.socket.name.as_deref().map(printable),
            status: Status::Stopped,
            backend: None,
            workspace: None,
            command: None,
            started_at: format!("{started:.3}"),
            memory_bytes: None,
            denied_hosts: Vec::new(),
            pending_hosts: Vec::new(),
            detached: false,
            pid: self.socket.pid.as_raw_nonzero().get(),
        })
    }
}

/// The sandboxes, the oldest first, and why each process that is left out is.
pub(crate) async fn list() -> Result<(Vec<Summary>, Vec<Error>)> {
    let asked: JoinSet<_> = owners()?.into_iter().map(|owner| owner.ask(Request::List, false)).collect();
    let (mut sandboxes, mut omissions) = (Vec::new(), Vec::new());
    for (owner, outcome) in asked.join_all().await {
        match outcome {
            Ok((_, Reply::Sandboxes(more))) => sandboxes.extend(more),
            Ok(_) => omissions.push(garbled()),
            Err(error) if error.code() == ErrorCode::SandboxNotRunning => {}
            Err(error) => match owner.stopped().filter(|_| error.code() == ErrorCode::NotRunning) {
                Some(summary) => sandboxes.push(summary),
                None => omissions.push(error),
            },
        }
    }
    sandboxes.sort_by(|a, b| (&a.started_at, &a.id).cmp(&(&b.started_at, &b.id)));
    Ok((sandboxes, omissions))
}

/// The log of a detached sandbox that has ended.
pub(crate) fn saved_log(wanted: &str) -> Option<Vec<Entry>> {
    Directory::find().ok()??.saved_log(wanted)
}

/// A sandbox of another process.
pub(crate) struct Target {
    pub id: String,
    owner: Owner,
    /// The one on which it was found, until that has been used.
    connection: Option<Connection>,
}

impl Target {
    /// `wanted` is a name, an id or a unique start of one.
    pub async fn find(wanted: &str) -> Result<Self> {
        Self::search(wanted, false).await
    }

    /// Returns when it is gone. A suspended process is continued for that, if `wanted` can mean no other.
    pub async fn stop(wanted: &str) -> Result<()> {
        match Self::search(wanted, true).await?.act(Action::Stop).await {
            Err(error) if error.code() == ErrorCode::SandboxNotRunning => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    async fn search(wanted: &str, resumes: bool) -> Result<Self> {
        let (named, mut others): (Vec<_>, Vec<_>) =
            owners()?.into_iter().partition(|owner| owner.socket.name.as_deref() == Some(wanted));
        if let Some(found) = Self::search_among(named, "", resumes).await? {
            return Ok(found);
        }
        let could_be_id = !wanted.is_empty() && (wanted.starts_with("sb") || "sb".starts_with(wanted));
        others.retain(|it| could_be_id && it.socket.sandbox.as_ref().is_none_or(|id| id.starts_with(wanted)));
        let resumes = resumes && others.iter().filter(|it| it.socket.sandbox.is_some()).count() == 1;
        Self::search_among(others, wanted, resumes).await?.ok_or_else(|| {
            ErrorCode::UnknownSandbox
                .because(format!("no running sandbox has the name or id {wanted:.64?}"))
                .advise("`tideyard ps` lists them")
        })
    }

    async fn search_among(owners: Vec<Owner>, start: &str, resumes: bool) -> Result<Option<Self>> {
        let ask = |owner: Owner| {
            let resumes = resumes && owner.socket.sandbox.is_some();
            owner.ask(Request::Find(start.into()), resumes)
        };
        let mut asked: JoinSet<_> = owners.into_iter().map(ask).collect();
        let (mut found, mut failure, mut matches) = (None, None, 0);
        while let Some(answer) = asked.join_next().await {
            match answer.map_err(Error::internal)? {
                (owner, Ok((connection, Reply::Ids(mut ids)))) => {
                    matches += ids.len();
                    let Some(id) = ids.pop() else { continue };
                    let target = Self { id, owner, connection: Some(connection) };
                    // A whole id need not wait for the others.
                    if target.id == start {
                        return Ok(Some(target));
                    }
                    found = Some(target);
                }
                (_, Ok(_)) => failure = Some(garbled()),
                (_, Err(error)) if error.code() == ErrorCode::SandboxNotRunning => {}
                (owner, Err(error)) => {
                    matches += usize::from(owner.socket.sandbox.is_some());
                    failure = Some(error);
                }
            }
        }
        match (found, failure) {
            _ if matches > 1 => Err(Error::invalid(format!("that could mean {matches} sandboxes"))
                .advise("give more of the id, which `tideyard ps` shows")),
            (None, Some(error)) => Err(error),
            (found, _) => Ok(found),
        }
    }

    async fn act(&mut self, action: Action) -> Result<(Connection, Reply)> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.owner.dial(false).await?,
        };
        connection.send(&Request::Act { sandbox: self.id.clone(), action }).await?;
        let reply = connection.reply().await?;
        Ok((connection, reply))
    }

    pub async fn allow(&mut self, rule: &Rule, save: bool) -> Result<()> {
        self.act(Action::Allow { rule: rule.to_string(), save }).await.map(drop)
    }

    pub async fn deny(&mut self, rule: &Rule, save: bool) -> Result<()> {
        self.act(Action::Deny { rule: rule.to_string(), save }).await.map(drop)
    }

    #[cfg(feature = "images")]
    pub async fn snapshot(&mut self, name: String) -> Result<()> {
        self.act(Action::Snapshot { name }).await.map(drop)
    }

    /// Hands over the entries from number `since` on, and with `follow` each later one, while `show` returns true.
    pub async fn logs(
        &mut self,
        since: u64,
        follow: bool,
        mut show: impl FnMut(Vec<Entry>) -> Result<bool>,
    ) -> Result<()> {
        let (mut connection, mut reply) = self.act(Action::Logs { since, follow }).await?;
        while let Reply::Entries(entries) = reply
            && show(entries)?
        {
            reply = connection.reply().await?;
        }
        Ok(())
    }

    /// Returns the process, and the position in the log from which on it may appear there.
    pub async fn exec(&mut self, command: Command) -> Result<(Process, u64), StartError> {
        let cwd = std::env::current_dir().ok().and_then(|cwd| cwd.into_os_string().into_string().ok());
        self.switch(Action::Exec { cwd }, command).await
    }

    /// The same for the detached command. Dropping the process leaves that running.
    pub async fn attach(&mut self) -> Result<(Process, u64)> {
        Ok(self.switch(Action::Attach, Command::interactive_shell()).await?)
    }

    async fn switch(&mut self, action: Action, command: Command) -> Result<(Process, u64), StartError> {
        let (connection, Reply::Switching { position }) = self.act(action).await? else {
            return Err(garbled().into());
        };
        Ok((caller::call(connection.into_halves(), command).await?, position))
    }
}
