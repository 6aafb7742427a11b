//! `--git-credential`: a secret that has no variable, and whose value is the user's git login at its one host.

use std::fmt;
use std::str::FromStr;

use super::{Host, Network, Pattern, Rule, Secret, Source, is_loopback};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct GitHost {
    pub rule: Rule,
    /// As a remote's URL has it, which is what helpers store a login under.
    authority: String,
}

impl GitHost {
    pub(super) fn secret(&self) -> Secret {
        Secret::new(
            format!("https://{self}"),
            vec![self.rule.clone()],
            Source::GitCredential(self.to_string()),
        )
    }
}

impl Network {
    /// Each host as a URL has it, with the password that git is given for it.
    pub fn git_logins(&self) -> impl Iterator<Item = (&str, &str)> {
        self.secrets.iter().filter_map(|secret| match &secret.source {
            Source::GitCredential(authority) => Some((authority.as_str(), secret.placeholder.as_str())),
            _ => None,
        })
    }
}

impl FromStr for GitHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains('*') {
            return Err("a login is for one host, so name it without a wildcard");
        }
        let (host, port) = Host::parse_authority(text)?;
        let is_local = is_loopback(&host);
        let rule = Rule { pattern: Pattern::Exact(host), port: port.filter(|it| *it != 443 || is_local) }
            .checked()?;
        // To git, the loopback's names are different hosts.
        Ok(Self { authority: if is_local { text.to_lowercase() } else { rule.to_string() }, rule })
    }
}

impl fmt::Display for GitHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.authority)
    }
}
