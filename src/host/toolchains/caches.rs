//! The host's download caches, which let a build that works offline outside do so inside.

use std::env;
use std::path::{Path, PathBuf};

use super::Finder;
use super::logins::{blanked, in_clone};
use super::pattern::{expand_all, is_named};
use super::records::Records;
use crate::host::children;
use crate::policy::paths::{Resolved, expand_home};

/// The paths but those of `at` are [patterns](super::pattern) below its directory.
struct Layout {
    kind: &'static str,
    /// It comes with any of these on `PATH`. A runtime counts, since a project often brings its own build tool.
    programs: &'static [&'static str],
    /// The first whose variable is set counts. The last is where a sandbox looks, which has none of them.
    at: &'static [&'static str],
    /// What a sandbox sees of it; the empty path is all of it.
    shown: &'static [&'static str],
    /// Unless this is empty, whatever else is at its top is masked.
    only: &'static [&'static str],
    /// Logs, locks and credentials. A sandbox may make its own in their place.
    masked: &'static [&'static str],
    /// Files that are shown without the logins in their URLs.
    scrubbed: &'static [&'static str],
    /// Git directories, which are shown without their credentials.
    clones: &'static [&'static str],
    /// Files that list its contents. Opening one for writing copies it, and the copy would hide what the host adds.
    indexes: &'static [&'static str],
    variables: &'static [(&'static str, &'static str)],
}

