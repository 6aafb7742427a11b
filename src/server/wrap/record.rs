//! What the audit log keeps of a wrapped server's traffic.

use serde_json::{Map, Value, json};

use super::{Message, Middleware, Verdict, json as raw};
use crate::audit::Audit;
use crate::error::Result;

const MAX_ARGUMENTS: usize = 64;

pub(super) struct Recorder {
    pub audit: Audit,
    pub server: String,
}

impl Recorder {
    fn record(&self, message: &Message, refusal: Option<&str>) -> Result<()> {
        let (event, field, member) = match message.method() {
            Some("tools/call") => ("tool_call", "tool", "name"),
            Some("prompts/get") => ("prompt_get", "prompt", "name"),
            Some("resources/read") => ("resource_read", "uri", "uri"),
            Some("sampling/createMessage" | "elicitation/create" | "roots/list") => {
                ("server_request", "method", "")
            }
            _ => return Ok(()),
        };
        self.audit.record(event, || {
            let subject = match member {
                "" => message.method().map(String::from),
                _ => message.string(&["params", member]).map(|text| format!("{text:.1024}")),
            };
            let mut fields = json!({"server": self.server, field: subject});
            if let Some(arguments) = message.raw(&["params", "arguments"]) {
                fields["arguments"] = summary(arguments);
            }
            fields["decision"] = if refusal.is_some() { "denied" } else { "allowed" }.into();
            refusal.iter().for_each(|reason| fields["reason"] = (*reason).into());
            fields
        })
    }

    fn admit(&self, message: &Message) -> Verdict {
        self.record(message, None).map_or_else(|error| Verdict::Refuse(error.to_string()), |()| Verdict::Pass)
    }
}

/// Nothing says which of a third-party tool's arguments are secrets, so only their names and sizes are kept.
fn summary(arguments: &str) -> Value {
    let mut kept = Map::new();
    let _ = raw::members(arguments, |name, value| {
        let bytes = raw::string(value).map_or(value.len(), |text| text.len());
        if kept.len() < MAX_ARGUMENTS {
            kept.insert(format!("{name:.128}"), json!({"bytes": bytes}));
        }
    });
    kept.into()
}

impl Middleware for Recorder {
    async fn to_server(&self, message: &mut Message) -> Verdict {
        self.admit(message)
    }

    async fn to_client(&self, message: &mut Message, _: Option<&Message>) -> Verdict {
        self.admit(message)
    }

    fn refused(&self, message: &Message, reason: &str) {
        // Nothing was done, so nothing is lost if this cannot be written.
        let _ = self.record(message, Some(reason));
    }
}
