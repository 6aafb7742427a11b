//! Bounds the memory that parsing a JSON message can take.
//!
//! A value of two bytes takes some hundred once it is parsed, so a limit on a message's size is not enough.
//! The values are counted first, and that takes no memory.

/// Any message may have this many values and keys.
const BASE_VALUES: usize = 32_768;
/// And one more for this many of its bytes.
const BYTES_PER_VALUE: usize = 256;

#[cfg(any(feature = "mcp", feature = "e2b"))]
pub(crate) const TOO_MANY_VALUES: &str = "the message has more JSON values and keys than the limit of 32768, plus \
     one for every 256 bytes; send fewer at a time, or put the data in a file";

pub(crate) fn has_too_many_values(json: &[u8]) -> bool {
    let limit = BASE_VALUES + json.len() / BYTES_PER_VALUE;
    // Every value and key but the outermost follows one of these.
    outside_strings(json).filter(|byte| matches!(byte, b'[' | b'{' | b',' | b':')).nth(limit).is_some()
}

/// The bytes of `json`, without the contents of its strings.
fn outside_strings(mut json: &[u8]) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        let byte = *json.split_off_first()?;
        if byte == b'"' {
            json = after_string(json);
        }
        Some(byte)
    })
}

fn after_string(mut rest: &[u8]) -> &[u8] {
    while let Some(at) = memchr::memchr2(b'"', b'\\', rest) {
        if rest[at] == b'"' {
            return &rest[at + 1..];
        }
        rest = rest.get(at + 2..).unwrap_or_default();
    }
    &[]
}

#[cfg(feature = "mcp")]
pub(crate) fn nests_deeper(json: &[u8], limit: usize) -> bool {
    if memchr::memchr2_iter(b'[', b'{', json).nth(limit).is_none() {
        return false;
    }
    let mut depth = 0usize;
    outside_strings(json).any(|byte| {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > limit
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(feature = "mcp")]
    #[test]
    fn brackets_in_strings_do_not_nest() {
        assert!(!nests_deeper(br#"[["[[\"[["],[]]"#, 2));
        assert!(nests_deeper(br#"["\\",[[]]]"#, 2));
    }

    #[test]
    fn values_count_and_what_strings_hold_does_not() {
        let list = |item: &str, count| format!("[{}]", vec![item; count].join(","));
        assert!(!has_too_many_values(list("0", BASE_VALUES).as_bytes()));
        assert!(!has_too_many_values(list(r#""\",[{:\\""#, BASE_VALUES).as_bytes()));
        for item in ["0", "[]", r#""\\""#] {
            assert!(has_too_many_values(list(item, 2 * BASE_VALUES).as_bytes()), "{item}");
        }
        let long = format!("{:?}", "x".repeat(BYTES_PER_VALUE));
        assert!(!has_too_many_values(list(&long, 2 * BASE_VALUES).as_bytes()));
    }
}
