//! Goes through `PATH`, so that the program which the host finds is the one that a sandbox finds.
//!
//! A directory with a known layout is shown with its toolchain. One such as `~/.local/bin` holds a bit of
//! everything, so its programs are judged one by one. So are the links of the former, which may lead out of it.
//!
//! A tool that the user has linked into `~/.local/bin` is linked again at each start, over one of the same name that a
//! sandbox has installed.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::Finder;
use super::layouts::SINGLE_FILES;
use super::pattern::{expand, is_named};
use crate::policy::paths::{self, Resolved, is_system_path};

/// Of a directory with more programs than this, only [`RUNTIMES`] are looked at, since each takes a mount. In
/// one that is not shown, so are those in whose place another would run.
const MAX_LOOSE_PROGRAMS: usize = 256;
const RUNTIMES: &[&str] =
    &["cargo", "deno", "git", "go", "java", "node", "npm", "python", "python3", "ruby", "uv"];
/// WSL puts Windows' directories on `PATH`, where every file is executable, and slow to open.
const WINDOWS_DRIVES: &str = "/mnt/c";
/// Every snap's program is a link to this one, which needs privileges that no sandbox has.
const SNAP: &str = "/usr/bin/snap";

/// A program on `PATH` that the search does not show.
#[derive(Debug)]
pub(crate) struct Withheld {
    program: PathBuf,
    pub target: Resolved,
    /// A sandbox may have chosen the target, so no warning names it, or a flag that would grant it.
    is_untrusted: bool,
}

/// A program that the host would run and that is not shown, where a later one of its name is.
#[derive(Debug)]
pub(crate) struct Eclipsed {
    pub withheld: Withheld,
    substitute: PathBuf,
}

impl Eclipsed {
    pub fn warning(&self) -> String {
        let Withheld { program, target, is_untrusted } = &self.withheld;
        let (program, substitute) = (program.display(), self.substitute.display());
        let (cause, remedy) = if target.real == Path::new(SNAP) {
            ("a snap, which cannot run in a sandbox", "install it in another way".into())
        } else if *is_untrusted {
            (
                "reached by a link that a sandbox can write, and such a link grants nothing",
                "if you know the toolchain that it leads to, put that on PATH or grant it with --readable-root".into(),
            )
        } else {
            (
                "not part of a known toolchain and may hold secrets",
                format!("grant it with --readable-root {program}, and likewise what it needs"),
            )
        };
        format!("{substitute} runs in place of {program}, which is {cause}; {remedy}")
    }
}

