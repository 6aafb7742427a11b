//! The MCP server: the tool set, translated for rmcp.

mod framing;
#[cfg(feature = "http")]
pub(crate) mod http;
pub(crate) mod stdio;
mod transport;

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::Value;

use crate::error::ErrorCode;
use crate::tools::{Progress, SideEffect, Tool, ToolOutput, ToolSet};

#[derive(Clone)]
struct Server(Arc<ToolSet>);

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("tideyard", env!("CARGO_PKG_VERSION")))
            .with_instructions(self.0.instructions())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.0.tools().iter().map(|tool| self.describe(tool)).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let (reports, mut to_report) = tokio::sync::mpsc::channel(1);
        let token = context.meta.get_progress_token();
        // A report that finds the last one still unsent is dropped: a newer one will follow.
        let progress =
            token.as_ref().map(|_| Arc::new(move |message| _ = reports.try_send(message)) as Progress);
        let report = async {
            let mut count = 0.0;
            while let (Some(token), Some(message)) = (&token, to_report.recv().await) {
                count += 1.0;
                let _ = context
                    .peer
                    .notify_progress(
                        ProgressNotificationParam::new(token.clone(), count).with_message(message),
                    )
                    .await;
            }
            context.ct.cancelled().await;
        };
        let arguments = request.arguments.map_or(Value::Null, Value::Object);
        let outcome = tokio::select! {
            biased;
            () = context.ct.cancelled() => return Err(ErrorData::internal_error("the call was cancelled", None)),
            outcome = self.0.call_with(&request.name, arguments, progress) => outcome,
            () = report => return Err(ErrorData::internal_error("the call was cancelled", None)),
        };
        match outcome {
            Ok(output) => Ok(success(output).into()),
            Err(error) if error.code() == ErrorCode::UnknownTool => {
                Err(ErrorData::invalid_params(error.to_string(), None))
            }
            Err(error) => {
                Ok(CallToolResult::error(vec![ContentBlock::text(format!("{}: {error}", error.code()))])
                    .into())
            }
        }
    }
}

impl Server {
    fn describe(&self, tool: &Tool) -> rmcp::model::Tool {
        let effect = tool.side_effect;
        let annotations = ToolAnnotations::new()
            .read_only(effect == SideEffect::ReadOnly)
            .destructive(matches!(effect, SideEffect::Destructive | SideEffect::Execute))
            .idempotent(effect == SideEffect::ReadOnly)
            .open_world(effect == SideEffect::Execute && self.0.policy().network.is_on());
        rmcp::model::Tool::new(tool.name, tool.description.clone(), tool.input_schema.clone())
            .with_raw_output_schema(Arc::new(tool.output_schema.clone()))
            .with_annotations(annotations)
    }
}

fn success(output: ToolOutput) -> CallToolResult {
    let images =
        output.images.iter().map(|it| ContentBlock::image(BASE64_STANDARD.encode(&it.bytes), it.media_type));
    let mut result =
        CallToolResult::success([ContentBlock::text(output.text)].into_iter().chain(images).collect());
    result.structured_content = Some(output.structured);
    result
}
