//! Finds the files of the user's home that an agent's settings and instructions name: the scripts of hooks, and imports.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::UserFiles;
use super::shown::is_text_or_code;
use crate::policy::paths::normalize;

/// The word after one of these is a script. What a command reads or sources may well be a file of keys.
const INTERPRETERS: &[&str] =
    &["bash", "bun", "node", "python", "python3", "ruby", "run", "sh", "tsx", "zsh"];
const MAX_IMPORTS: usize = 64;

impl UserFiles<'_> {
    /// Not those of MCP servers, which are seldom one file, and may be the very project that is being worked on.
    pub fn scripts_in(&self, name: &str, settings: &Value) -> Vec<PathBuf> {
        let is_command = ["command", "notify"].contains(&name);
        match settings {
            _ if name.starts_with("mcp") => Vec::new(),
            Value::String(line) if is_command => self.scripts_among(line.split_whitespace().collect()),
            Value::Array(words) if is_command => {
                self.scripts_among(words.iter().filter_map(Value::as_str).collect())
            }
            Value::Array(items) => items.iter().flat_map(|it| self.scripts_in(name, it)).collect(),
            Value::Object(fields) => fields.iter().flat_map(|(name, it)| self.scripts_in(name, it)).collect(),
            _ => Vec::new(),
        }
    }

    fn scripts_among(&self, words: Vec<&str>) -> Vec<PathBuf> {
        let starts_next = |word: &str| {
            ["&&", "||", "|"].contains(&word) || INTERPRETERS.iter().any(|it| Path::new(word).ends_with(it))
        };
        let started = (0..words.len()).filter(|at| *at == 0 || starts_next(words[at - 1]));
        let names = started.filter_map(|at| self.name_in_home(&words[at].replace(['"', '\''], ""), None));
        names.filter(|name| is_text_or_code(&self.place(name))).collect()
    }

    /// The Markdown files that the instructions of this name bring in with `@PATH`, and those that they do in turn.
    pub fn imports_of(&self, name: &Path) -> Vec<PathBuf> {
        let (mut all, mut done) = (vec![name.to_owned()], 0);
        while let Some(name) = all.get(done).filter(|_| done < MAX_IMPORTS).cloned() {
            done += 1;
            let Ok(Some(Value::String(text))) = self.read(&name) else { continue };
            let words = text.split_whitespace().map(|it| it.trim_end_matches(['.', ',', ')']));
            for path in words.filter_map(|it| it.strip_prefix('@')).filter(|it| it.ends_with(".md")) {
                let new = self.name_in_home(path, name.parent()).filter(|it| !all.contains(it));
                all.extend(new);
            }
        }
        all.split_off(1)
    }

    /// Of a file that exists. A relative path starts at `directory`, if there is one.
    fn name_in_home(&self, path: &str, directory: Option<&Path>) -> Option<PathBuf> {
        let full = match ["~/", "$HOME/", "${HOME}/"].into_iter().find_map(|it| path.strip_prefix(it)) {
            Some(rest) => self.home.join(rest),
            None => directory.map_or_else(|| PathBuf::from(path), |it| self.home.join(it).join(path)),
        };
        Some(normalize(&full).strip_prefix(&self.home).ok()?.to_owned()).filter(|it| self.place(it).is_file())
    }
}
