//! Finds the public half of the user's keys. Nothing else of a file comes out of here.

use base64::prelude::{BASE64_STANDARD, Engine};

/// Reads the data types of RFC 4251 from the front of some bytes.
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn number(&mut self) -> Option<u32> {
        self.bytes(4)?.try_into().ok().map(u32::from_be_bytes)
    }

    pub fn string(&mut self) -> Option<&'a [u8]> {
        self.number().and_then(|length| self.bytes(length as usize))
    }

    pub fn strings<const N: usize>(&mut self) -> Option<[&'a [u8]; N]> {
        let mut strings = [&[][..]; N];
        for string in &mut strings {
            *string = self.string()?;
        }
        Some(strings)
    }
}

/// The key in a line such as `known_hosts` has, and what comes before it. The comment after it is left out.
pub(super) fn without_comment(line: &str) -> Option<String> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let is_key = |pair: &[&str]| {
        BASE64_STANDARD.decode(pair[1]).is_ok_and(|blob| Fields(&blob).string() == Some(pair[0].as_bytes()))
    };
    let at = words.windows(2).position(is_key).filter(|_| !words[0].starts_with('#'))?;
    Some(words[..at + 2].join(" ") + "\n")
}

/// The lines that list a public key.
pub(super) fn listed(text: &str) -> String {
    text.lines().filter_map(without_comment).collect()
}

/// A private key in OpenSSH's format starts with its public key, which no passphrase covers.
pub(super) fn public_half(private: &str) -> Option<String> {
    let armored = private.trim_start().strip_prefix("-----BEGIN OPENSSH PRIVATE KEY-----")?;
    let encoded: String = armored.split_once('-')?.0.split_whitespace().collect();
    let bytes = BASE64_STANDARD.decode(encoded).ok()?;
    let mut fields = Fields(bytes.strip_prefix(b"openssh-key-v1\0")?);
    let [_cipher, _derivation, _options] = fields.strings()?;
    let key = fields.number().filter(|count| *count == 1).and_then(|_| fields.string())?;
    let kind = str::from_utf8(Fields(key).string()?).ok()?;
    Some(format!("{kind} {}\n", BASE64_STANDARD.encode(key)))
}
