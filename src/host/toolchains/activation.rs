//! A virtual environment's `activate` scripts, to which people add the variables that hold their secrets.

use std::path::Path;

use super::pattern::matches;
use crate::host::read_bounded;

/// What the scripts of venv, virtualenv and uv set.
const USUAL: &[&str] = &[
    "*VIRTUAL_ENV",
    "VIRTUAL_ENV_*",
    "_OLD_*",
    "PATH",
    "PS1",
    "PYTHONHOME",
    "SCRIPT_PATH",
    "PKG_CONFIG_PATH",
    "TCL_LIBRARY",
    "TK_LIBRARY",
];

/// What to show in place of a script that sets anything else.
pub(super) fn replacement(script: &Path) -> Option<Vec<u8>> {
    let Some(text) = read_bounded(script, 1 << 20) else { return script.is_file().then(Vec::new) };
    if !String::from_utf8_lossy(&text).lines().any(sets_unusual) {
        return None;
    }
    if script.extension().is_some() {
        return Some(Vec::new());
    }
    let root =
        script.parent().and_then(Path::parent).unwrap_or(script).to_string_lossy().replace('\'', r"'\''");
    let plain = format!(
        "echo 'tideyard: the variables that were added to this script are left out; pass them with --env' >&2\n\
         _OLD_VIRTUAL_PATH=$PATH\n\
         deactivate() {{ PATH=$_OLD_VIRTUAL_PATH; unset VIRTUAL_ENV; unset -f deactivate; }}\n\
         export VIRTUAL_ENV='{root}'\n\
         export PATH=\"$VIRTUAL_ENV/bin:$PATH\"\n"
    );
    Some(plain.into_bytes())
}

/// In the syntax of sh, csh or fish. A line that is commented out counts too.
fn sets_unusual(line: &str) -> bool {
    let words = Vec::from_iter(line.split([' ', '\t', ';', '#']).filter(|it| !it.is_empty()));
    let is_export = |word: &str| word == "setenv" || (word.starts_with('-') && word.contains('x'));
    let exported = words.windows(2).filter(|it| is_export(it[0])).map(|it| it[1]);
    let assigned = words.iter().filter_map(|word| Some(word.split_once('=')?.0));
    let is_name =
        |it: &&str| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    exported.chain(assigned).filter(is_name).any(|name| !USUAL.iter().any(|it| matches(it, name.as_bytes())))
}
