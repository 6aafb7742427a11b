//! Shows a program that the operator has named, with what it needs to start: the toolchain that it is
//! in, or else the code beside it. Whatever else is in a project's directory, such as `.env`, stays out.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::Finder;
use crate::host::{children, read_bounded};
use crate::policy::paths::{Resolved, is_system_path};

const JAVASCRIPT: &[&str] = &["js", "mjs", "cjs", "ts", "mts", "cts"];
const JAVASCRIPT_DIRECTORIES: &[&str] = &["build", "dist", "lib", "src"];
/// Each takes a mount.
const MAX_NEIGHBOURS: usize = 256;

impl Finder<'_> {
    /// `path` is absolute: a program, a script, or a directory of code.
    pub fn add_program(&mut self, path: &Path) {
        let Some(program) = self.untrusted.trusted(path) else { return };
        self.exposure.links.extend(program.links.iter().cloned());
        // A venv's `python` is a link out of it, and a tool on PATH is a link into one.
        let [_, is_shown] = [path, &program.real].map(|path| self.add_toolchain_of(path));
        let shebang = shebang(&program).unwrap_or_default();
        if let Some(interpreter) = shebang.split_whitespace().next().map(Path::new) {
            // The file chose this path, so it counts only if it leads into a toolchain.
            self.add_toolchain_of(interpreter);
            self.add_linked_program(interpreter);
        }
        if is_shown || is_system_path(&program.real) {
            return;
        }
        let directory =
            if program.is_directory { &program.real } else { program.real.parent().unwrap_or(path) };
        let is = |extensions: &[&str], interpreter, mark| match program.is_directory {
            true => directory.join(mark).exists(),
            false => has_extension(&program.real, extensions) || shebang.contains(interpreter),
        };
        if is(JAVASCRIPT, "node", "package.json") {
            self.add_javascript(directory);
        } else if is(&["py"], "python", "") {
            self.add_python(directory);
        }
        if !program.is_directory && !self.is_shown(&program.real) {
            self.show(program);
        }
    }

    fn add_toolchain_of(&mut self, program: &Path) -> bool {
        let directory = program.parent().and_then(|directory| self.untrusted.trusted(directory));
        let Some(directory) = directory.filter(|it| !is_system_path(&it.real)) else { return false };
        // A package, or an application in /opt, is code that needs what is beside it, and no toolchain.
        let is_application = self.recognise(&directory.real).is_some_and(|(layout, _)| layout.kind == "opt");
        if is_application || directory.real.iter().any(|name| name == "node_modules") {
            return false;
        }
        let is_known = self.add_enclosing(&directory);
        if let Some(venv) = directory.real.parent().filter(|it| is_known && it.join("pyvenv.cfg").exists()) {
            self.add_editable_installs(venv);
        }
        is_known
    }

    /// What `pip install -e` and `uv sync` leave in the project that holds the venv.
    fn add_editable_installs(&mut self, venv: &Path) {
        let Some(project) = venv.parent().filter(|it| self.is_narrow(it)) else { return };
        let files = children(&venv.join("lib")).flat_map(|python| children(&python.join("site-packages")));
        for file in files.filter(|file| has_extension(file, &["pth"])) {
            let text =
                String::from_utf8(read_bounded(&file, 1 << 16).unwrap_or_default()).unwrap_or_default();
            let named = text
                .lines()
                .map(|it| if it.starts_with("import __editable__") { project } else { Path::new(it) });
            for directory in named.filter_map(|it| self.untrusted.trusted(it)).collect::<Vec<_>>() {
                if directory.real.starts_with(project) {
                    self.add_python(&directory.real);
                }
            }
        }
    }

    fn add_python(&mut self, directory: &Path) {
        self.add_neighbours(directory, |path| {
            has_extension(path, &["py"]) || path.join("__init__.py").is_file()
        });
    }

    fn add_javascript(&mut self, directory: &Path) {
        if let Some(modules) = directory.ancestors().filter(|it| it.ends_with("node_modules")).last() {
            return self.add_unlinked(modules);
        }
        let above: Vec<_> = directory.ancestors().take_while(|it| self.is_narrow(it)).collect();
        above.iter().for_each(|it| self.add_unlinked(&it.join("node_modules")));
        if let Some(root) = above.iter().find(|it| it.join("package.json").is_file()) {
            let own = directory.strip_prefix(root).ok().and_then(|rest| rest.iter().next());
            let names =
                JAVASCRIPT_DIRECTORIES.iter().chain(&["package.json", "tsconfig.json"]).map(AsRef::as_ref);
            names.chain(own).for_each(|name| self.add_unlinked(&root.join(name)));
        }
        self.add_neighbours(directory, |path| has_extension(path, JAVASCRIPT));
    }

    fn add_neighbours(&mut self, directory: &Path, is_code: impl Fn(&Path) -> bool) {
        if self.is_narrow(directory) {
            children(directory)
                .filter(|it| is_code(it))
                .take(MAX_NEIGHBOURS)
                .for_each(|it| self.add_unlinked(&it));
        }
    }

    /// The server's author could have pointed a link anywhere.
    fn add_unlinked(&mut self, path: &Path) {
        let is_plain =
            |it: &Resolved| it.links.is_empty() && self.is_narrow(&it.real) && !self.is_shown(&it.real);
        if let Some(resolved) = self.untrusted.trusted(path).filter(is_plain) {
            self.show(resolved);
        }
    }
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|extension| extensions.iter().any(|it| extension == *it))
}

/// What follows `#!` on the first line.
fn shebang(program: &Resolved) -> Option<String> {
    let mut start = Vec::new();
    let file = File::open(program.real.is_file().then_some(&program.real)?).ok()?;
    file.take(256).read_to_end(&mut start).ok()?;
    Some(String::from_utf8_lossy(start.strip_prefix(b"#!")?).lines().next()?.to_owned())
}
