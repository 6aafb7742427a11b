//! Explains a fetch, a push or a commit that has failed for lack of the user's credentials.

use crate::policy::Policy;

const NO_LOGIN: &[&str] = &["Permission denied (publickey", "Host key verification failed"];
/// From `ssh-keygen -Y sign`, which falls back to reading the public key's file as a private key.
const NO_SIGNATURE: &[&str] = &["Couldn't find key in agent", "No private key found for", "Load key \""];
const NO_SSH: &[&str] = &["cannot run ssh", "ssh: not found"];

pub(super) fn for_output(policy: &Policy, output: &str) -> Option<String> {
    let mentions = |words: &[&str]| words.iter().any(|it| output.contains(it));
    let is_unsigned = mentions(NO_SIGNATURE) && output.contains("failed to write commit object");
    let hint = match policy.ssh_agent {
        false if mentions(NO_LOGIN) => {
            "your ssh keys and known hosts stay outside the sandbox; start Tideyard with --ssh-agent to log in with \
             your agent, or use an HTTPS remote with --git-credential HOST"
        }
        true if output.contains("Host key verification failed") => {
            "the server's key is not among your known hosts; connect to it once on the host, and start a new sandbox"
        }
        true if mentions(NO_LOGIN) || is_unsigned => {
            "the sandbox can use only the keys in your ssh agent; add the key on the host with `ssh-add`"
        }
        true if mentions(NO_SSH) => {
            "--ssh-agent needs OpenSSH's client inside; --apt-package openssh-client adds it"
        }
        _ => return None,
    };
    Some(hint.into())
}
