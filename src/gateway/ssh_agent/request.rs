//! Reads a request to an ssh agent, as OpenSSH's PROTOCOL.agent describes it, and refuses all but a few.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use sha2::{Digest, Sha256};

use crate::host::ssh::Fields;

/// OpenSSH's own limit.
pub(super) const MAX_MESSAGE_BYTES: usize = 256 * 1024;
/// It is written to the audit log.
const MAX_USER_BYTES: usize = 256;

const REQUEST_IDENTITIES: u8 = 11;
const SIGN_REQUEST: u8 = 13;
const EXTENSION: u8 = 27;
const USERAUTH_REQUEST: u8 = 50;
const SESSION_BIND: &[u8] = b"session-bind@openssh.com";

pub(super) enum Frame<'a> {
    Incomplete,
    TooLong,
    /// Without its length.
    Whole(&'a [u8]),
}

pub(super) fn next_frame(unread: &[u8]) -> Frame<'_> {
    let mut fields = Fields(unread);
    match fields.number() {
        Some(length) if length as usize > MAX_MESSAGE_BYTES => Frame::TooLong,
        length => length.and_then(|it| fields.bytes(it as usize)).map_or(Frame::Incomplete, Frame::Whole),
    }
}

pub(super) enum Request<'a> {
    ListKeys,
    Sign {
        key: &'a [u8],
        purpose: Purpose<'a>,
    },
    /// Proves to the agent which server the connection is for. It can only narrow what the agent does, and a key
    /// that was added with `ssh-add -h` signs nothing without it.
    BindSession,
    OtherExtension,
}

/// An agent signs any bytes. A certificate, or a challenge from `sudo`, would be worth more than a login.
pub(super) enum Purpose<'a> {
    Login { user: &'a [u8] },
    Git,
}

impl<'a> Request<'a> {
    /// The error says what was asked for.
    pub fn parse(message: &'a [u8]) -> Result<Self, &'static str> {
        const MALFORMED: &str = "a malformed request";
        let mut fields = Fields(message);
        let request = match fields.byte().ok_or(MALFORMED)? {
            REQUEST_IDENTITIES => Self::ListKeys,
            SIGN_REQUEST => {
                let ([key, data], _flags) = fields.strings().zip(fields.number()).ok_or(MALFORMED)?;
                let purpose = login(data).or_else(|| git_object(data));
                Self::Sign { key, purpose: purpose.ok_or("a request to sign other data")? }
            }
            EXTENSION if fields.string().ok_or(MALFORMED)? == SESSION_BIND => {
                let ([_host_key, _session, _signature], _is_forwarding) =
                    fields.strings().zip(fields.byte()).ok_or(MALFORMED)?;
                Self::BindSession
            }
            EXTENSION => return Ok(Self::OtherExtension),
            17 | 20 | 25 | 26 => return Err("a request to add a key"),
            9 | 18 | 19 | 21 => return Err("a request to remove keys"),
            22 | 23 => return Err("a request to lock or unlock it"),
            _ => return Err("an unknown request"),
        };
        if fields.0.is_empty() { Ok(request) } else { Err(MALFORMED) }
    }
}

/// What RFC 4252 has a client sign, or OpenSSH's variant that also names the server's key.
fn login(data: &[u8]) -> Option<Purpose<'_>> {
    let mut fields = Fields(data);
    let (_session, kind) = (fields.string()?, fields.byte()?);
    let [user, service, method] = fields.strings()?;
    let (has_signature, [_algorithm, _key]) = (fields.byte()?, fields.strings()?);
    match method {
        b"publickey" => {}
        b"publickey-hostbound-v00@openssh.com" => _ = fields.string()?,
        _ => return None,
    }
    let is_login = kind == USERAUTH_REQUEST && service == b"ssh-connection" && has_signature == 1;
    (is_login && user.len() <= MAX_USER_BYTES && fields.0.is_empty()).then_some(Purpose::Login { user })
}

/// What `ssh-keygen -Y sign -n git` has signed; see OpenSSH's PROTOCOL.sshsig.
fn git_object(data: &[u8]) -> Option<Purpose<'_>> {
    let mut fields = Fields(data.strip_prefix(b"SSHSIG")?);
    let [namespace, _reserved, _algorithm, _hash] = fields.strings()?;
    (namespace == b"git" && fields.0.is_empty()).then_some(Purpose::Git)
}

/// As `ssh-add -l` shows a plain key's.
pub(super) fn fingerprint(key: &[u8]) -> String {
    format!("SHA256:{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(key)))
}

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz {
    use super::*;
    use crate::fuzz_target::Target;

    pub(crate) const TARGETS: &[Target] = &[Target { name: "ssh-agent", run, samples }];

    fn strings(parts: &[&[u8]]) -> Vec<u8> {
        parts.iter().flat_map(|part| [&(part.len() as u32).to_be_bytes(), *part].concat()).collect()
    }

    /// Whatever passes starts as one of the three requests must, so the agent cannot take it for another.
    fn run(mut stream: &[u8]) {
        while let Frame::Whole(message) = next_frame(stream) {
            assert!(message.len() <= MAX_MESSAGE_BYTES);
            match Request::parse(message) {
                Ok(Request::ListKeys) => assert_eq!(message, [11]),
                Ok(Request::Sign { key, .. }) => {
                    assert!(message.starts_with(&[vec![13], strings(&[key])].concat()))
                }
                Ok(Request::BindSession) => {
                    assert!(message.starts_with(&[vec![27], strings(&[SESSION_BIND])].concat()))
                }
                Ok(Request::OtherExtension) | Err(_) => {}
            }
            stream = &stream[4 + message.len()..];
        }
    }

    fn samples() -> Vec<Vec<u8>> {
        let sign = |data: Vec<u8>| [vec![13], strings(&[b"key", &data]), vec![0; 4]].concat();
        let names = strings(&[b"git", b"ssh-connection", b"publickey"]);
        let login = [strings(&[b"session"]), vec![50], names, vec![1], strings(&[b"ssh-ed25519", b"key"])];
        let commit = [b"SSHSIG".to_vec(), strings(&[b"git", b"", b"sha512", b"hash"])];
        let bind = [vec![27], strings(&[SESSION_BIND, b"key", b"session", b"signature"]), vec![0]].concat();
        vec![strings(&[&bind, &[11], &sign(login.concat())]), strings(&[&sign(commit.concat()), &[19]])]
    }
}
