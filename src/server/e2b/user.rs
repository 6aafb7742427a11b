//! The account that a call is made as, and the paths that start at its home.

use std::path::{Path, PathBuf};

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use base64::Engine;

use crate::e2b_wire::connect::{Code, Failure};
use crate::plan::USER;
use crate::server::http::text;

pub const HOME: &str = "/home/user";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum User {
    Ordinary,
    Root,
}

impl User {
    pub fn named(name: &str) -> Result<Self, String> {
        match name {
            "" | USER => Ok(Self::Ordinary),
            "root" => Ok(Self::Root),
            _ => Err(format!(
                "there is no user {name:.64?}: a sandbox has `user`, and under --allow-root `root`"
            )),
        }
    }

    /// A call names its user in Basic authentication, without a password.
    pub fn of_call(headers: &HeaderMap) -> Result<Self, Failure> {
        let encoded =
            text(headers, AUTHORIZATION).and_then(|it| it.strip_prefix("Basic ")).unwrap_or_default();
        let login = base64::engine::general_purpose::STANDARD.decode(encoded);
        let login = login.map_err(|_| Code::Unauthenticated.because("the user's name is not base64"))?;
        Self::named(String::from_utf8_lossy(&login).split(':').next().unwrap_or_default())
            .map_err(|reason| Code::Unauthenticated.because(reason))
    }

    pub fn is_root(self) -> bool {
        self == Self::Root
    }

    pub fn home(self) -> &'static str {
        if self.is_root() { "/root" } else { HOME }
    }

    /// Absolute and without `.` or `..`, as E2B reports paths.
    pub fn resolve(self, path: &str) -> PathBuf {
        let path = Path::new(path);
        crate::policy::paths::normalize(&Path::new(self.home()).join(path.strip_prefix("~").unwrap_or(path)))
    }
}
