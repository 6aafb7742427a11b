//! The templates that need no config file.

use super::Settings;

pub(super) const DATA_SCIENCE: &str = "data-science";
/// Named as E2B's is.
pub(crate) const CODE_INTERPRETER: &str = "code-interpreter-v1";
const CODE_INTERPRETER_LIST: &str = include_str!("code_interpreter.txt");
const PRELOAD: [&str; 3] = ["numpy", "pandas", "matplotlib.pyplot"];

/// A package that a sandbox does not wait for, until a program imports `module`.
#[derive(Clone, Copy)]
pub(crate) struct Deferred {
    pub requirement: &'static str,
    pub module: &'static str,
}

/// Each requirement, with the comment after it.
fn entries(list: &'static str) -> impl Iterator<Item = (&'static str, Option<&'static str>)> {
    let lines = list.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| {
        line.split_once(" #").map_or((line, None), |(start, comment)| (start, Some(comment.trim())))
    })
}

pub(super) fn template(name: &str) -> Option<Settings> {
    let list = match name {
        DATA_SCIENCE => include_str!("data_science.txt"),
        CODE_INTERPRETER => CODE_INTERPRETER_LIST,
        _ => return None,
    };
    let package = entries(list).map(|(it, _)| it.into()).collect();
    Some(Settings { package, preload: PRELOAD.map(String::from).into(), ..Settings::default() })
}

/// Those of a policy's packages that are deferred: none, unless they come from a template that has some.
pub(crate) fn deferred(packages: &[String]) -> Vec<Deferred> {
    let marked = entries(CODE_INTERPRETER_LIST)
        .filter_map(|(requirement, comment)| Some(Deferred { requirement, module: comment? }));
    let is_template =
        entries(CODE_INTERPRETER_LIST).all(|(wanted, _)| packages.iter().any(|it| it == wanted));
    marked.filter(|_| is_template).collect()
}
