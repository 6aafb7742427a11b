//! Makes a sandbox's network from the settings, and refuses those that would give a secret away.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use percent_encoding::percent_decode_str;

use super::{Network, Secret, Source, Value};
use crate::error::{Error, Result, describe};
use crate::policy::{Policy, Settings, distinct, paths};

const DEFAULT_ASK_TIMEOUT: Duration = Duration::from_secs(60);
/// A shorter value, such as `postgres`, may be part of another variable by chance.
const MIN_DISTINCTIVE_BYTES: usize = 16;

impl Network {
    pub(in crate::policy) fn new(settings: &Settings) -> Result<Self> {
        let names = distinct(&Vec::from_iter(settings.secret.iter().map(|it| &it.name)));
        let mut secrets = names.into_iter().map(|name| secret(name, settings)).collect::<Result<Vec<_>>>()?;
        secrets.extend(distinct(&settings.git_credential).iter().map(|host| host.secret()));
        let requests = distinct(&settings.allow_request);
        let implied = secrets.iter().flat_map(|it| &it.hosts).chain(requests.iter().map(|it| &it.host));
        let rules = distinct(&Vec::from_iter(settings.allow_host.iter().chain(implied).cloned()));
        let open = settings.network == Some(true);
        // With every public address allowed, there is nothing to ask about.
        let ask = (settings.ask == Some(true) && !open)
            .then(|| settings.ask_timeout.unwrap_or(DEFAULT_ASK_TIMEOUT));
        Ok(Self { open, ask, rules, secrets, requests, ..Self::default() })
    }
}

fn secret(name: &str, settings: &Settings) -> Result<Secret> {
    let source = match settings.secret_from.iter().rfind(|it| it.name == name).map(|it| &it.source) {
        Some(Source::File(path)) => {
            let failed = |cause| {
                Error::invalid(format!("--secret-from {name}=file:{}: {cause}", path.display()))
                    .advise("name a file that holds just the value")
            };
            let path = std::path::absolute(paths::expand_home(path)).map_err(|it| failed(describe(&it)))?;
            Value::in_file(&path).map_err(failed)?;
            Source::File(path)
        }
        Some(source) => source.clone(),
        None => {
            let value = std::env::var_os(name).ok_or("that variable is not set");
            Source::Variable(value.and_then(|it| Value::new(it.as_bytes())).map_err(|cause| {
                Error::invalid(format!("--secret {name}: {cause}"))
                    .advise(format!("set {name} to the value, or add --secret-from {name}=file:PATH"))
            })?)
        }
    };
    let hosts = settings.secret.iter().filter(|it| it.name == name).flat_map(|it| it.hosts.clone());
    let in_query = settings.secret_in_query.iter().any(|it| it == name);
    Ok(Secret { in_query, ..Secret::new(name.into(), distinct(&Vec::from_iter(hosts)), source) })
}

impl Policy {
    /// Closes the other ways by which a secret's value could get in.
    pub(in crate::policy) fn guard_secrets(&mut self) -> Result<()> {
        for secret in &self.network.secrets {
            let refuse = |cause: String| Err(Error::invalid(format!("--secret {}: {cause}", secret.name)));
            if secret.variable().is_some_and(|name| self.env.contains_key(std::ffi::OsStr::new(name))) {
                return refuse(format!("--env sets {} too; drop one of them", secret.name));
            }
            let values = secret.known_values();
            let holds_value = |text: &str| {
                values
                    .iter()
                    .any(|it| text.trim() == it || (it.len() >= MIN_DISTINCTIVE_BYTES && text.contains(it)))
            };
            if let Some((name, _)) = self.env.iter().find(|(_, text)| holds_value(&text.to_string_lossy())) {
                let name = name.to_string_lossy();
                return refuse(format!(
                    "--env {name} holds the same value; make that a --secret too, or drop it"
                ));
            }
            let on_loopback = |port| secret.is_for(&super::Host::Loopback, Some(port));
            if let Some(port) = self.publish.iter().map(|it| it.host_port).find(|port| on_loopback(*port)) {
                return refuse(format!(
                    "--publish leads localhost:{port} into the sandbox; use another port"
                ));
            }
            if let Source::File(path) = &secret.source {
                // A mount could hide it only until the host replaces it.
                let file = paths::resolve_partly(path).0;
                if self.roots().any(|root| file.real.starts_with(&root.real))
                    || self.untrusted().planted_link(&file).is_some()
                {
                    let path = path.display();
                    return refuse(format!(
                        "{path} is in the workspace or a granted root; move it elsewhere"
                    ));
                }
                self.hidden_files.push(path.clone());
            }
            self.secrets.extend(secret.source.fixed().map(|value| value.text.clone()));
        }
        Ok(())
    }