impl Finder<'_> {
    pub(super) fn add_search_path(&mut self) {
        // Unlike `search_path`, `order` also has the directories that a sandbox can write.
        let (mut order, mut judged, mut withheld) = (Vec::new(), Vec::new(), Vec::new());
        for entry in env::split_paths(&env::var_os("PATH").unwrap_or_default()) {
            let Some(directory) = self.untrusted.trusted(&entry).filter(|it| it.is_directory) else {
                if entry.is_absolute() && entry.is_dir() && !order.contains(&entry) {
                    withheld.extend(untrusted_runtimes(&entry));
                    order.push(entry);
                }
                continue;
            };
            // As for Nix's profiles, which are links into its store.
            self.keep_links_to_system(&directory);
            if self.search_path.contains(&directory.real) || directory.real.starts_with(WINDOWS_DRIVES) {
                continue;
            }
            self.search_path.push(directory.real.clone());
            order.push(directory.real.clone());
            if directory.real.ends_with("bin") && directory.real.join("rustup").is_file() {
                self.add_rustup();
            }
            if is_system_path(&directory.real) {
                // A package manager fills the others, and what it links to is in the system's directories too.
                judged.extend(directory.real.ends_with("local/bin").then_some((directory, true)));
            } else {
                let is_shown = self.add_enclosing(&directory);
                judged.push((directory, is_shown));
            }
        }
        for (directory, is_shown) in &judged {
            withheld.extend(self.add_loose_programs(directory, *is_shown));
        }
        self.note_eclipsed(withheld, &order);
    }

    pub(super) fn has_program(&self, name: &str) -> bool {
        self.search_path.iter().rev().any(|directory| directory.join(name).exists())
    }

    fn keep_links_to_system(&mut self, target: &Resolved) {
        if is_system_path(&target.real) {
            self.exposure.links.extend(target.links.iter().filter(|it| !is_system_path(&it.path)).cloned());
        }
    }

    /// Returns those that cannot be shown. In a directory that `is_shown`, only a link can be one.
    fn add_loose_programs(&mut self, directory: &Resolved, is_shown: bool) -> Vec<Withheld> {
        let entries = fs::read_dir(&directory.real).into_iter().flatten().flatten();
        let may_be_unseen = |kind: fs::FileType| kind.is_symlink() || (kind.is_file() && !is_shown);
        let mut programs: Vec<_> =
            entries.filter(|it| it.file_type().is_ok_and(may_be_unseen)).map(|it| it.path()).collect();
        if programs.len() > MAX_LOOSE_PROGRAMS {
            let others = self.search_path.iter().skip_while(|it| **it != directory.real).skip(1);
            let has_namesake = |name: &OsStr| !is_shown && others.clone().any(|it| it.join(name).exists());
            programs.retain(|program| {
                RUNTIMES.iter().any(|name| is_named(program, name))
                    || program.file_name().is_some_and(has_namesake)
            });
        }
        let mut withheld = Vec::new();
        for program in programs {
            let Some(target) = self.untrusted.trusted(&program).filter(|it| !it.is_directory) else {
                continue;
            };
            match self.add_target(&target) {
                true => self.exposure.links.extend(directory.links.iter().cloned()),
                false => withheld.push(Withheld { program, target, is_untrusted: false }),
            }
        }
        withheld
    }

    /// Shows what a program resolves to, with its toolchain, if that is safe.
    pub(super) fn add_target(&mut self, target: &Resolved) -> bool {
        if target.real == Path::new(SNAP) && !target.links.is_empty() {
            return false;
        }
        let is_shown = is_system_path(&target.real)
            || self.is_shown(&target.real)
            || (!target.links.is_empty() && self.add_toolchain_around(target))
            || self.add_single_file(target);
        if is_shown {
            self.exposure.links.extend(target.links.iter().cloned());
        }
        is_shown
    }

    /// Whether the file is now shown, which a layout need not do for all that is below its root.
    pub(super) fn add_toolchain_around(&mut self, file: &Resolved) -> bool {
        let real = file.real.parent().unwrap_or(&file.real).to_owned();
        self.add_enclosing(&Resolved { real, links: Vec::new(), is_directory: true })
            && self.is_shown(&file.real)
    }

    /// A compiled program, or a launcher that pip has generated. A script that somebody wrote may hold a token.
    fn add_single_file(&mut self, file: &Resolved) -> bool {
        let Some(start) = start_of_program(&file.real) else { return false };
        let known = SINGLE_FILES.iter().find(|(name, _)| is_named(&file.real, name));
        let kind = match (known, python_of_launcher(&start)) {
            (Some((_, kind)), _) => *kind,
            _ if start.starts_with(b"\x7fELF") => "program",
            (_, Some(python)) if self.is_own && self.add_linked_program(python) => "pip",
            _ => return false,
        };
        self.exposure.found.insert(file.real.clone(), kind);
        self.show(file.clone());
        if kind == "program" {
            self.add_what_is_beside(&file.real);
        }
        true
    }

    /// What `pip install --user` has installed. The sandbox's own goes to that path, so a `.pth` file leads here.
    pub(super) fn add_user_site(&mut self, is_in_place: bool) {
        for site in expand(self.home, ".local/lib/python3*/site-packages") {
            let (Some(host), Ok(relative)) = (self.untrusted.trusted(&site), site.strip_prefix(self.home))
            else {
                continue;
            };
            let inside =
                if is_in_place { host.real.clone() } else { Path::new("/.tideyard/user").join(relative) };
            let line =
                format!("import site; site.addsitedir({})\n", serde_json::json!(inside.to_string_lossy()));
            self.exposure.seeds.push((relative.join("tideyard-host.pth"), line.into()));
            self.exposure.found.insert(host.real.clone(), "pip");
            self.exposure.binds.insert(inside, host);
        }
    }

    fn note_eclipsed(&mut self, withheld: Vec<Withheld>, order: &[PathBuf]) {
        let unseen: BTreeSet<_> = withheld.iter().map(|it| it.program.clone()).collect();
        for withheld in withheld {
            let name = withheld.program.file_name().unwrap_or_default().to_owned();
            let mut namesakes = order.iter().map(|it| it.join(&name)).filter(|it| is_program(it));
            if namesakes.next().as_ref() == Some(&withheld.program)
                && let Some(substitute) = namesakes.find(|it| !unseen.contains(it))
            {
                self.exposure.eclipsed.push(Eclipsed { withheld, substitute });
            }
        }
    }
}

/// Those of a directory such as an activated `.venv/bin`. Each runs only if something else shows its target.
fn untrusted_runtimes(directory: &Path) -> impl Iterator<Item = Withheld> {
    RUNTIMES.iter().map(|name| directory.join(name)).filter(|it| is_program(it)).filter_map(|program| {
        Some(Withheld { target: paths::resolve(&program).ok()?, program, is_untrusted: true })
    })
}

pub(crate) fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}

/// More than a whole launcher.
fn start_of_program(path: &Path) -> Option<Vec<u8>> {
    let path = Some(path).filter(|it| is_program(it))?;
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut start = [0; 1024];
    let length = file.read(&mut start).ok()?;
    Some(start[..length].to_vec())
}

/// The interpreter of a console script, if every line is one that pip or uv writes.
fn python_of_launcher(script: &[u8]) -> Option<&Path> {
    const LINES: &[&str] = &[
        "# -*- coding",
        "import re",
        "import sys",
        "from ",
        "if __name__ ==",
        "if sys.argv[0].endswith(",
        "elif sys.argv[0].endswith(",
        "sys.argv[0] = ",
        "sys.exit(",
    ];
    let (first, rest) = str::from_utf8(script).ok()?.strip_prefix("#!")?.split_once('\n')?;
    let is_generated = |line: &str| line.is_empty() || LINES.iter().any(|it| line.starts_with(it));
    let ends = rest.trim_end().ends_with("())");
    (ends && rest.lines().map(str::trim).all(is_generated)).then(|| Path::new(OsStr::new(first)))
}
