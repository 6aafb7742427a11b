//! What the audit log keeps of a tool call.

use serde_json::{Value, json};

use crate::audit::Audit;
use crate::error::Result;
use crate::session::fleet::Fleet;

/// Arguments that map names to secrets.
const VARIABLES: &[&str] = &["env", "secrets"];
/// Arguments that say what was done, and to what. Any other text may be a file's contents or a
/// password for a prompt, so only its length is kept.
const KEPT: &str = "command cwd path process_id encoding sandbox_id local_path sandbox_path template volumes workdir \
     name checkpoint from_checkpoint paths contexts language";

pub(super) fn tool_call(audit: &Audit, fleet: &Fleet, tool: &str, arguments: &Value) -> Result<()> {
    if !audit.is_on() {
        return Ok(());
    }
    // A launched sandbox's own log also knows the secrets that it was launched with.
    let launched = arguments["sandbox_id"].as_str().and_then(|id| fleet.find(id).ok());
    let audit = launched.as_ref().map_or(audit, |session| session.audit());
    let summary = |(name, value): (&String, &Value)| {
        let kept = match value {
            Value::Object(variables) if VARIABLES.contains(&name.as_str()) => {
                variables.keys().cloned().collect()
            }
            _ if KEPT.split(' ').any(|kept| kept == name) => value.clone(),
            Value::String(text) => json!({"bytes": text.len()}),
            Value::Array(_) | Value::Object(_) => json!({"bytes": value.to_string().len()}),
            _ => value.clone(),
        };
        (name.clone(), kept)
    };
    let secrets = arguments["secrets"]
        .as_object()
        .filter(|_| tool == "launch_sandbox")
        .into_iter()
        .flat_map(|it| it.values());
    let arguments: Value = arguments.as_object().into_iter().flatten().map(summary).collect();
    audit
        .hiding(secrets.filter_map(Value::as_str))
        .record("tool_call", || json!({"tool": tool, "arguments": arguments}))
}
