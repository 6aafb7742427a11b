//! What `--git-credential` adds to the sandbox's git config.

use crate::error::{Error, Result};
use crate::host::git::{GitSettings, UserConfig, WorkTree};
use crate::policy::Policy;

pub(super) fn settings(policy: &Policy) -> Result<GitSettings> {
    let mut settings = GitSettings::new();
    for (authority, placeholder) in policy.network.git_logins() {
        // The gateway replaces the user too. The empty value drops the system's helpers, which have no login here.
        let helper = format!("!f() {{ printf 'username=tideyard\\npassword={placeholder}\\n'; }}; f");
        let key = format!("credential.https://{authority}.helper");
        settings.extend([(key.clone(), "".into()), (key, helper.into())]);
        // Without the agent, an ssh remote could not log in.
        if !policy.ssh_agent && !authority.contains(':') {
            let remotes = [format!("git@{authority}:"), format!("ssh://git@{authority}/")];
            settings.extend(remotes.map(|it| (format!("url.https://{authority}/.insteadOf"), it.into())));
        }
    }
    if !settings.is_empty()
        && let Some(path) = UserConfig::read(&WorkTree::default()).writable_by_sandbox(&policy.untrusted())
    {
        return Err(Error::invalid(format!(
            "--git-credential: a sandbox can write {}, which decides what git runs on the host for a login; grant \
             less, or move it",
            path.display()
        )));
    }
    Ok(settings)
}
