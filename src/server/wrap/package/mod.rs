//! Commands that would download their server: `npx`, `uvx` and their like. Offline they stall or fail,
//! even with a warm cache, so the package is fetched beforehand and its program is run directly.
//!
//! A refresh that fails is an error, and the next start without `--refresh` uses the last version.

mod npm;

use std::ffi::OsString;
use std::path::Path;

use crate::error::{Error, Result};
use crate::policy::{Config, Policy};
use crate::session::Session;
use crate::session::packages::generation::Renewal;
use crate::session::packages::{Order, Requirement, without_credentials};
pub(super) use npm::Modules;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ecosystem {
    Npm,
    Python,
}

const RUNNERS: &[(&[&str], Ecosystem)] = &[
    (&["npx"], Ecosystem::Npm),
    (&["npm", "exec"], Ecosystem::Npm),
    (&["npm", "x"], Ecosystem::Npm),
    (&["pnpm", "dlx"], Ecosystem::Npm),
    (&["pnpx"], Ecosystem::Npm),
    (&["yarn", "dlx"], Ecosystem::Npm),
    (&["uvx"], Ecosystem::Python),
    (&["uv", "tool", "run"], Ecosystem::Python),
    (&["pipx", "run"], Ecosystem::Python),
];
/// Options that make no difference to a package that is fetched once, in a sandbox.
const IDLE_OPTIONS: &str = "-y --yes -q -qq --quiet -s --silent -v --verbose --no-progress --isolated --native-tls \
                            --system-certs --prefer-offline --no-update-notifier --no-audit --no-fund";
const REFRESH_OPTIONS: &str =
    "--refresh --reinstall --upgrade -U --no-cache -n --prefer-online --ignore-existing";

/// What such a command asks for.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Request {
    pub packages: Vec<String>,
    /// For npm, the package's own unless it is named.
    pub program: Option<String>,
    pub arguments: Vec<OsString>,
    pub refresh: bool,
    pub registry: Option<String>,
    pub skips_scripts: bool,
    pub python: Option<String>,
}

impl Request {
    /// `None` for any other command.
    pub fn of(argv: &[OsString]) -> Option<(Ecosystem, Result<Self>)> {
        let program = Path::new(argv.first()?).file_name()?;
        let (runner, ecosystem) = RUNNERS.iter().find(|(words, _)| {
            program == words[0] && argv.get(1..words.len()).is_some_and(|verbs| verbs == &words[1..])
        })?;
        Some((*ecosystem, Self::parse(&runner.join(" "), *ecosystem, &argv[runner.len()..])))
    }

    fn parse(runner: &str, ecosystem: Ecosystem, words: &[OsString]) -> Result<Self> {
        let (mut this, mut from) = (Self::default(), None);
        let mut words = words.iter();
        let mut next = || words.next().map(|word| word.to_string_lossy().into_owned());
        let incomplete = || Error::invalid(format!("`{runner}` names no package; write `{runner} NAME`"));
        let target = loop {
            let word = next().ok_or_else(incomplete)?;
            let (option, attached) =
                word.split_once('=').map_or((&*word, None), |(name, it)| (name, Some(it)));
            let mut value = || attached.map(String::from).or_else(&mut next).ok_or_else(incomplete);
            let is_among = |options: &str| options.split_whitespace().any(|it| it == option);
            match (ecosystem, option) {
                (_, "--") => break value()?,
                _ if !word.starts_with('-') => break word,
                _ if is_among(IDLE_OPTIONS) => {}
                _ if is_among(REFRESH_OPTIONS) => this.refresh = true,
                (Ecosystem::Npm, "-p" | "--package") | (Ecosystem::Python, "-w" | "--with") => {
                    this.packages.push(value()?)
                }
                (Ecosystem::Npm, "--registry") => this.registry = Some(value()?),
                (Ecosystem::Npm, "--ignore-scripts") => this.skips_scripts = true,
                (Ecosystem::Npm, "--loglevel") => drop(value()?),
                (Ecosystem::Python, "--from" | "--spec") => from = Some(value()?),
                (Ecosystem::Python, "-p" | "--python") => this.python = Some(value()?),
                _ => {
                    return Err(Error::invalid(format!("Tideyard fetches the package for `{runner}`, and cannot follow {option:.64}"))
                        .advise("drop it, set the registry in npm's or pip's own settings, or install the server and name its program"));
                }
            }
        };
        // `npm exec` has this before the program's own options.
        let mut rest = words.peekable();
        rest.next_if(|word| *word == "--" && runner.starts_with("npm "));
        this.arguments = rest.cloned().collect();
        match ecosystem {
            Ecosystem::Npm if this.packages.is_empty() => this.packages.push(target),
            Ecosystem::Npm => this.program = Some(target),
            Ecosystem::Python => {
                let name = target.split(|it| "@[<>=!~ ".contains(it)).next().unwrap_or_default();
                this.program = Some(name.into());
                this.packages.insert(0, requirement(from.as_deref().unwrap_or(&target)));
            }
        }
        Ok(this)
    }

