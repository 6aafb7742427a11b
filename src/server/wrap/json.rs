//! Reads and edits JSON as text, so that whatever is not touched stays as it was written: numbers of
//! any size, the order of members, and strings that are not valid Unicode. No tree is built, which for
//! a hostile message could be forty times its size.

use std::borrow::Cow;
use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// Is given each key, which in an array is empty, and its value.
struct Parts<F>(F);

impl<'a, F: FnMut(&'a str, &'a str)> Visitor<'a> for Parts<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            self.0(key.get(), value.get());
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<&RawValue>()? {
            self.0("", item.get());
        }
        Ok(())
    }
}

fn raw_members<'a>(object: &'a str, each: impl FnMut(&'a str, &'a str)) -> serde_json::Result<()> {
    let mut parser = serde_json::Deserializer::from_str(object);
    parser.deserialize_map(Parts(each))?;
    parser.end()
}

/// Fails unless all of the text is one object.
pub(super) fn members<'a>(object: &'a str, mut each: impl FnMut(&str, &'a str)) -> serde_json::Result<()> {
    raw_members(object, |key, value| each(string(key).as_deref().unwrap_or(key), value))
}

/// Fails unless all of the text is one array.
pub(super) fn items<'a>(array: &'a str, mut each: impl FnMut(&'a str)) -> serde_json::Result<()> {
    let mut parser = serde_json::Deserializer::from_str(array);
    parser.deserialize_seq(Parts(|_, item| each(item)))?;
    parser.end()
}

pub(super) fn string(json: &str) -> Option<Cow<'_, str>> {
    match json.strip_prefix('"')?.strip_suffix('"')? {
        plain if !plain.contains('\\') => Some(plain.into()),
        _ => serde_json::from_str(json).ok().map(Cow::Owned),
    }
}

pub(super) fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

fn index_into(json: &str, step: &str) -> Option<usize> {
    step.parse().ok().filter(|_| json.starts_with('['))
}

/// Of two members with one name the last counts, as for most parsers.
pub(super) fn find<'a>(json: &'a str, path: &[&str]) -> Option<&'a str> {
    path.iter().try_fold(json, |object, wanted| {
        let mut found = None;
        if let Some(index) = index_into(object, wanted) {
            let mut places = 0..;
            items(object, |item| found = if places.next() == Some(index) { Some(item) } else { found })
                .ok()?;
            return found;
        }
        members(object, |key, value| found = if key == *wanted { Some(value) } else { found }).ok()?;
        found
    })
}

/// The same JSON with `value` at `path`, or with `None` nothing there. Objects on the way are made.
pub(super) fn edit(json: &str, path: &[&str], value: Option<&str>) -> String {
    let Some((name, rest)) = path.split_first() else { return value.unwrap_or("null").into() };
    if let Some(index) = index_into(json, name) {
        return edit_item(json, index, rest, value);
    }
    let (mut edited, mut found) = (String::with_capacity(json.len()), false);
    let mut add = |key: &str, value: &str| edited.extend([",", key, ":", value]);
    let outcome = raw_members(json, |key, old| match string(key).as_deref() == Some(name) {
        false => add(key, old),
        true if value.is_none() && rest.is_empty() => {}
        true => {
            found = true;
            add(key, &edit(old, rest, value));
        }
    });
    match value {
        None if outcome.is_err() => return json.into(),
        Some(_) if !found => add(&quote(name), &edit("{}", rest, value)),
        _ => {}
    }
    edited.replace_range(..edited.len().min(1), "{");
    edited + "}"
}

fn edit_item(array: &str, index: usize, rest: &[&str], value: Option<&str>) -> String {
    let (mut edited, mut count) = (String::with_capacity(array.len()), 0);
    let _ = items(array, |old| {
        match count == index {
            false => edited.extend([",", old]),
            true if value.is_none() && rest.is_empty() => {}
            true => edited.extend([",", &edit(old, rest, value)]),
        }
        count += 1;
    });
    if index >= count && value.is_some() {
        edited.extend([",", &edit("{}", rest, value)]);
    }
    edited.replace_range(..edited.len().min(1), "[");
    edited + "]"
}

/// Whether parsers could disagree on one of these members. Some take the first of two with one name and
/// some the last, and Go's takes `Method` for `method`.
pub(super) fn is_ambiguous(object: &str, names: &[&str]) -> bool {
    let (mut watch, mut ambiguous) = (Ambiguity::default(), false);
    let _ = members(object, |key, _| ambiguous |= watch.arises(key, names));
    ambiguous
}

/// Which of the names have been seen.
#[derive(Default)]
pub(super) struct Ambiguity(u32);

impl Ambiguity {
    pub fn arises(&mut self, key: &str, names: &[&str]) -> bool {
        let folded = || key.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase);
        names.iter().position(|name| folded().eq(name.chars())).is_some_and(|index| {
            let repeats = self.0 & (1 << index) != 0;
            self.0 |= 1 << index;
            repeats || key != names[index]
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_leaves_the_rest_as_it_was_written() {
        let json = r#"{"n":1e400,"\ud800":"\udc00","a":{"b":12345678901234567890123,"\u0063":1}}"#;
        assert_eq!(find(json, &["a", "c"]), Some("1"));
        assert_eq!(edit(json, &["a", "c"], Some("2")), json.replace(":1}", ":2}"));
        assert_eq!(edit(json, &["a", "c"], None), json.replace(r#","\u0063":1"#, ""));
        assert_eq!(edit(json, &["n", "missing"], None), json);
        assert_eq!(edit(r#"{"a":null}"#, &["a", "b", "c"], Some("1")), r#"{"a":{"b":{"c":1}}}"#);
        assert_eq!(edit(r#"{"a":1}"#, &["a"], None), "{}");
    }

    #[test]
    fn a_number_leads_into_an_array() {
        let json = r#"{"a":[{"t":1},2]}"#;
        assert_eq!([find(json, &["a", "0", "t"]), find(json, &["a", "2"])], [Some("1"), None]);
        assert_eq!(edit(json, &["a", "0", "t"], Some("3")), r#"{"a":[{"t":3},2]}"#);
        assert_eq!(edit(json, &["a", "7"], Some("3")), r#"{"a":[{"t":1},2,3]}"#);
        assert_eq!(edit(json, &["a", "0"], None), r#"{"a":[2]}"#);
        assert_eq!(edit("[1]", &["0"], None), "[]");
    }

    #[test]
    fn names_that_parsers_read_differently_are_noticed() {
        for json in [r#"{"params":1,"p\u0061rams":2}"#, r#"{"Params":1}"#, r#"{"paramſ":1}"#] {
            assert!(is_ambiguous(json, &["id", "params"]), "{json}");
        }
        assert!(!is_ambiguous(r#"{"id":1,"params":{"id":2},"x":1,"x":2}"#, &["id", "params"]));
    }
}
