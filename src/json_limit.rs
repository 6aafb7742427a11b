//! Bounds the memory that parsing a JSON message can take.
//!
//! A value of two bytes takes some hundred once it is parsed, so a limit on a message's size is not enough.
//! The values are counted first, and that takes no memory.

/// Any message may have this many values and keys.
const BASE_VALUES: usize = 32_768;
/// And one more for this many of its bytes.
const BYTES_PER_VALUE: usize = 256;

pub(crate) const TOO_MANY_VALUES: &str = "the message has more JSON values and keys than the limit of 32768, plus \
     one for every 256 bytes; send fewer at a time, or put the data in a file";

pub(crate) fn has_too_many_values(json: &[u8]) -> bool {
    let limit = BASE_VALUES + json.len() / BYTES_PER_VALUE;
    let (mut rest, mut count) = (json, 0);
    while count <= limit
        && let Some(byte) = rest.split_off_first()
    {
        match byte {
            b'"' => rest = after_string(rest),
            // Every value and key but the outermost follows one of these.
            b'[' | b'{' | b',' | b':' => count += 1,
            _ => {}
        }
    }
    count > limit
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
    let (mut depth, mut in_string, mut escaped) = (0usize, false, false);
    json.iter().any(|byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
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
