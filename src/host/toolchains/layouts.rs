//! How each kind of toolchain is laid out on disk. The paths are [patterns](super::pattern) below its root.

use std::env;
use std::path::Path;

use super::pattern::{expand, strip_suffix};

pub(super) struct Layout {
    pub kind: &'static str,
    /// Where its programs are. A last `**` stands for that directory and all below it.
    programs: &'static [&'static str],
    /// Unless this is empty, the root's path ends in one of these, or is the value of the `$VARIABLE`.
    at: &'static [&'static str],
    /// Paths that must all exist.
    marks: &'static [&'static str],
    /// What a sandbox sees of it. The empty path is all of it, and `!name` makes an exception.
    shown: &'static [&'static str],
    /// It may have been installed into a prefix that holds other things too, such as `~/local`.
    may_share_root: bool,
    /// Files that may hold credentials, or that fail in a read-only toolchain, as pyenv's hook does
    /// that rewrites its shims after `pip install`.
    pub hidden: &'static [&'static str],
    /// Files that are needed, and are shown without the logins in their URLs.
    pub scrubbed: &'static [&'static str],
    /// A venv's `activate` scripts, which are shown without the variables that were added to them.
    pub activations: &'static [&'static str],
    /// Git directories, which are shown without their credentials.
    pub clones: &'static [&'static str],
    /// Maven's settings, which are shown without their servers' passwords.
    pub maven_settings: &'static [&'static str],
    /// Links to a program of another toolchain, which this one needs. The first match of each counts.
    pub linked_programs: &'static [&'static str],
    /// Links to other toolchains' roots.
    pub linked_roots: &'static [&'static str],
    /// Passed on from the host; one that is a path, only if it leads into the root.
    pub variables: &'static [&'static str],
    /// Set to the root.
    pub root_variable: Option<&'static str>,
    /// The names of the files by which a directory chooses a version for all below it.
    pub version_files: &'static [&'static str],
    /// Its installer adds programs to what is shown, so a sandbox that has caches gets a copy of its own.
    pub takes_installs: bool,
}

