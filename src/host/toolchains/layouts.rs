//! How each kind of toolchain is laid out on disk.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub(super) struct Layout {
    pub kind: &'static str,
    /// Where its programs are, below its root.
    programs: &'static [&'static str],
    /// Paths below the root that must all exist.
    marks: &'static [&'static str],
    /// What a sandbox sees of it; the empty path is all of it.
    pub shown: &'static [&'static str],
    /// Files that may hold credentials, or that fail in a read-only toolchain, as pyenv's hook does
    /// that rewrites its shims after `pip install`.
    pub hidden: &'static [&'static str],
    /// Passed on from the host.
    pub variables: &'static [&'static str],
    /// Set to the root.
    pub root_variable: Option<&'static str>,
}

const fn prefix(kind: &'static str, marks: &'static [&'static str]) -> Layout {
    Layout { kind, programs: &["bin"], marks, shown: &[""], hidden: &[], variables: &[], root_variable: None }
}

/// The first that matches counts.
pub(super) const LAYOUTS: &[Layout] = &[
    Layout {
        programs: &["shims", "bin"],
        hidden: &["pyenv.d/exec/pip-rehash"],
        variables: &["PYENV_VERSION"],
        root_variable: Some("PYENV_ROOT"),
        ..prefix("pyenv", &["versions", "libexec/pyenv"])
    },
    // pyenv itself is installed elsewhere, by the system's package manager.
    Layout {
        programs: &["shims"],
        variables: &["PYENV_VERSION"],
        root_variable: Some("PYENV_ROOT"),
        ..prefix("pyenv", &["versions", "shims/python3"])
    },
    Layout { hidden: &["pip.conf"], variables: &["VIRTUAL_ENV"], ..prefix("venv", &["pyvenv.cfg"]) },
    Layout {
        programs: &["bin", "condabin"],
        hidden: &[
            ".condarc",
            "condarc",
            ".mambarc",
            "condarc.d",
            "etc/npmrc",
            "pip.conf",
            "conda-meta/state",
        ],
        variables: &["CONDA_PREFIX", "CONDA_DEFAULT_ENV"],
        ..prefix("conda", &["conda-meta"])
    },
    // One version under nvm, fnm, asdf, mise or n, or an unpacked release.
    Layout {
        programs: &["bin", "lib/node_modules"],
        hidden: &["etc/npmrc"],
        ..prefix("node", &["bin/node", "lib/node_modules"])
    },
    Layout { hidden: &["etc/npmrc"], ..prefix("node", &["bin/node", "include/node"]) },
    // Where `npm install --global` puts programs if it is given a prefix of its own.
    Layout { shown: &["bin", "lib/node_modules"], ..prefix("npm", &["lib/node_modules"]) },
    Layout { hidden: &["pip.conf"], ..prefix("python", &["bin/python3", "lib", "include"]) },
    Layout { variables: &["GOROOT"], ..prefix("go", &["bin/go", "pkg/tool", "src"]) },
    prefix("rust", &["bin/rustc", "lib/rustlib"]),
    Layout { variables: &["JAVA_HOME"], ..prefix("java", &["bin/java", "release"]) },
    Layout { shown: &["bin"], ..prefix("bun", &["bin/bun", "install"]) },
    Layout {
        programs: &["shims", "bin"],
        variables: &["RBENV_VERSION"],
        root_variable: Some("RBENV_ROOT"),
        ..prefix("rbenv", &["versions", "shims/ruby"])
    },
    Layout {
        programs: &["bin", "sbin"],
        shown: &["bin", "sbin", "lib", "include", "share", "opt", "Cellar"],
        ..prefix("homebrew", &["bin/brew", "Cellar"])
    },
];

/// Programs that are looked for in the other directories on `PATH`, by name without a version. Those
/// with a kind are one self-contained file; the others count only as links into a toolchain.
pub(super) const LOOSE_PROGRAMS: &[(&str, Option<&str>)] = &[
    ("uv", Some("uv")),
    ("uvx", Some("uv")),
    ("deno", Some("deno")),
    ("python", None),
    ("pip", None),
    ("node", None),
    ("npm", None),
    ("npx", None),
    ("go", None),
    ("poetry", None),
    ("pdm", None),
    ("hatch", None),
    ("ruff", None),
    ("tox", None),
];

impl Layout {
    /// The root of the toolchain whose programs are in `directory`, a real path, if it has this layout.
    pub fn root_of<'a>(&self, directory: &'a Path) -> Option<&'a Path> {
        // By bytes, since every launch tries every layout on all of `PATH`, and components are slow.
        let root_above = |programs: &&str| {
            directory.as_os_str().as_bytes().strip_suffix(programs.as_bytes())?.strip_suffix(b"/")
        };
        let root = match self.programs.iter().find_map(root_above)? {
            b"" => Path::new("/"),
            root => Path::new(OsStr::from_bytes(root)),
        };
        self.marks.iter().all(|mark| root.join(mark).exists()).then_some(root)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_names_count_as_the_programs_directory() {
        let layout = Layout { programs: &["bin", "lib/node_modules"], ..prefix("any", &[]) };
        let root_of = |directory: &'static str| layout.root_of(Path::new(directory)).and_then(Path::to_str);
        assert_eq!(root_of("/a/b/bin"), Some("/a/b"));
        assert_eq!(root_of("/a/lib/node_modules"), Some("/a"));
        assert_eq!(root_of("/bin"), Some("/"));
        for other in ["/a/sbin", "/a/zlib/node_modules", "/a/bin/x", "/"] {
            assert_eq!(root_of(other), None);
        }
    }
}
