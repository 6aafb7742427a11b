//! The quotes, escapes and variables in a Dockerfile's words, by BuildKit's rules. No shell sees them.

use std::iter::Peekable;
use std::str::Chars;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Error, Result};

/// Of all that a file's variables stand for. A few lines that each double one would otherwise fill the memory.
const MAX_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 32;
/// So many steps of matching a pattern count as one of those bytes.
const STEPS_IN_A_BYTE: usize = 64;

pub(super) struct Scope<'a> {
    /// A later one wins.
    pub variables: &'a [(String, String)],
    pub escape: char,
    /// What counts towards [`MAX_BYTES`] so far.
    pub work: &'a AtomicUsize,
}

struct Lexer<'a> {
    scope: &'a Scope<'a>,
    rest: Peekable<Chars<'a>>,
    /// In a heredoc, quotes are plain characters.
    has_quotes: bool,
    depth: usize,
}

/// For a text in which only `$` is special.
#[cfg(feature = "serve")]
pub(crate) fn expand_variables(text: &str, variables: &[(String, String)]) -> Result<String> {
    Scope { variables, escape: '\\', work: &AtomicUsize::new(0) }.heredoc(&text.replace('\\', "\\\\"))
}

impl Scope<'_> {
    pub fn word(&self, text: &str) -> Result<String> {
        Lexer { scope: self, rest: text.chars().peekable(), has_quotes: true, depth: 0 }.until(&[])
    }

    pub fn heredoc(&self, text: &str) -> Result<String> {
        let scope = Scope { escape: '\\', ..*self };
        Lexer { scope: &scope, rest: text.chars().peekable(), has_quotes: false, depth: 0 }.until(&[])
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.iter().rfind(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }
}

impl Lexer<'_> {
    /// Stops before one of `ends`, or at the text's end if there are none.
    fn until(&mut self, ends: &[char]) -> Result<String> {
        let (mut text, is_quoted) = (String::new(), ends == ['"'] || !self.has_quotes);
        while let Some(character) = self.rest.next_if(|it| !ends.contains(it)) {
            match character {
                '$' => {
                    let value = self.variable()?;
                    self.spend(value.len())?;
                    text += &value;
                }
                '\'' if !is_quoted => {
                    text.extend(std::iter::from_fn(|| self.rest.next_if(|it| *it != '\'')));
                    self.close('\'')?;
                }
                '"' if !is_quoted => {
                    text += &self.until(&['"'])?;
                    self.close('"')?;
                }
                _ if character == self.scope.escape => {
                    let is_special =
                        |next: &char| !is_quoted || ['$', character].contains(next) || ends.contains(next);
                    text.extend(self.rest.next_if(is_special).or(is_quoted.then_some(character)));
                }
                _ => text.push(character),
            }
        }
        Ok(text)
    }

    fn spend(&self, bytes: usize) -> Result<()> {
        match self.scope.work.fetch_add(bytes.min(MAX_BYTES), Ordering::Relaxed).saturating_add(bytes)
            <= MAX_BYTES
        {
            true => Ok(()),
            false => Err(Error::invalid("the file's variables expand to more than the limit of 4 MiB")),
        }
    }

    fn close(&mut self, closing: char) -> Result<()> {
        self.rest
            .next_if_eq(&closing)
            .map(drop)
            .ok_or_else(|| Error::invalid(format!("a closing {closing} is missing")))
    }

    fn name(&mut self) -> String {
        std::iter::from_fn(|| self.rest.next_if(|it| it.is_alphanumeric() || *it == '_')).collect()
    }

    /// After the `$`.
    fn variable(&mut self) -> Result<String> {
        let (scope, has_braces) = (self.scope, self.rest.next_if_eq(&'{').is_some());
        let name = self.name();
        if !has_braces {
            return Ok(if name.is_empty() { "$" } else { scope.get(&name).unwrap_or_default() }.into());
        }
        self.depth += 1;
        if self.depth > MAX_DEPTH || name.is_empty() {
            return Err(Error::invalid("a ${...} has no name, or is nested more than 32 deep"));
        }
        let value = self.modified(&name)?;
        self.depth -= 1;
        self.close('}').map(|()| value)
    }

    fn modified(&mut self, name: &str) -> Result<String> {
        let value = self.scope.get(name);
        let empty_is_unset = self.rest.next_if_eq(&':').is_some();
        let set = value.filter(|it| !(empty_is_unset && it.is_empty())).map(String::from);
        let Some(operator) = self.rest.next_if(|it| *it != '}') else { return Ok(set.unwrap_or_default()) };
        match operator {
            '-' => self.until(&['}']).map(|word| set.unwrap_or(word)),
            '+' => self.until(&['}']).map(|word| set.and(Some(word)).unwrap_or_default()),
            '?' => {
                let word = self.until(&['}'])?;
                set.ok_or_else(|| Error::invalid(format!("{name:.64} is not set: {word:.200}")))
            }
            '#' | '%' | '/' if !empty_is_unset => {
                let is_doubled = self.rest.next_if_eq(&operator).is_some();
                let pattern = self.until(if operator == '/' { &['/', '}'] } else { &['}'] })?;
                let with =
                    if self.rest.next_if_eq(&'/').is_some() { self.until(&['}'])? } else { String::new() };
                let [value, pattern] =
                    [value.unwrap_or_default(), &pattern].map(|it| Vec::from_iter(it.chars()));
                let places = if operator == '/' { value.len() } else { 1 };
                let steps = places.saturating_mul(value.len()).saturating_mul(pattern.len() + 1);
                self.spend((steps / STEPS_IN_A_BYTE).saturating_add(places * with.len()))?;
                Ok(edit(value, operator, is_doubled, pattern, &with))
            }
            _ => Err(Error::invalid(format!("${{{name:.64}...}} has an operator that Dockerfiles lack"))),
        }
    }
}

