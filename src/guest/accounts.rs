//! The sandbox's accounts, read from its own files, since a static program cannot ask the C library.

use std::{fs, io};

use super::sys;

#[derive(Debug, PartialEq)]
pub struct Login {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl Login {
    /// Takes `USER[:GROUP]`, each a name or a number, as a Dockerfile's `USER` does.
    pub fn find(wanted: &str) -> io::Result<Self> {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        let accounts = read("/etc/passwd") + "\nroot:x:0:0::/root";
        Self::among(&accounts, &read("/etc/group"), wanted).map_or(sys::refusal(sys::ENOENT), Ok)
    }

    fn among(accounts: &str, groups: &str, wanted: &str) -> Option<Self> {
        let (user, group) =
            wanted.split_once(':').map_or((wanted, None), |(user, group)| (user, Some(group)));
        let listed = rows(accounts).find_map(|row| match row[..] {
            [name, _, uid, gid, _, home, ..] if name == user || uid == user => {
                Some((name, uid.parse().ok()?, gid.parse().ok()?, home))
            }
            _ => None,
        });
        let (name, uid, gid, home) = listed.or_else(|| Some((user, user.parse().ok()?, 0, "/")))?;
        let numbers = |is_wanted: &dyn Fn(&str, &str) -> bool| {
            Vec::from_iter(rows(groups).filter_map(|row| match row[..] {
                [group, _, gid, members] if is_wanted(group, members) => gid.parse::<u32>().ok(),
                _ => None,
            }))
        };
        let (gid, mut groups) = match group {
            Some(wanted) => (
                wanted.parse().ok().or_else(|| numbers(&|group, _| group == wanted).first().copied())?,
                Vec::new(),
            ),
            None => (gid, numbers(&|_, members| members.split(',').any(|it| it == name))),
        };
        groups.retain(|it| *it != gid);
        groups.insert(0, gid);
        Some(Self { name: name.into(), uid, gid, groups, home: home.into() })
    }

    pub fn variables(&self) -> [(&str, &str); 3] {
        [("HOME", &self.home), ("USER", &self.name), ("LOGNAME", &self.name)]
    }
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_is_named_as_in_a_dockerfile() {
        let find = |wanted| {
            let login =
                Login::among("db:x:101:103::/var/db:/bin/sh\n", "db:x:103:\nssl:x:102:a,db\n", wanted)?;
            Some((login.uid, login.groups, login.home))
        };
        assert_eq!(find("db"), Some((101, vec![103, 102], "/var/db".into())));
        assert_eq!(find("101"), find("db"));
        assert_eq!(find("db:ssl"), Some((101, vec![102], "/var/db".into())));
        assert_eq!(find("7"), Some((7, vec![0], "/".into())));
        assert_eq!((find("other"), find("db:other")), (None, None));
    }
}
