//! Where Modal is, and who we are there: from the variables and the file that its SDK reads.

use std::path::PathBuf;

use tonic::metadata::AsciiMetadataValue;

use super::channel::ServerUrl;
use crate::error::{Error, Result};
use crate::policy::{Config, paths, read_text};

const OWN_SERVERS: &str = "https://api.modal.com,https://api.modal2.com";
const FILE_VARIABLE: &str = "MODAL_CONFIG_PATH";

#[derive(Clone)]
pub(super) struct Account {
    /// The first that answers is used.
    pub servers: Vec<ServerUrl>,
    pub token_id: AsciiMetadataValue,
    pub token_secret: AsciiMetadataValue,
    /// Where those two came from, in words.
    pub origin: String,
    /// Empty for the workspace's default one.
    pub environment: String,
    pub builder_version: Option<String>,
    pub prefers_v2: bool,
    /// PEM, beside the system's own.
    pub certificates: Option<String>,
}

impl Account {
    pub fn of(config: &Config) -> Result<Self> {
        let source = Source::read(config)?;
        let token = |key| {
            let (value, origin) = source.get(key)?.ok_or_else(|| source.missing(key))?;
            let is_plain = value.bytes().all(|byte| byte.is_ascii_graphic());
            let mut header: AsciiMetadataValue =
                value.parse().ok().filter(|_| is_plain).ok_or_else(|| {
                    Error::invalid(format!("{origin} must be ASCII without spaces; copy the token again"))
                })?;
            header.set_sensitive(true);
            Ok::<_, Error>((header, origin))
        };
        let ((token_id, id_origin), (token_secret, secret_origin)) =
            (token("token_id")?, token("token_secret")?);
        let (urls, origin) = source.get("server_url")?.unwrap_or((OWN_SERVERS.into(), String::new()));
        let place =
            |url: &str| ServerUrl::parse(url.trim()).map_err(|it| Error::invalid(format!("{origin} {it}")));
        let text = |key| source.get(key).map(|found| found.map(|(value, _)| value));
        let certificates = source.get("extra_ca_cert_file")?;
        Ok(Self {
            servers: urls.split(',').map(place).collect::<Result<_>>()?,
            token_id,
            token_secret,
            origin: format!("{id_origin} and {secret_origin}"),
            environment: text("environment")?.unwrap_or_default(),
            builder_version: text("image_builder_version")?,
            prefers_v2: text("sandbox_v2")?.is_none_or(|it| it != "0" && !it.eq_ignore_ascii_case("false")),
            certificates: certificates
                .map(|(file, origin)| read_trusted(config, &origin, &file))
                .transpose()?,
        })
    }

    pub fn is_modal_itself(&self) -> bool {
        self.servers.iter().all(|server| OWN_SERVERS.split(',').any(|own| server.to_string() == own))
    }
}

fn absolute(file: &str) -> PathBuf {
    let path = paths::expand_home(file.as_ref());
    std::path::absolute(&path).unwrap_or(path)
}

/// These files say where the token goes, so a sandbox must have had no hand in them.
fn read_trusted(config: &Config, what: &str, file: &str) -> Result<String> {
    let path = absolute(file);
    if path.exists() && config.policy.untrusted().trusted(&path).is_none() {
        return Err(Error::invalid(format!("{what} {} is where a sandbox could change it", path.display()))
            .advise("move it out of the workspace"));
    }
    read_text(what, &path)
}

/// A variable beats the profile's key of the same name.
struct Source<'a> {
    config: &'a Config,
    file: PathBuf,
    profile: String,
    profiles: toml::Table,
}

impl<'a> Source<'a> {
    fn read(config: &'a Config) -> Result<Self> {
        let name = config.credentials.get(FILE_VARIABLE).unwrap_or("~/.modal.toml".into());
        let file = absolute(&name);
        let text =
            if file.exists() { read_trusted(config, "Modal's config file", &name)? } else { String::new() };
        let wrong = |cause: String| Error::invalid(format!("{}: {cause}", file.display()));
        // The parser's own report quotes the line, which may hold the secret.
        let profiles: toml::Table = text.parse().map_err(|error: toml::de::Error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = before.filter(|byte| *byte == b'\n').count() + 1;
            wrong(format!("line {line}: {}; correct it, or run `modal token new`", error.message()))
        })?;
        let mut active = Vec::new();
        for (name, profile) in &profiles {
            match profile.as_table().map(|keys| keys.get("active")) {
                None => {
                    return Err(wrong(format!(
                        "`{name:.64}` is in no profile; put a line such as [default] above it"
                    )));
                }
                Some(None | Some(toml::Value::Boolean(false))) => {}
                Some(Some(toml::Value::Boolean(true))) => active.push(name.clone()),
                Some(_) => {
                    return Err(wrong(format!(
                        "`active` of [{name:.64}] must be true or false, without quotes"
                    )));
                }
            }
        }
        let names = profiles.keys().cloned().collect::<Vec<_>>().join(", ");
        let choose = format!("set MODAL_PROFILE to one of {names:.200}, or run `modal profile activate`");
        let profile = match (config.credentials.get("MODAL_PROFILE"), &active[..]) {
            (Some(name), _) if profiles.is_empty() || profiles.contains_key(&name) => name,
            (Some(name), _) => return Err(wrong(format!("there is no profile `{name:.64}`; {choose}"))),
            (None, [name]) => name.clone(),
            (None, []) if profiles.len() <= 1 => "default".into(),
            (None, []) => return Err(wrong(format!("no profile is active; {choose}"))),
            (None, _) => return Err(wrong(format!("more than one profile is active; {choose}"))),
        };
        Ok(Self { config, file, profile, profiles })
    }

    /// The value, and where it came from in words.
    fn get(&self, key: &str) -> Result<Option<(String, String)>> {
        let (variable, file) = (variable_of(key), self.file.display());
        let origin = format!("`{key}` of [{}] in {file} ({variable} is not set)", self.profile);
        let stored = self.profiles.get(&self.profile).and_then(|profile| profile.get(key));
        let (value, origin) = match (self.config.credentials.get(&variable), stored) {
            (Some(value), _) => (value, variable),
            (None, Some(toml::Value::String(value))) => (value.clone(), origin),
            (None, Some(toml::Value::Boolean(value))) if key == "sandbox_v2" => (value.to_string(), origin),
            (None, Some(toml::Value::Integer(value))) if key == "sandbox_v2" => (value.to_string(), origin),
            (None, Some(_)) => return Err(Error::invalid(format!("{origin} is not text; put it in quotes"))),
            (None, None) => return Ok(None),
        };
        Ok(Some((value.trim().to_owned(), origin)).filter(|(value, _)| !value.is_empty()))
    }

    fn missing(&self, key: &str) -> Error {
        let (variable, file, profile) = (variable_of(key), self.file.display(), &self.profile);
        let error = match self.file.exists() {
            true => {
                Error::invalid(format!("{variable} is not set, and {file} has no `{key}` in [{profile:.64}]"))
            }
            false => Error::invalid(format!("{variable} is not set, and there is no {file}")),
        };
        match self.profiles.keys().next().filter(|_| !self.profiles.contains_key(profile)) {
            Some(other) => error
                .advise(format!("to use [{other:.64}], set MODAL_PROFILE or run `modal profile activate`")),
            None => error.advise("set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET, or run `modal token new`"),
        }
    }
}

fn variable_of(key: &str) -> String {
    format!("MODAL_{}", key.to_uppercase())
}