const fn cache(kind: &'static str, programs: &'static [&'static str], at: &'static [&'static str]) -> Layout {
    Layout {
        kind,
        programs,
        at,
        shown: &[""],
        only: &[],
        masked: &[],
        scrubbed: &[],
        clones: &[],
        indexes: &[],
        variables: &[],
    }
}

const JVM: &[&str] = &["java", "mvn", "gradle", "sbt"];
const NODE: &[&str] = &["node", "npm", "pnpm", "yarn", "bun"];
const PYTHON: &[&str] = &["python3", "uv", "pip", "pre-commit"];
const ANY_TESTS: &[&str] = &["node", "python3", "java", "dotnet"];

const LAYOUTS: &[Layout] = &[
    Layout {
        shown: &["registry", "git/db"],
        clones: &["git/db/*", "registry/index/*/.git"],
        ..cache("cargo", &["cargo"], &["$CARGO_HOME", "~/.cargo"])
    },
    Layout {
        // The clones from which it makes a private module's archive.
        masked: &["cache/vcs"],
        ..cache("go", &["go"], &["$GOMODCACHE", "$GOPATH/pkg/mod", "~/go/pkg/mod"])
    },
    // No variable has this name: it stands for the setting, in MAVEN_OPTS or in settings.xml.
    cache("maven", JVM, &["$maven.repo.local", "~/.m2/repository"]),
    cache("maven", JVM, &["$MAVEN_USER_HOME/wrapper", "~/.m2/wrapper"]),
    Layout {
        shown: &["caches/modules-2", "wrapper/dists", "jdks"],
        masked: &["caches/modules-2/modules-2.lock", "caches/modules-2/gc.properties"],
        indexes: &["caches/modules-2/metadata-*/*.bin"],
        ..cache("gradle", JVM, &["$GRADLE_USER_HOME", "~/.gradle"])
    },
    cache("ivy", JVM, &["~/.ivy2/cache"]),
    cache("coursier", JVM, &["$COURSIER_CACHE", "$XDG_CACHE_HOME/coursier/v1", "~/.cache/coursier/v1"]),
    Layout {
        // The programs in `_npx` have saved their data beside their scripts. npx unpacks them again.
        only: &["_cacache", "_prebuilds", "_libvips"],
        masked: &["_logs"],
        ..cache("npm", NODE, &["$npm_config_cache", "$NPM_CONFIG_CACHE", "~/.npm"])
    },
    Layout {
        indexes: &["*/index.db"],
        ..cache(
            "pnpm",
            NODE,
            &[
                "$pnpm_config_store_dir",
                "$npm_config_store_dir",
                "$PNPM_HOME/store",
                "$XDG_DATA_HOME/pnpm/store",
                "~/.local/share/pnpm/store",
            ],
        )
    },
    Layout {
        masked: &["dlx"],
        ..cache("pnpm metadata", NODE, &["$npm_config_cache_dir", "$XDG_CACHE_HOME/pnpm", "~/.cache/pnpm"])
    },
    cache("yarn", NODE, &["$YARN_CACHE_FOLDER", "$XDG_CACHE_HOME/yarn", "~/.cache/yarn"]),
    Layout {
        shown: &["cache", "metadata"],
        ..cache("yarn", NODE, &["$YARN_GLOBAL_FOLDER", "$XDG_DATA_HOME/yarn/berry", "~/.yarn/berry"])
    },
    Layout {
        indexes: &["lastKnownGood.json"],
        ..cache(
            "corepack",
            NODE,
            &["$COREPACK_HOME", "$XDG_CACHE_HOME/node/corepack", "~/.cache/node/corepack"],
        )
    },
    cache("node-gyp", NODE, &["$XDG_CACHE_HOME/node-gyp", "~/.cache/node-gyp"]),
    cache("electron", NODE, &["$electron_config_cache", "$XDG_CACHE_HOME/electron", "~/.cache/electron"]),
    cache("bun", &["bun"], &["$BUN_INSTALL_CACHE_DIR", "$BUN_INSTALL/install/cache", "~/.bun/install/cache"]),
    Layout {
        // The rest is what programs have stored, and the REPL's history.
        shown: &["remote", "deps", "npm"],
        ..cache("deno", &["deno"], &["$DENO_DIR", "$XDG_CACHE_HOME/deno", "~/.cache/deno"])
    },
    cache("pip", PYTHON, &["$PIP_CACHE_DIR", "$XDG_CACHE_HOME/pip", "~/.cache/pip"]),
    Layout {
        // What it has learnt of the host's interpreters, and its scripts' environments, may not hold here.
        masked: &["interpreter-v*", "environments-v*"],
        clones: &["git-v0/db/*/.git", "git-v0/checkouts/*/*/.git"],
        // No hard link crosses a mount, and uv would warn of that each time.
        variables: &[("UV_LINK_MODE", "copy")],
        ..cache("uv", PYTHON, &["$UV_CACHE_DIR", "$XDG_CACHE_HOME/uv", "~/.cache/uv"])
    },
    Layout {
        shown: &["artifacts", "cache"],
        ..cache("poetry", PYTHON, &["$POETRY_CACHE_DIR", "$XDG_CACHE_HOME/pypoetry", "~/.cache/pypoetry"])
    },
    cache("pdm", PYTHON, &["$PDM_CACHE_DIR", "$XDG_CACHE_HOME/pdm", "~/.cache/pdm"]),
    Layout {
        masked: &["pre-commit.log"],
        // The patches beside these are other projects' unstaged changes.
        only: &["repo*", "db.db", "README"],
        scrubbed: &["db.db"],
        clones: &["repo*/.git"],
        indexes: &["db.db"],
        ..cache(
            "pre-commit",
            PYTHON,
            &["$PRE_COMMIT_HOME", "$XDG_CACHE_HOME/pre-commit", "~/.cache/pre-commit"],
        )
    },
    Layout {
        // Its MCP server keeps browser profiles here, with their cookies.
        only: &["chromium*", "firefox*", "webkit*", "ffmpeg*"],
        // It would delete the browsers of the projects that it cannot see.
        variables: &[("PLAYWRIGHT_SKIP_BROWSER_GC", "1")],
        ..cache(
            "playwright",
            ANY_TESTS,
            &["$PLAYWRIGHT_BROWSERS_PATH", "$XDG_CACHE_HOME/ms-playwright", "~/.cache/ms-playwright"],
        )
    },
    cache("puppeteer", NODE, &["$PUPPETEER_CACHE_DIR", "~/.cache/puppeteer"]),
    cache("cypress", NODE, &["$CYPRESS_CACHE_FOLDER", "$XDG_CACHE_HOME/Cypress", "~/.cache/Cypress"]),
    Layout {
        masked: &["se-config.toml"],
        ..cache("selenium", ANY_TESTS, &["$SE_CACHE_PATH", "~/.cache/selenium"])
    },
    cache("nuget", &["dotnet"], &["$NUGET_PACKAGES", "~/.nuget/packages"]),
    Layout {
        shown: &["files", "repo"],
        ..cache(
            "composer",
            &["php"],
            &["$COMPOSER_CACHE_DIR", "$XDG_CACHE_HOME/composer", "~/.cache/composer"],
        )
    },
    Layout {
        shown: &["hosted", "hosted-hashes"],
        ..cache("pub", &["dart"], &["$PUB_CACHE", "~/.pub-cache"])
    },
    cache("hex", &["mix"], &["$HEX_HOME/packages", "~/.hex/packages"]),
];

/// A directory of the host's of which a sandbox gets a copy-on-write view.
#[derive(Debug, Default)]
pub(crate) struct Cache {
    pub kind: &'static str,
    pub real: PathBuf,
    /// Where it appears: at its own path, which its files may name, and where the sandbox's tools look.
    pub targets: Vec<PathBuf>,
    /// What is left out, or with `Some` has other contents.
    pub masks: Vec<(PathBuf, Option<Vec<u8>>)>,
    /// The sandbox's copy of one of these is dropped when the host changes its own.
    pub indexes: Vec<PathBuf>,
    /// Where its tool keeps requests, some with their credentials.
    pub records: Vec<Records>,
}

impl Finder<'_> {
    pub(super) fn add_caches(&mut self) {
        for layout in LAYOUTS {
            let Some(named) = layout.at.iter().find_map(|place| self.locate(place)) else { continue };
            let is_usable = |it: &Resolved| it.is_directory && self.is_narrow(&it.real);
            if let Some(directory) = self.untrusted.trusted(&named).filter(is_usable)
                && layout.programs.iter().any(|name| self.has_program(name))
            {
                self.add_cache(layout, &named, &directory.real);
            }
        }
    }

    /// `None` if the place depends on a variable that is not set.
    fn locate(&self, place: &str) -> Option<PathBuf> {
        let (start, rest) = place.split_once('/').unwrap_or((place, ""));
        let start = match start.strip_prefix('$') {
            Some(name) => {
                let value = env::var_os(name).filter(|it| !it.is_empty());
                let value = value.or_else(|| Some(self.configured.get(name)?.into()))?;
                // GOPATH is a list.
                expand_home(&env::split_paths(&value).next()?)
            }
            None => self.home.into(),
        };
        Some(start.join(rest).components().collect())
    }

    fn add_cache(&mut self, layout: &Layout, named: &Path, root: &Path) {
        let usual = layout.at.last().and_then(|it| it.strip_prefix("~/")).unwrap_or_default();
        let is_stray = |path: &PathBuf| !layout.only.iter().any(|name| is_named(path, name));
        let strays = (!layout.only.is_empty()).then(|| children(root).filter(is_stray));
        let left_out = expand_all(root, layout.masked).into_iter().chain(strays.into_iter().flatten());
        let scrubbed =
            expand_all(root, layout.scrubbed).into_iter().filter_map(|it| Some((it.clone(), blanked(&it)?)));
        let clones = expand_all(root, layout.clones).into_iter().flat_map(|it| in_clone(&it));
        let masks: Vec<_> = (left_out.map(|path| (path, None)))
            .chain(scrubbed.chain(clones).map(|(path, contents)| (path, Some(contents))))
            .collect();
        let indexes = expand_all(root, layout.indexes);
        for part in layout.shown {
            let below = |directory: &Path| directory.join(part).components().collect::<PathBuf>();
            let is_usable = |it: &Resolved| it.is_directory && self.is_narrow(&it.real);
            let Some(Resolved { real, .. }) = self.untrusted.trusted(&below(root)).filter(is_usable) else {
                continue;
            };
            // The part may be a link to another disk.
            let moved = |path: &Path| Some(real.join(path.strip_prefix(below(root)).ok()?));
            // A link that is in a lasting home would outlast the cache, so the named path gets a mount too.
            let mut targets = vec![real.clone(), below(named), below(&self.inner_home.join(usual))];
            targets.sort();
            targets.dedup();
            let records = self.records(layout.kind, &real);
            self.exposure.caches.push(Cache {
                kind: layout.kind,
                targets,
                masks: masks.iter().filter_map(|(path, it)| Some((moved(path)?, it.clone()))).collect(),
                indexes: indexes.iter().filter_map(|path| moved(path)).collect(),
                records,
                real,
            });
        }
        self.exposure.env.extend(layout.variables.iter().map(|(name, value)| (name.into(), value.into())));
        if layout.kind == "pnpm" {
            self.set_pnpm_store(named);
        }
    }

    /// For where no overlay can be had. Only these two tools can work with a cache that they cannot write.
    pub(super) fn add_read_only_caches(&mut self) {
        self.add_crates();
        // Go's download cache has the layout of a module proxy, so offline it can stand in for one.
        let go =
            LAYOUTS.iter().filter(|it| it.kind == "go").flat_map(|it| it.at).find_map(|it| self.locate(it));
        if !(self.can_reach)(None)
            && let Some(downloads) = go.and_then(|it| self.untrusted.trusted(&it.join("cache/download")))
        {
            let inside = "/.tideyard/go-modules";
            self.exposure.binds.insert(inside.into(), downloads);
            self.exposure.env.push(("GOPROXY".into(), format!("file://{inside}").into()));
        }
    }
}