/// Recognised by what is in it.
const fn prefix(kind: &'static str, marks: &'static [&'static str]) -> Layout {
    Layout {
        kind,
        programs: &["bin"],
        at: &[],
        marks,
        shown: &[""],
        may_share_root: false,
        hidden: &[],
        scrubbed: &[],
        activations: &[],
        clones: &[],
        maven_settings: &[],
        linked_programs: &[],
        linked_roots: &[],
        variables: &[],
        root_variable: None,
        version_files: &[],
        takes_installs: false,
    }
}

/// The same for one that is installed with `--prefix`.
const fn installed(kind: &'static str, marks: &'static [&'static str]) -> Layout {
    Layout { may_share_root: true, ..prefix(kind, marks) }
}

/// Recognised by where it is.
const fn place(kind: &'static str, at: &'static [&'static str], shown: &'static [&'static str]) -> Layout {
    Layout { at, shown, ..prefix(kind, &[]) }
}

/// rbenv, and the managers that are modelled on it.
const fn like_rbenv(kind: &'static str, marks: &'static [&'static str], root: &'static str) -> Layout {
    Layout {
        programs: &["shims", "bin"],
        hidden: &["vars", "versions/*/etc/npmrc", "versions/*/etc/gemrc"],
        clones: &[".git", "plugins/*/.git"],
        root_variable: Some(root),
        ..prefix(kind, marks)
    }
}

const PYENV: Layout = Layout {
    hidden: &[
        "pyenv.d/exec/pip-rehash",
        "vars",
        "versions/*/pip.conf",
        "versions/*/.condarc",
        "versions/*/conda-meta",
        "versions/*/etc/conda",
        "versions/*/envs/*/pip.conf",
        "versions/*/envs/*/conda-meta",
        "versions/*/envs/*/etc/conda",
        "versions/*/envs/*/bin/postactivate",
    ],
    activations: &["versions/*/envs/*/bin/activate"],
    variables: &["PYENV_VERSION"],
    version_files: &[".python-version"],
    ..like_rbenv("pyenv", &["versions", "libexec/pyenv"], "PYENV_ROOT")
};

/// What mise has in common with asdf, whose plug-ins it can use.
const ASDF: Layout = Layout {
    programs: &["shims", "bin", "installs/**"],
    hidden: &[
        "installs/node*/*/etc/npmrc",
        "installs/python/*/pip.conf",
        "installs/python/*/.condarc",
        "installs/python/*/conda-meta",
        "installs/python/*/etc/conda",
        "installs/ruby/*/etc/gemrc",
    ],
    scrubbed: &["installs/pipx-*/*/*/uv-receipt.toml", "installs/pipx-*/*/venvs/*/pipx_metadata.json"],
    clones: &["plugins/*/.git"],
    maven_settings: &["installs/maven/*/conf/settings.xml", "installs/maven/*/apache-*/conf/settings.xml"],
    variables: &["ASDF_DIR", "ASDF_*_VERSION"],
    root_variable: Some("ASDF_DATA_DIR"),
    takes_installs: true,
    version_files: &[".python-version", ".ruby-version", ".node-version", ".nvmrc"],
    ..place(
        "asdf",
        &[".asdf", "asdf", "asdf-vm", "$ASDF_DATA_DIR", "$ASDF_DIR"],
        &["shims", "installs", "plugins", "bin", "lib", "libexec", "version.txt"],
    )
};

const NODE: Layout = Layout {
    programs: &["bin", "lib/node_modules/**"],
    hidden: &["etc/npmrc"],
    ..installed("node", &["bin/node", "lib/node_modules"])
};

/// What a prefix has in `etc`, `var` and at its top is settings and data.
const CODE: &[&str] = &["bin", "sbin", "lib", "lib64", "libexec", "include", "share"];
/// Also each tool of uv and pipx, and Poetry's own environment.
const VENV: Layout = Layout {
    // `python -m venv .` makes a whole project the root.
    shown: &["bin", "lib", "lib64", "include", "share", "pyvenv.cfg"],
    // virtualenvwrapper's hooks, in which people export their secrets.
    hidden: &["bin/preactivate", "bin/postactivate", "bin/predeactivate", "bin/postdeactivate", "bin/.env"],
    activations: &["bin/activate", "bin/activate.csh", "bin/activate.fish"],
    linked_programs: &["bin/python"],
    variables: &["VIRTUAL_ENV"],
    ..prefix("venv", &["pyvenv.cfg"])
};

/// One that a project's manager keeps outside the project, and installs into.
pub(super) const PROJECT_VENV: Layout = Layout { takes_installs: true, ..VENV };

const IN_OPT: &[&str] = &["opt/*", "opt/*/*"];

/// The first that matches counts.
pub(super) const LAYOUTS: &[Layout] = &[
    // Version managers.
    Layout {
        at: &["mise", "rtx", "$MISE_DATA_DIR"],
        shown: &["shims", "installs", "plugins", "http-tarballs"],
        kind: "mise",
        linked_programs: &["shims/*"],
        variables: &["MISE_ENV", "MISE_*_VERSION"],
        root_variable: Some("MISE_DATA_DIR"),
        ..ASDF
    },
    ASDF,
    Layout {
        programs: &["bin", "tools/image/**"],
        hidden: &["tools/image/node/*/etc/npmrc"],
        linked_programs: &["bin/node"],
        root_variable: Some("VOLTA_HOME"),
        ..place("volta", &[".volta", "$VOLTA_HOME"], &["bin", "tools", "layout.v*"])
    },
    Layout {
        programs: &["shims"],
        root_variable: Some("RYE_HOME"),
        ..place("rye", &[".rye", "$RYE_HOME"], &["shims", "self", "py", "tools", "uv"])
    },
    Layout {
        programs: &["bin", "rubies/**", "gems/**"],
        hidden: &["rubies/*/etc/gemrc"],
        variables: &["GEM_HOME", "GEM_PATH"],
        ..place("rvm", &[".rvm"], &["bin", "rubies", "gems", "wrappers", "environments"])
    },
    Layout {
        hidden: &["envs/*/conda-meta", "envs/*/etc/conda"],
        ..place("pixi", &[".pixi", "$PIXI_HOME"], &["bin", "envs"])
    },
    place("ghcup", &[".ghcup"], &["bin", "ghc", "hls", "share"]),
    place("elan", &[".elan"], &["bin", "toolchains", "settings.toml"]),
    // Where a language's installer puts programs.
    Layout { takes_installs: true, ..place("cargo", &[".cargo", "$CARGO_HOME"], &["bin"]) },
    place("deno", &[".deno", "$DENO_INSTALL"], &["bin"]),
    Layout {
        programs: &["bin", "install/global/**"],
        ..place("bun", &[".bun", "$BUN_INSTALL"], &["bin", "install/global/node_modules"])
    },
    Layout {
        programs: &["", "bin"],
        hidden: &["nodejs/*/etc/npmrc", "global/*/.npmrc"],
        ..place("pnpm", &["share/pnpm", "$PNPM_HOME"], &["*", "!store"])
    },
    Layout { programs: &["node_modules/**"], ..place("yarn", &["yarn/global"], &["node_modules"]) },
    Layout { programs: &["vendor/bin"], ..place("composer", &["composer", ".composer"], &["vendor"]) },
    Layout {
        programs: &["", "tools"],
        variables: &["DOTNET_ROOT"],
        ..place(
            "dotnet",
            &[".dotnet", "$DOTNET_ROOT"],
            &["dotnet", "host", "packs", "sdk", "sdk-manifests", "shared", "templates", "tools"],
        )
    },
    // The global prefix is ~/.local, which holds much else.
    Layout {
        programs: &["**"],
        marks: &["package.json"],
        hidden: &[".npmrc"],
        ..place("npm", &[".local/lib/node_modules/*", ".local/lib/node_modules/@*/*"], &[""])
    },
    Layout {
        programs: &["bin", "sbin", "Cellar/**"],
        shown: &[
            "bin",
            "sbin",
            "lib",
            "include",
            "share",
            "opt",
            "Cellar",
            "Caskroom",
            "etc/ca-certificates",
            "etc/openssl@*/cert.pem",
            "etc/openssl@*/openssl.cnf",
            "Homebrew/bin",
            "Homebrew/Library/Homebrew",
        ],
        maven_settings: &["Cellar/maven/*/libexec/conf/settings.xml"],
        ..prefix("homebrew", &["bin/brew", "Cellar"])
    },
    VENV,
    PYENV,
    // pyenv itself is installed elsewhere, by the system's package manager.
    Layout { programs: &["shims"], marks: &["versions", "shims/python3"], ..PYENV },
    Layout {
        variables: &["RBENV_VERSION"],
        version_files: &[".ruby-version"],
        ..like_rbenv("rbenv", &["shims/ruby", "versions"], "RBENV_ROOT")
    },
    Layout {
        variables: &["NODENV_VERSION"],
        version_files: &[".node-version"],
        ..like_rbenv("nodenv", &["shims/node", "versions"], "NODENV_ROOT")
    },
    Layout {
        variables: &["GOENV_VERSION"],
        version_files: &[".go-version"],
        ..like_rbenv("goenv", &["shims/go", "versions"], "GOENV_ROOT")
    },
    Layout {
        linked_roots: &["versions/*"],
        variables: &["JENV_VERSION"],
        version_files: &[".java-version"],
        ..like_rbenv("jenv", &["shims/java", "versions"], "JENV_ROOT")
    },
    Layout {
        programs: &["bin", "condabin"],
        hidden: &[
            ".condarc",
            "condarc",
            ".mambarc",
            "condarc.d",
            "etc/npmrc",
            // Activation scripts, in which people export their secrets.
            "etc/conda",
            "pip.conf",
            // A channel's token is a part of its URL's path.
            "conda-meta",
            "pkgs",
            "envs/*/.condarc",
            "envs/*/etc/npmrc",
            "envs/*/etc/conda",
            "envs/*/pip.conf",
            "envs/*/conda-meta",
        ],
        variables: &["CONDA_PREFIX", "CONDA_DEFAULT_ENV"],
        ..prefix("conda", &["conda-meta"])
    },
    // One version under nvm, fnm or n, or an unpacked release.
    NODE,
    Layout { marks: &["bin/node", "include/node"], ..NODE },
    // Where `npm install --global` puts programs if it is given a prefix of its own.
    Layout {
        kind: "npm",
        may_share_root: false,
        marks: &["lib/node_modules"],
        shown: &["bin", "lib/node_modules"],
        ..NODE
    },
    Layout { hidden: &["pip.conf"], ..installed("python", &["bin/python3", "lib", "include"]) },
    Layout { variables: &["GOROOT"], ..prefix("go", &["bin/go", "pkg/tool", "src"]) },
    Layout { takes_installs: true, ..place("go", &["go", "$GOPATH"], &["bin"]) },
    installed("rust", &["bin/rustc", "lib/rustlib"]),
    prefix("java", &["bin/java", "release"]),
    Layout { maven_settings: &["conf/settings.xml"], ..prefix("maven", &["bin/mvn", "boot"]) },
    Layout { hidden: &["init.d", "gradle.properties"], ..installed("gradle", &["bin/gradle", "lib"]) },
    Layout { hidden: &["etc/gemrc"], ..installed("ruby", &["bin/ruby", "lib/ruby"]) },
    Layout {
        shown: &["bin", "gems", "specifications", "extensions"],
        variables: &["GEM_HOME", "GEM_PATH"],
        ..prefix("gems", &["specifications", "gems"])
    },
    Layout { shown: &["bin"], ..prefix("bun", &["bin/bun", "install"]) },
    Layout { programs: &[""], at: &["zig*", "zig/*"], ..prefix("zig", &["zig", "lib/std"]) },
    Layout {
        programs: &["platform-tools", "cmdline-tools/*/bin", "build-tools/*", "emulator"],
        variables: &["ANDROID_HOME", "ANDROID_SDK_ROOT"],
        ..prefix("android", &["platform-tools", "licenses"])
    },
    // Any other SDK, by where its manager keeps it.
    Layout {
        hidden: &["init.d", "gradle.properties"],
        maven_settings: &["conf/settings.xml"],
        ..place("sdkman", &["candidates/*/*"], &[""])
    },
    Layout { variables: &["OPAM_SWITCH_PREFIX"], ..place("opam", &[".opam/*"], &["bin", "lib", "share"]) },
    // An application that keeps its libraries beside its program, as browsers do.
    Layout { programs: &[""], at: IN_OPT, hidden: &[".env"], ..prefix("opt", &["lib*.so"]) },
    Layout {
        programs: &["bin", "sbin", "lib/**", "libexec/**", "share/**"],
        hidden: &["bin/.env", "bin/setenv.sh"],
        ..place("opt", IN_OPT, CODE)
    },
];

/// Programs that are one file and need nothing beside it, each with its kind.
pub(super) const SINGLE_FILES: &[(&str, &str)] =
    &[("uv", "uv"), ("uvx", "uv"), ("deno", "deno"), ("mise", "mise"), ("asdf", "asdf"), ("fnm", "fnm")];

impl Layout {
    /// The root of the toolchain whose programs are in `directory`, a real path, if it has this layout.
    pub fn root_of<'a>(&self, directory: &'a Path) -> Option<&'a Path> {
        let root_above =
            |directory, programs| strip_suffix(directory, programs).filter(|it| self.is_root(it));
        self.programs.iter().find_map(|programs| match programs.strip_suffix("**") {
            Some(top) => directory.ancestors().find_map(|it| root_above(it, top)),
            None => root_above(directory, programs),
        })
    }

    /// What a sandbox sees of `root`. One that is named for a version holds that release alone.
    pub fn shown(&self, root: &Path) -> &'static [&'static str] {
        let name = root.file_name().unwrap_or_default().to_string_lossy();
        let is_version =
            |word: &str| word.trim_start_matches('v').starts_with(|it: char| it.is_ascii_digit());
        if self.may_share_root && !name.split('-').any(is_version) { CODE } else { self.shown }
    }

    fn is_root(&self, root: &Path) -> bool {
        let is_at = |place: &&str| match place.strip_prefix('$') {
            Some(name) => env::var_os(name).is_some_and(|value| root == Path::new(&value)),
            None => strip_suffix(root, place).is_some(),
        };
        (self.at.is_empty() || self.at.iter().any(is_at))
            && self.marks.iter().all(|mark| expand(root, mark).iter().any(|it| it.exists()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_is_found_from_any_depth_only_where_the_layout_says_so() {
        let layout = Layout { programs: &["bin", "installs/**"], ..place("any", &["manager"], &[]) };
        let root_of = |directory: &'static str| layout.root_of(Path::new(directory)).and_then(Path::to_str);
        for directory in ["/a/manager/bin", "/a/manager/installs", "/a/manager/installs/x/1/bin"] {
            assert_eq!(root_of(directory), Some("/a/manager"));
        }
        for other in ["/a/manager/bin/x", "/a/other/bin", "/a/manager", "/"] {
            assert_eq!(root_of(other), None);
        }
    }
}
