//! Asks the user's git for its login at a host, as `git fetch` on the host would.

use super::source::run;
use crate::policy::network::Value;
use crate::policy::paths::Untrusted;

/// It runs in no repository, so only the user's and the system's config choose the helper, and it has no way to
/// prompt. A login is never approved or rejected, or a sandbox could have the stored one erased.
const FILL: &str = "cd / && unset GIT_DIR GIT_COMMON_DIR GIT_WORK_TREE && \
    export GIT_TERMINAL_PROMPT=0 GIT_ASKPASS= GCM_INTERACTIVE=never && \
    exec $(command -v setsid) git -c credential.interactive=false credential fill";

pub(super) async fn read(authority: &str, untrusted: &Untrusted) -> Result<Value, String> {
    let request = format!("protocol=https\nhost={authority}\n\n");
    let answer = run(FILL, request.as_bytes(), untrusted).await;
    let answer = answer.map_err(|cause| format!("`git credential fill` has no login ({cause})"))?;
    let field = |name: &[u8]| answer.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(name));
    let user = String::from_utf8_lossy(field(b"username=").unwrap_or_default()).into_owned();
    Ok(Value { user: Some(user), ..Value::new(field(b"password=").unwrap_or_default())? })
}
