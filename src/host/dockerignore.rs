//! The patterns that keep files out of a build.

use std::io;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSet};

use crate::policy::paths::normalize;

/// The first that exists counts.
pub(crate) const IGNORE_FILES: [&str; 2] = [".containerignore", ".dockerignore"];

/// Each pattern starts at the top and covers what lies below its match, and the last one that matches decides.
#[derive(Default)]
pub(crate) struct Exclusions(Vec<Rule>);

struct Rule {
    pattern: PathBuf,
    /// A set of one, since a single glob's matcher panics if the pattern is too large.
    matcher: GlobSet,
    is_exception: bool,
}

impl Exclusions {
    pub fn parse(text: &str) -> io::Result<Self> {
        let rule = |line: &str| {
            let (pattern, is_exception) =
                line.strip_prefix('!').map_or((line, false), |rest| (rest.trim(), true));
            let pattern = normalize(&Path::new("/").join(pattern));
            let mut glob = without_alternatives(&pattern.to_string_lossy()[1..]);
            // To Docker, `**.env` matches at any depth, and `a/**` only what is in `a`.
            if glob.strip_prefix("**").is_some_and(|rest| !rest.is_empty() && !rest.starts_with('/')) {
                glob.insert_str(2, "/*");
            }
            if glob.ends_with("/**") {
                glob.push_str("/*");
            }
            let glob = GlobBuilder::new(&glob).literal_separator(true).allow_unclosed_class(true).build()?;
            Ok::<_, globset::Error>(Rule { pattern, matcher: GlobSet::new([glob])?, is_exception })
        };
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let rules = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(rule);
        rules.collect::<Result<_, _>>().map(Self).map_err(|error: globset::Error| {
            let pattern = error.glob().map(|glob| format!(" {glob:.80}")).unwrap_or_default();
            io::Error::other(format!("cannot use the pattern{pattern}: {}; correct it", error.kind()))
        })
    }

    /// `path` is relative.
    pub fn exclude(&self, path: &Path) -> bool {
        // As to Docker, the pattern `.` matches nothing.
        let matches = |rule: &&Rule| {
            rule.pattern != Path::new("/") && path.ancestors().any(|part| rule.matcher.is_match(part))
        };
        self.0.iter().rfind(matches).is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an exception could bring back something in a directory that is excluded.
    pub fn may_spare_some_of(&self, directory: &Path) -> bool {
        let reaches_below = |pattern: &Path| {
            let mut parts = pattern.iter().skip(1).map(|part| part.to_string_lossy());
            for name in directory {
                match parts.next() {
                    Some(part) if part.contains("**") => return true,
                    Some(part) if *part == *name || part.contains(['*', '?', '[', '\\']) => {}
                    _ => return false,
                }
            }
            parts.next().is_some()
        };
        self.0.iter().any(|rule| rule.is_exception && reaches_below(&rule.pattern))
    }
}

/// To Docker, braces in a glob are plain characters.
pub(crate) fn without_alternatives(glob: &str) -> String {
    glob.replace("\\{", "{").replace("\\}", "}").replace('{', "\\{").replace('}', "\\}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(rules: &str) -> Vec<&'static str> {
        let exclusions = Exclusions::parse(rules).unwrap();
        let files = ["secret", "build/a", "src/build/b", "src/c.log"];
        files.into_iter().filter(|path| !exclusions.exclude(Path::new(path))).collect()
    }

    #[test]
    fn patterns_mean_what_they_do_to_docker() {
        assert_eq!(kept("./secret\nbuild/\n*.log\n{src,x}"), ["src/build/b", "src/c.log"]);
        assert_eq!(kept("**.log\n**ret"), ["build/a", "src/build/b"]);
        assert_eq!(kept(".\nsrc/**\n[a"), ["secret", "build/a"]);
        assert_eq!(kept("*\n!src\n**/*.log"), ["src/build/b"]);
    }

    #[test]
    fn a_directory_is_searched_only_for_an_exception_that_can_match_in_it() {
        let spared = |rules| Exclusions::parse(rules).unwrap().may_spare_some_of(Path::new("a/b"));
        assert_eq!(
            ["!a/b/c", "!*/b/c", "!**/c", "!a/c/d", "!*.md"].map(spared),
            [true, true, true, false, false]
        );
    }
}