/// Removes a match at the start (`#`) or the end (`%`), the longest if the operator is doubled. Or replaces the
/// first match (`/`), or if that is doubled all.
fn edit(
    mut value: Vec<char>,
    operator: char,
    is_doubled: bool,
    mut pattern: Vec<char>,
    with: &str,
) -> String {
    if operator == '/' {
        let (mut text, mut rest, mut may_replace) = (String::new(), &value[..], true);
        while let Some(first) = rest.first() {
            let length = matching_prefixes(rest, &pattern).last().filter(|it| may_replace && *it > 0);
            if length.is_some() {
                text.push_str(with)
            } else {
                text.push(*first)
            }
            (rest, may_replace) =
                (&rest[length.unwrap_or(1)..], may_replace && (is_doubled || length.is_none()));
        }
        return text;
    }
    let mirror = |text: &mut [char]| {
        if operator == '%' {
            text.reverse()
        }
    };
    mirror(&mut value);
    mirror(&mut pattern);
    let mut lengths = matching_prefixes(&value, &pattern);
    value.drain(..if is_doubled { lengths.last() } else { lengths.next() }.unwrap_or_default());
    mirror(&mut value);
    value.into_iter().collect()
}

/// The lengths of those that match a pattern with `*` and `?`, shortest first.
fn matching_prefixes(text: &[char], pattern: &[char]) -> impl Iterator<Item = usize> + use<> {
    let mut matches: Vec<bool> = (0..=text.len()).map(|length| length == 0).collect();
    for wanted in pattern {
        let first = matches.iter().position(|it| *it).unwrap_or(matches.len());
        let goes_on = |length: usize| match wanted {
            '*' => length >= first,
            _ => length > 0 && matches[length - 1] && [text[length - 1], '?'].contains(wanted),
        };
        matches = (0..=text.len()).map(goes_on).collect();
    }
    matches.into_iter().enumerate().filter_map(|(length, matches)| matches.then_some(length))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables() -> Vec<(String, String)> {
        [("A", "foobarbaz"), ("EMPTY", "")].map(|(name, value)| (name.into(), value.into())).into()
    }

    #[test]
    fn words_expand_as_dockers_reference_says() {
        let scope = Scope { variables: &variables(), escape: '\\', work: &AtomicUsize::new(0) };
        for (text, expanded) in [
            (r#"$A-${A}_$NONE'$A'"$A\"\n"\$A\ $"#, r#"foobarbaz-foobarbaz_$Afoobarbaz"\n$A $"#),
            ("${EMPTY:-a}${EMPTY-b}${NONE-${A:+c}}${EMPTY+d}${EMPTY:+e}", "acd"),
            (
                "${A#f*b} ${A##f*b} ${A%b*} ${A%%b*} ${A/ba/fo} ${A//ba/fo}",
                "arbaz az foobar foo fooforbaz fooforfoz",
            ),
        ] {
            assert_eq!(scope.word(text).unwrap(), expanded);
        }
        for wrong in ["'a", "\"a", "${A", "${A:1}", "${NONE:?}", &"${A:-".repeat(99)] {
            assert!(scope.word(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_heredoc_keeps_its_quotes() {
        let scope = Scope { variables: &variables(), escape: '`', work: &AtomicUsize::new(0) };
        assert_eq!(scope.heredoc(r#"'$A' "\$A" \n"#).unwrap(), r#"'foobarbaz' "$A" \n"#);
    }
}