    /// The system's and the toolchains' directories are known only to a plan, which `shows` speaks for.
    pub fn refuse_shown_secret_files(&self, shows: impl Fn(&Path) -> bool) -> Result<()> {
        for Secret { name, source, .. } in &self.network.secrets {
            if let Source::File(path) = source
                && shows(&paths::resolve_partly(path).0.real)
            {
                return Err(Error::invalid(format!(
                    "--secret {name}: {} is in a system or toolchain directory, which the sandbox can read",
                    path.display()
                ))
                .advise("move it elsewhere, such as ~/.config"));
            }
        }
        Ok(())
    }

    /// Those that no command must run to tell.
    pub fn secret_values(&self) -> SecretValues {
        let mut values = SecretValues(Vec::new());
        for secret in &self.network.secrets {
            secret.known_values().into_iter().for_each(|value| values.add(secret, value));
        }
        values
    }
}

/// Each with the flag that has made it a secret.
pub(crate) struct SecretValues(Vec<(String, String)>);

impl SecretValues {
    pub fn add(&mut self, secret: &Secret, value: String) {
        let flag = match &secret.source {
            Source::GitCredential(host) => format!("--git-credential {host}"),
            _ => format!("--secret {}", secret.name),
        };
        self.0.push((flag, value));
    }

    /// Fails if a package manager's setting, with its variables filled in, would take one to an install sandbox.
    /// URLs escape a password, and npm keeps one in base64.
    pub fn refuse_in(&self, setting: &str, text: &str) -> Result<()> {
        let words = text.split(|it: char| !it.is_ascii_alphanumeric() && !"+/".contains(it));
        let decoded = words.filter_map(|it| STANDARD_NO_PAD.decode(it).ok());
        let forms = Vec::from_iter(decoded.chain([text.into(), percent_decode_str(text).collect()]));
        let is_held =
            |value: &str| forms.iter().any(|it| memchr::memmem::find(it, value.as_bytes()).is_some());
        let Some((flag, _)) = self.0.iter().find(|it| is_held(&it.1)) else { return Ok(()) };
        let setting = self.0.iter().fold(setting.to_owned(), |text, it| text.replace(&it.1, "..."));
        Err(Error::invalid(format!("{setting} holds the value of {flag}, which no install sandbox is given"))
            .advise("give the registry a token of its own"))
    }
}

impl Secret {
    /// What it is now, where no command must run to tell, and what our variable of its name holds.
    fn known_values(&self) -> Vec<String> {
        let own = match &self.source {
            Source::File(path) => Value::in_file(path).ok(),
            other => other.fixed().cloned(),
        };
        let variable =
            self.variable().and_then(std::env::var_os).and_then(|it| Value::new(it.as_bytes()).ok());
        own.into_iter().chain(variable).map(|it| it.text).collect()
    }
}

impl Settings {
    /// Takes a wrapped server's variable for a secret's value. A `--secret-from` beats it, as does a later call.
    #[cfg(feature = "wrap")]
    pub fn give_secret(&mut self, name: &str, value: &std::ffi::OsStr) -> Result<()> {
        if self.secret.iter().all(|it| it.name != name) {
            return Ok(());
        }
        let value = Value::new(value.as_bytes())
            .map_err(|cause| Error::invalid(format!("--secret {name}: {cause}")))?;
        let at = self.secret_from.iter().take_while(|it| it.source.fixed().is_some()).count();
        self.secret_from.insert(at, super::SecretFrom { name: name.into(), source: Source::Given(value) });
        Ok(())
    }

    /// A config file may say where secrets come from that only some runs use, but a flag must have an effect.
    pub(in crate::policy) fn refuse_unused_secret_flags(&self, all: &Self) -> Result<()> {
        let sources = self.secret_from.iter().map(|it| ("--secret-from", &it.name));
        let mut named = sources.chain(self.secret_in_query.iter().map(|name| ("--secret-in-query", name)));
        match named.find(|(_, name)| all.secret.iter().all(|it| it.name != **name)) {
            Some((flag, name)) => Err(Error::invalid(format!("{flag} {name}: there is no such secret"))
                .advise(format!("add --secret {name}@HOST"))),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::policy::Config;

    #[test]
    fn an_install_sandbox_has_no_secret_and_keeps_the_rules() {
        let builder = Config::builder().secret("KEY@a.test").secret_value("KEY", "canary");
        let policy = builder.allow_request("GET a.test/**").build().unwrap().policy;
        assert!(policy.network.opens_any());
        let download = policy.for_download().network;
        assert!(download.secrets.is_empty() && download.requests == policy.network.requests);
        assert!(!policy.for_offline_work().network.opens_any());
        assert!(!format!("{:?}{}", policy.network, serde_json::json!(policy.network)).contains("canary"));
    }
}
