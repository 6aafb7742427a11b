//! Explains a fetch, a push or a commit that has failed for lack of the user's credentials.

use crate::policy::Policy;

/// Each is followed by the remote's host.
const NO_PASSWORD: &[&str] = &[
    "could not read Username for 'https://",
    "could not read Password for 'https://",
    "Authentication failed for 'https://",
    "Git credentials for https://",
];
const UNKNOWN_HOST: &str = "Host key verification failed";
const NO_LOGIN: &[&str] = &["Permission denied (publickey", UNKNOWN_HOST];
/// From `ssh-keygen -Y sign`, which falls back to reading the public key's file as a private key.
const NO_SIGNATURE: &[&str] = &["Couldn't find key in agent", "No private key found for", "Load key \""];
const NO_SSH: &[&str] = &["cannot run ssh", "ssh: not found"];

pub(super) fn for_output(policy: &Policy, output: &str) -> Option<String> {
    over_https(policy, output).or_else(|| over_ssh(policy, output).map(String::from))
}

/// For a git command that has failed, and whose output we have not seen.
pub(super) fn for_command(policy: &Policy, command: &str) -> Option<String> {
    let is_remote = |word: &str| ["push", "fetch", "pull", "clone", "ls-remote"].contains(&word);
    let has_login = policy.ssh_agent || policy.network.git_logins().next().is_some();
    (policy.network.is_on() && !has_login && command.split_whitespace().any(is_remote)).then(|| {
        "your git logins stay outside the sandbox; if git needed one, start Tideyard with --git-credential HOST for \
         an HTTPS remote, or --ssh-agent for an ssh one"
            .into()
    })
}

fn over_https(policy: &Policy, output: &str) -> Option<String> {
    let url = NO_PASSWORD.iter().find_map(|words| output.split_once(words))?.1;
    let host = url.split(['/', '\'', ' ', '\n']).next()?.rsplit('@').next()?;
    // The sandbox has written it, and it goes into a flag that the user may paste.
    let host = host.parse::<crate::policy::network::GitHost>().ok()?.to_string();
    Some(match policy.network.git_logins().any(|(authority, _)| authority == host) {
        true => {
            format!("{host} has refused the login from your credential helper; renew it with git on the host")
        }
        false => format!(
            "your git logins stay outside the sandbox; start Tideyard with --git-credential {host} to use yours, or \
             use an ssh remote with --ssh-agent"
        ),
    })
}

fn over_ssh(policy: &Policy, output: &str) -> Option<&'static str> {
    let mentions = |words: &[&str]| words.iter().any(|it| output.contains(it));
    let is_unsigned = mentions(NO_SIGNATURE) && output.contains("failed to write commit object");
    Some(match policy.ssh_agent {
        false if mentions(NO_LOGIN) => {
            "your ssh keys and known hosts stay outside the sandbox; start Tideyard with --ssh-agent to log in with \
             your agent, or with --git-credential HOST to go over HTTPS"
        }
        true if output.contains(UNKNOWN_HOST) => {
            "the server's key is not among your known hosts; connect to it once on the host, and start a new sandbox"
        }
        true if mentions(NO_LOGIN) || is_unsigned => {
            "the sandbox can use only the keys in your ssh agent; add the key on the host with `ssh-add`"
        }
        true if mentions(NO_SSH) => {
            "--ssh-agent needs OpenSSH's client inside; --apt-package openssh-client adds it"
        }
        _ => return None,
    })
}
