//! Picks the entries of a `.netrc` that an installer needs.

use std::collections::BTreeSet;

/// The file with only the entries for the `hosts`, and for others in their domains, where an index may keep its files.
/// A `default` would go to any host that a package links to, so it is bound to the `hosts`.
pub(super) fn for_hosts(text: &str, hosts: &BTreeSet<String>) -> String {
    fn domain(host: &str) -> &str {
        host.split_once('.').map(|it| it.1).filter(|it| it.contains('.')).unwrap_or(host)
    }
    let (entries, mut kept) = (entries(text), String::new());
    let is_for = |machine: &str, host: &str| machine.trim_matches('"').eq_ignore_ascii_case(host);
    for (machine, fields) in &entries {
        let machines: Vec<&str> = match machine {
            Some(machine) => {
                let name = machine.trim_matches('"').split(':').next().unwrap_or_default();
                let is_near = |host: &String| is_for(machine, host) || is_for(domain(name), domain(host));
                Vec::from_iter(hosts.iter().any(is_near).then_some(*machine))
            }
            None => {
                let has_own = |host: &&str| entries.iter().any(|it| it.0.is_some_and(|it| is_for(it, host)));
                hosts.iter().map(String::as_str).filter(|it| !has_own(it)).collect()
            }
        };
        kept.extend(machines.iter().map(|machine| format!("machine {machine}{fields}\n")));
    }
    kept
}

/// Each one's machine, or none for the default, and its fields as they were written.
fn entries(mut text: &str) -> Vec<(Option<&str>, String)> {
    let mut entries = Vec::new();
    while let Some(keyword) = take_word(&mut text) {
        match keyword {
            "machine" => entries.extend(take_word(&mut text).map(|it| (Some(it), String::new()))),
            "default" => entries.push((None, String::new())),
            "login" | "user" | "password" | "account" => {
                if let Some((value, (_, fields))) = take_word(&mut text).zip(entries.last_mut()) {
                    fields.extend([" ", keyword, " ", value]);
                }
            }
            "macdef" => {
                let body = text.split_inclusive('\n').take_while(|line| !line.trim().is_empty());
                text = &text[body.map(str::len).sum()..];
            }
            _ if keyword.starts_with('#') => text = text.split_once('\n').map_or("", |it| it.1),
            _ => {}
        }
    }
    entries
}

/// With its quotes and backslashes.
fn take_word<'a>(text: &mut &'a str) -> Option<&'a str> {
    let rest = text.trim_start_matches(|it: char| it.is_ascii_whitespace() || it == '\u{feff}');
    let (is_quoted, mut is_escaped) = (rest.starts_with('"'), false);
    let is_end = |(at, next): &(usize, char)| {
        let is_plain = !is_escaped;
        is_escaped = is_plain && *next == '\\';
        is_plain && if is_quoted { *at > 0 && *next == '"' } else { next.is_ascii_whitespace() }
    };
    let end = rest.char_indices().find(is_end).map_or(rest.len(), |(at, _)| at + usize::from(is_quoted));
    *text = &rest[end..];
    (end > 0).then(|| &rest[..end])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_indexes_get_logins() {
        let text = "\u{feff}# machine a.corp.test\r\nmachine PyPI.corp.test\r\n\tlogin me password \"a \\\" machine\"\r\n\
                    macdef x\r\nmachine b.corp.test\r\n\r\nmachine files.corp.test login default password #1\n\
                    machine other.test login me password no\ndefault login any password thing";
        let hosts = ["pypi.corp.test", "mirror.test"].map(String::from).into();
        assert_eq!(
            for_hosts(text, &hosts),
            "machine PyPI.corp.test login me password \"a \\\" machine\"\n\
             machine files.corp.test login default password #1\n\
             machine mirror.test login any password thing\n"
        );
    }
}
