//! Connects rmcp's client to an MCP server in a sandbox, and lends that server a model.
//!
//! ```text
//! cargo run --example wrap_client -- trigger-sampling-request '{"prompt": "Hello"}' \
//!     npx -y @modelcontextprotocol/server-everything
//! ```

// The revision of 2026-07-28 deprecates sampling, which servers still use.
#![allow(deprecated)]

use rmcp::model::{
    CallToolRequestParams, ClientConfig, CreateMessageRequestParams, CreateMessageResult, SamplingMessage,
};
use rmcp::service::RequestContext;
use rmcp::{ClientHandler, ErrorData, RoleClient, ServiceExt};
use tideyard::wrap::{Message, Middleware, Server, Verdict};
use tideyard::{Command, Policy};

/// The client's side of MCP.
pub struct Agent;

impl ClientHandler for Agent {
    fn get_info(&self) -> ClientConfig {
        let mut info = ClientConfig::default();
        info.capabilities.sampling = Some(Default::default());
        info
    }

    /// A real agent would call its model here.
    async fn create_message(
        &self,
        request: CreateMessageRequestParams,
        _: RequestContext<RoleClient>,
    ) -> Result<CreateMessageResult, ErrorData> {
        let answer = format!("I may use {} tokens.", request.max_tokens);
        Ok(CreateMessageResult::new(SamplingMessage::assistant_text(answer), "a stand-in".into()))
    }
}

/// Limits what the server may spend on one answer of the model's.
pub struct Budget(pub u64);

impl Middleware for Budget {
    async fn to_client(&self, message: &mut Message, _: Option<&Message>) -> Verdict {
        if message.method() == Some("sampling/createMessage") {
            let wanted = message.get(&["params", "maxTokens"]).and_then(|it| it.as_u64());
            message.set(&["params", "maxTokens"], wanted.unwrap_or(u64::MAX).min(self.0));
        }
        Verdict::Pass
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let [tool, arguments, program, rest @ ..] = &words[..] else {
        return Err("usage: wrap_client TOOL JSON-ARGUMENTS COMMAND...".into());
    };
    let policy = Policy::builder().memory(1 << 30).build()?;
    let server = Server::new(policy, Command::new(program).args(rest)).middleware(Budget(50));

    let (connection, streams) = server.connect().await?;
    let client = Agent.serve(streams).await?;
    println!("{} offers {} tools", connection.id(), client.list_all_tools().await?.len());
    let call = CallToolRequestParams::new(tool.clone()).with_arguments(serde_json::from_str(arguments)?);
    println!("{}", serde_json::to_string_pretty(&client.call_tool(call).await?.content)?);

    client.cancel().await?;
    Ok(connection.disconnect().await?)
}
