//! The paths of requests, and the globs that rules match them with.
//!
//! Servers differ in how they read `..`, `//` and escaped delimiters, so a path that has one matches no glob.

use percent_encoding::percent_decode_str;

/// Stands for `%2F`, which some servers take for a separator. No path may hold a real NUL.
const ESCAPED_SLASH: u8 = 0;
/// Some servers end a segment's name at these. Only a glob that spells one out matches it.
const DISPUTED: [u8; 2] = [ESCAPED_SLASH, b';'];

/// A path's segments, with their escapes decoded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Segments(Vec<Vec<u8>>);

impl Segments {
    /// The error completes "its path has ...".
    pub fn parse(path: &str) -> Result<Self, &'static str> {
        let written = path.strip_prefix('/').ok_or("no slash at its start")?;
        if path.contains("//") {
            return Err("an empty segment");
        }
        written.split('/').map(segment).collect::<Result<_, _>>().map(Self)
    }
}

fn segment(written: &str) -> Result<Vec<u8>, &'static str> {
    let is_escape = |bytes: &[u8]| matches!(bytes, [b'%', high, low, ..] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit());
    if written.match_indices('%').any(|(at, _)| !is_escape(&written.as_bytes()[at..])) {
        return Err("a malformed escape");
    }
    // Lenient decoders read overlong UTF-8 as dots and slashes.
    let text = percent_decode_str(written).decode_utf8().or(Err("bytes that are not UTF-8"))?;
    if text.as_bytes().windows(3).any(is_escape) {
        return Err("an escape within an escape");
    }
    if text.contains(|it: char| it.is_control() || "\\?#".contains(it)) {
        return Err("a backslash, a control character, or an escaped ? or #");
    }
    if text.split(['/', ';']).any(|name| name.contains('.') && name.trim_matches(['.', ' ']).is_empty()) {
        return Err("a . or .. segment");
    }
    Ok(text.bytes().map(|byte| if byte == b'/' { ESCAPED_SLASH } else { byte }).collect())
}

/// `*` stands for any part of one segment, and `**` for any number of whole ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Glob {
    written: String,
    segments: Segments,
}

impl Glob {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        if text.contains('?') {
            return Err("a rule sees only the path, so leave out the query");
        }
        if text.split('/').any(|segment| segment.contains("**") && segment != "**") {
            return Err("** stands for whole segments, as in /repos/**");
        }
        let segments =
            Segments::parse(text).or(Err("write the path plainly, without .., // or backslashes"))?;
        Ok(Self { written: text.into(), segments })
    }

    pub fn as_str(&self) -> &str {
        &self.written
    }

    /// However a server reads the path, it is one that this allows.
    pub fn matches_all(&self) -> bool {
        self.written == "/**"
    }

    pub fn matches(&self, path: &Segments) -> bool {
        let is_plain = |name: &Vec<u8>| !name.iter().any(|byte| DISPUTED.contains(byte));
        wildcard_match(
            &self.segments.0,
            &path.0,
            |glob| glob == b"**",
            is_plain,
            |glob, name| {
                // To a server, `/items/` is the whole collection.
                glob.is_empty() == name.is_empty()
                    && wildcard_match(glob, name, |it| *it == b'*', |it| !DISPUTED.contains(it), u8::eq)
            },
        )
    }
}

/// A star stands for any run of items that it `may_skip`. It takes time in proportion to the two lengths' product.
fn wildcard_match<T>(
    pattern: &[T],
    items: &[T],
    is_star: impl Fn(&T) -> bool,
    may_skip: impl Fn(&T) -> bool,
    matches: impl Fn(&T, &T) -> bool,
) -> bool {
    // Whether the pattern so far matches the first so many items.
    let mut reached = vec![false; items.len() + 1];
    reached[0] = true;
    for part in pattern {
        if is_star(part) {
            for (at, item) in items.iter().enumerate() {
                reached[at + 1] |= reached[at] && may_skip(item);
            }
        } else {
            for (at, item) in items.iter().enumerate().rev() {
                reached[at + 1] = reached[at] && matches(part, item);
            }
            reached[0] = false;
        }
    }
    reached[items.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_matches_what_every_server_would_take_the_path_for() {
        for (glob, path, expected) in [
            ("/a/*", "/a/b", true),
            ("/a/*", "/a/b/c", false),
            ("/a/*", "/a/", false),
            ("/a/**", "/a", true),
            ("/a/**", "/a/b/c/", true),
            ("/a/**", "/ab", false),
            ("/a/**", "/A/b", false),
            ("/**/pack", "/x/y.git/pack", true),
            ("/**/pack", "/x/pack/more", false),
            ("/a/*.json", "/%61/b%20c.json", true),
            ("/a/*.json", "/a/delete;.json", false),
            ("/a/**", "/a/b%2Fc", false),
            ("/@*%2F*", "/@scope%2fname", true),
            ("/@*%2F*", "/@scope%2f..", false),
            ("/a/**", "/a/../b", false),
            ("/a/**", "/a/%2e%2E/b", false),
            ("/a/**", "/a/%252e%252e/b", false),
            ("/a/**", "/a/..%20/b", false),
            ("/a/**", "/a/%c0%ae%c0%ae/b", false),
            ("/a/**", "/a/%u002e", false),
            ("/a/**", "/a/b%5c..", false),
            ("/a/**", "/a//b", false),
            ("/**/pack", "/push%3F/pack", false),
        ] {
            let matches = Segments::parse(path).is_ok_and(|path| Glob::parse(glob).unwrap().matches(&path));
            assert_eq!(matches, expected, "{glob} {path}");
        }
    }
}
