//! Gives an agent Tideyard's tools without MCP. A fixed list of calls stands in for the model.
//!
//! Try `TIDEYARD_WORKSPACE=. TIDEYARD_SANDBOX_MODE=read-only cargo run --example agent_tools`.

use serde_json::json;
use tideyard::{SideEffect, ToolSet};

#[tokio::main(flavor = "current_thread")]
async fn main() -> tideyard::Result<()> {
    let tools = ToolSet::from_env()?;

    // A framework sends these to its model, with `tools.instructions()` in the system prompt.
    for tool in tools.tools() {
        let approval = if tool.side_effect == SideEffect::ReadOnly { "" } else { " (may need approval)" };
        println!("{}{approval}: {}", tool.name, json!(tool.input_schema.get("required")));
    }

    let calls = [
        ("write_file", json!({"path": "/tmp/hello.sh", "content": "echo hello from $(uname -n)"})),
        ("run_command", json!({"command": "sh /tmp/hello.sh"})),
        ("read_file", json!({"path": "~/.ssh/id_ed25519"})),
    ];
    for (name, arguments) in calls {
        // An error is for the model too: it says what to do instead.
        match tools.call(name, arguments).await {
            Ok(output) => println!("\n{name}: {}", output.text),
            Err(error) => println!("\n{name} failed: {}: {error}", error.code()),
        }
    }

    println!("\nisolation: {:?}", tools.sandbox().await?.isolation());
    tools.close().await.iter().for_each(|warning| eprintln!("warning: {warning}"));
    Ok(())
}
