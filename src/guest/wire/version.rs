//! The version of the wire format. `--guest-binary` can be another release's, so each side sends a greeting
//! first, and reads the other's before it parses anything else.
//!
//! What comes before the guest's own stream starts with a greeting too: a container's cgroup limits, a
//! supervisor's orders, and the output of each connection to a relay.

/// Raise it whenever an encoding, or the meaning of a message, changes after a release.
pub const VERSION: u32 = 1;

/// Read as a frame's length, this is past every limit, so a peer without versions gives up at once.
const MAGIC: [u8; 4] = *b"TYRD";

/// Its layout must never change. It is no longer than any frame, so reading one from a peer without versions
/// does not block.
pub const GREETING: [u8; 8] = {
    let ([a, b, c, d], [e, f, g, h]) = (MAGIC, VERSION.to_le_bytes());
    [a, b, c, d, e, f, g, h]
};

/// `None` if these bytes are no greeting.
pub fn version_in(greeting: [u8; 8]) -> Option<u32> {
    greeting.strip_prefix(&MAGIC)?.try_into().ok().map(u32::from_le_bytes)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::super::{ToHost, put_frame};
    use super::*;

    /// FNV-1a of every `wire!` declaration, without comments, attributes and white space.
    fn digest_of_declarations() -> u64 {
        let directory = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/guest/wire")).unwrap();
        let mut paths: Vec<_> = directory.map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        let sources: Vec<_> = paths.iter().map(|path| fs::read_to_string(path).unwrap()).collect();
        (sources.iter().flat_map(|source| source.split("\nwire! {\n").skip(1)))
            .flat_map(|rest| rest.lines().take_while(|line| *line != "}"))
            .filter(|line| !line.trim().starts_with(['/', '#']))
            .flat_map(|line| line.bytes().filter(|byte| !byte.is_ascii_whitespace()))
            .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
    }

    #[test]
    fn the_encoding_changes_only_with_the_version() {
        const DIGESTS: [u64; VERSION as usize] = [0x903e_267c_06f9_db3d];
        let digest = digest_of_declarations();
        assert_eq!(
            DIGESTS.last(),
            Some(&digest),
            "raise VERSION and append {digest:#x}; replace the last digest only if no release has that version"
        );
        let mut bytes = GREETING.to_vec();
        put_frame(3, &ToHost::Started { pid: 7, cwd: "/".into() }, &mut bytes);
        assert_eq!(bytes, b"TYRD\x01\0\0\0\x0e\0\0\0\x03\0\0\0\x02\x07\0\0\0\x01\0\0\0/");
    }
}
