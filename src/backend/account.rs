//! The account that commands run under.

use std::path::Path;

use crate::plan::Login;

/// The account's lines for /etc/passwd and /etc/group.
pub(super) fn account_entries(uid: u32, gid: u32, home: &Path, login: &Login) -> [(&'static str, String); 2] {
    let [home, shell] = [home, &login.shell].map(|path| path.to_str().filter(|it| !it.contains([':', '\n'])));
    let (user, home, shell) = (&login.name, home.unwrap_or("/"), shell.unwrap_or("/bin/sh"));
    [
        ("/etc/passwd", format!("{user}:x:{uid}:{gid}::{home}:{shell}\n")),
        ("/etc/group", format!("{user}:x:{gid}:\n")),
    ]
}

/// Those two files, whole. The host's or the image's may not list the user.
pub(super) fn account_files(uid: u32, gid: u32, home: &Path, login: &Login) -> [(&'static str, String); 2] {
    let [(passwd, user), (group, own)] = account_entries(uid, gid, home, login);
    [
        (passwd, user + "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"),
        (group, own + "root:x:0:\nnogroup:x:65534:\n"),
    ]
}
