//! The account that a call is made as, and the paths that start at its home.
//!
//! Under `--allow-root` the file calls of `user` work wherever root's do, as on E2B. Unlike there, other accounts
//! keep to their own rights.

use std::path::{Path, PathBuf};

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use base64::Engine;

use super::instance::Instance;
use crate::e2b_wire::connect::{Code, Failure};
use crate::error::Result;
use crate::plan::USER;
use crate::sandbox::Command;
use crate::sandbox::files::streaming::FileApi;
use crate::server::http::text;

pub const HOME: &str = "/home/user";
const MAX_ACCOUNTS_BYTES: usize = 16 << 20;

pub struct User {
    /// `NAME` or `UID`, perhaps with `:GROUP`. Absent for `user`, who needs no root.
    account: Option<String>,
    home: PathBuf,
    /// The template's, which an empty path stands for.
    workdir: Option<PathBuf>,
}

/// The home that the text of /etc/passwd has for `USER[:GROUP]`. A number needs no entry.
pub fn home_in<'a>(accounts: &'a str, account: &str) -> Option<&'a str> {
    let user = account.split(':').next().unwrap_or_default();
    let listed = accounts.lines().find_map(|line| match Vec::from_iter(line.split(':'))[..] {
        [name, _, uid, _, _, home, ..] if name == user || uid == user => Some(home),
        _ => None,
    });
    listed.or(user.parse::<u32>().ok().map(|_| "/"))
}

async fn accounts_of(instance: &Instance) -> Result<String> {
    let files = FileApi::new(instance.session.sandbox(), true)?;
    let (mut reading, mut all) = (files.read("/etc/passwd".as_ref()).await?, Vec::new());
    while let Some(bytes) = reading.next().await?.filter(|_| all.len() < MAX_ACCOUNTS_BYTES) {
        all.extend(bytes);
    }
    Ok(String::from_utf8_lossy(&all).into())
}

impl User {
    pub fn ordinary(instance: &Instance) -> Self {
        Self { account: None, home: HOME.into(), workdir: instance.workdir.as_ref().map(PathBuf::from) }
    }

    /// An empty name is the template's user.
    pub async fn find(instance: &Instance, name: &str) -> Result<Self, Failure> {
        let name = if name.is_empty() { instance.user.as_deref().unwrap_or(USER) } else { name };
        let unknown =
            |remedy: &str| Code::Unauthenticated.because(format!("invalid username: '{name:.64}'; {remedy}"));
        let home = match name {
            USER => return Ok(Self::ordinary(instance)),
            "root" => PathBuf::from("/root"),
            _ if !instance.session.policy().allow_root => {
                return Err(unknown(
                    "a sandbox has `user`, and under --allow-root `root` and its image's accounts",
                ));
            }
            _ => match home_in(&accounts_of(instance).await?, name) {
                Some(home) => Path::new("/").join(home),
                None => return Err(unknown("name one that is in the sandbox's /etc/passwd")),
            },
        };
        Ok(Self { account: Some(name.into()), home, ..Self::ordinary(instance) })
    }

    /// A call names its user in Basic authentication, without a password.
    pub async fn of_call(instance: &Instance, headers: &HeaderMap) -> Result<Self, Failure> {
        let encoded =
            text(headers, AUTHORIZATION).and_then(|it| it.strip_prefix("Basic ")).unwrap_or_default();
        let login = base64::engine::general_purpose::STANDARD.decode(encoded);
        let login = login.map_err(|_| Code::Unauthenticated.because("the user's name is not base64"))?;
        let login = String::from_utf8_lossy(&login).into_owned();
        Self::find(instance, login.rsplit_once(':').map_or(login.as_str(), |(name, _)| name)).await
    }

    /// On E2B, root makes every call, and gives what it has made to the user.
    pub fn files(&self, instance: &Instance) -> Result<FileApi> {
        FileApi::for_user(instance.session.sandbox(), self.account.as_deref()).map(FileApi::overriding_modes)
    }

    /// Has a command run as this user, in that directory.
    pub fn command(&self, command: Command, directory: &str) -> Command {
        let command = command.user(self.account.as_deref()).cwd(self.resolve(directory));
        match self.account.as_deref() {
            // A container's image may have no line for it.
            Some(name @ "root") => command.env("HOME", &self.home).env("USER", name).env("LOGNAME", name),
            _ => command,
        }
    }

    /// Absolute and without `.` or `..`, as E2B reports paths.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let (start, path) = (self.workdir.as_ref().filter(|_| path.is_empty()), Path::new(path));
        let whole = start.unwrap_or(&self.home).join(path.strip_prefix("~").unwrap_or(path));
        crate::policy::paths::normalize(&whole)
    }
}
