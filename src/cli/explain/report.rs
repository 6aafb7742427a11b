//! What `explain` prints, as text or as JSON.

use std::ffi::OsStr;

use serde::Serialize;

use crate::error::printable;
use crate::plan::Sight;

#[derive(Default, Serialize)]
pub(super) struct Report {
    pub settings: Vec<Row>,
    pub files: Vec<Row>,
    pub network: Vec<Row>,
    pub limits: Vec<Row>,
    pub variables: Vec<Row>,
}

#[derive(Default, Serialize)]
pub(super) struct Row {
    pub name: String,
    pub value: String,
    pub origin: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<Change>,
}

/// A flag that has been tried, and the value that the row then has.
#[derive(Serialize)]
pub(super) struct Change {
    /// Quoted for a shell.
    pub flag: String,
    /// A flag on the command line that cannot stand beside it.
    pub replaces: Option<&'static str>,
    pub value: String,
}

impl Row {
    pub fn new(name: impl AsRef<OsStr>, value: impl ToString, origin: impl ToString) -> Self {
        Self { name: shown(name), value: value.to_string(), origin: origin.to_string(), ..Self::default() }
    }
}

impl Report {
    pub fn text(&self) -> String {
        let Self { settings, files, network, limits, variables } = self;
        let titles = ["Settings", "Files", "Network", "Limits", "Variables"];
        let sections = titles.into_iter().zip([settings, files, network, limits, variables]);
        Vec::from_iter(sections.filter(|it| !it.1.is_empty()).map(|(title, rows)| section(title, rows)))
            .join("\n")
    }
}

fn section(title: &str, rows: &[Row]) -> String {
    /// One long path must not push all the other rows off the screen.
    const WIDEST: usize = 44;
    let width = |cell: fn(&Row) -> &String| {
        rows.iter().map(|row| cell(row).chars().count()).filter(|it| *it <= WIDEST).max().unwrap_or_default()
    };
    let (names, values) = (width(|row| &row.name), width(|row| &row.value));
    let mut lines = vec![format!("{title}:")];
    for Row { name, value, origin, notes, changes } in rows {
        lines.push(format!("  {name:names$}  {value:values$}  {origin}"));
        lines.extend(notes.iter().map(|note| format!("      {note}")));
        lines.extend(changes.iter().map(|Change { flag, replaces, value }| match replaces {
            Some(other) => format!("      {value} with {flag}, in place of {other}"),
            None => format!("      {value} with {flag}"),
        }));
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}

pub(super) fn word(sight: Sight) -> &'static str {
    match sight {
        Sight::Hidden => "hidden",
        Sight::Private => "private",
        Sight::ReadOnly => "read-only",
        Sight::CopyOnWrite => "copy on write",
        Sight::ThroughGit => "writable through git",
        Sight::Watched => "watched",
        Sight::Copied => "copied",
        Sight::Writable => "writable",
    }
}

/// With `\xNN` for each byte that is not UTF-8.
pub(super) fn shown(text: impl AsRef<OsStr>) -> String {
    let chunks = text.as_ref().as_encoded_bytes().utf8_chunks();
    chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}