    /// The package's name, without its scope or version.
    pub fn label(&self) -> String {
        let package = without_credentials(self.packages.first().map_or("", String::as_str));
        let name =
            || package.rsplit('/').next().and_then(|it| it.split('@').next()).unwrap_or_default().into();
        self.program.clone().unwrap_or_else(name)
    }

    /// Refuses the packages that cannot be fetched without running their code.
    pub fn check(&self, ecosystem: Ecosystem, policy: &Policy) -> Result<()> {
        for package in &self.packages {
            let remedy = match ecosystem {
                Ecosystem::Npm if npm::is_source(package) => {
                    "install its dependencies, and start its script with `node`"
                }
                Ecosystem::Python if Requirement::parse(package).is_err() => {
                    "name a version or a wheel, or install it in a virtual environment and name its program there"
                }
                _ => continue,
            };
            let package = without_credentials(package);
            return Err(Error::invalid(format!("{package:.200} is not in a registry, so it is not fetched"))
                .advise(remedy));
        }
        match ecosystem {
            Ecosystem::Npm => Ok(()),
            Ecosystem::Python => Order::new(&self.packages, policy)
                .map(drop)
                .map_err(|error| error.code().because(error.to_string().trim_start_matches("--package "))),
        }
    }

    /// Refuses a `--python` that differs from `found` in a part that both have.
    pub fn check_python(&self, found: &str) -> Result<()> {
        let is_other = |wanted: &&String| {
            wanted.trim_start_matches("python").split('.').zip(found.split('.')).any(|(a, b)| a != b)
        };
        match self.python.as_ref().filter(is_other) {
            Some(wanted) => Err(Error::invalid(format!("the command asks for --python {wanted:.64}, and the sandbox has {found}"))
                .advise("put that version first on PATH as python3, use an image with --python-version, or drop the option")),
            None => Ok(()),
        }
    }

    /// The first package's npm scope, or nothing.
    pub fn scope(&self) -> &str {
        let scoped = self.packages.first().and_then(|it| it.strip_prefix('@'));
        scoped.and_then(|it| it.split_inclusive('/').next()).unwrap_or_default()
    }

    /// Adds the packages to a config, and installs them.
    pub async fn install_for_python(&self, config: &mut Config, refresh: bool) -> Result<()> {
        *config = config.derive(|policy| policy.with_packages(&self.packages));
        let policy = &config.policy;
        let renewal =
            refresh.then(|| Renewal::begin(&Order::new(&policy.packages, policy)?.identity())).transpose()?;
        if renewal.is_none() && self.python.is_none() {
            // The first child's sandbox will see to it.
            return Ok(());
        }
        let session = Session::launch(config).await?;
        let outcome = session.python().survey().await;
        session.close_or_warn().await;
        self.check_python(&outcome?.version)?;
        renewal.map_or(Ok(()), Renewal::commit)
    }
}

/// uv's `name@1.2` is pip's `name==1.2`.
fn requirement(target: &str) -> String {
    match target.split_once('@') {
        Some((name, "latest")) => name.into(),
        Some((name, version))
            if version.starts_with(|it: char| it.is_ascii_digit()) && !name.contains(':') =>
        {
            format!("{name}=={version}")
        }
        _ => target.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<(String, Option<String>, String)> {
        let words: Vec<OsString> = line.split(' ').map(Into::into).collect();
        let it = Request::of(&words).unwrap().1?;
        Ok((it.packages.join(" "), it.program, it.arguments.join(" ".as_ref()).into_string().unwrap()))
    }

    #[test]
    fn options_before_the_package_are_the_runners_and_those_after_it_the_servers() {
        for (line, packages, program, arguments) in [
            ("/usr/bin/npx -y @a/b@1 -y --port=1", "@a/b@1", None, "-y --port=1"),
            ("npx --package=a -p b -- run -p", "a b", Some("run"), "-p"),
            ("npm exec --yes a -- -x", "a", None, "-x"),
            ("uvx a[x]@1.2 --from b", "a[x]==1.2", Some("a"), "--from b"),
            ("uvx a>=1", "a>=1", Some("a"), ""),
            ("uv tool run --with c --from a@latest b", "a c", Some("b"), ""),
        ] {
            assert_eq!(
                parse(line).unwrap(),
                (packages.into(), program.map(Into::into), arguments.into()),
                "{line}"
            );
        }
    }

    #[test]
    fn an_option_that_cannot_be_followed_is_named() {
        assert!(parse("uvx --index-url=x a").unwrap_err().to_string().contains("--index-url"));
        assert!(parse("npx -y").unwrap_err().to_string().contains("names no package"));
    }
}
