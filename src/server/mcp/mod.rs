//! The MCP server: the tool set, translated for rmcp.

mod backpressure;
mod catalogue;
#[cfg(feature = "http")]
pub(crate) mod http;
pub(crate) mod stdio;
mod transport;

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, GetPromptRequestParams,
    GetPromptResponse, Implementation, ListPromptsResult, ListResourceTemplatesResult, ListResourcesResult,
    ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, ReadResourceRequestParams,
    ReadResourceResponse, ServerCapabilities, ServerConfig, SubscriptionFilter, ToolAnnotations,
};
use rmcp::service::{NotificationContext, RequestContext, SubscriptionContext};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::Value;

use crate::error::ErrorCode;
use crate::progress::Progress;
use crate::tools::{SideEffect, Tool, ToolOutput, ToolSet};

#[derive(Clone)]
struct Server(Arc<ToolSet>);

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let mut capabilities =
            ServerCapabilities::builder().enable_prompts().enable_resources().enable_tools().build();
        capabilities
            .tools
            .iter_mut()
            .for_each(|it| it.list_changed = self.0.awaits_packages().then_some(true));
        ServerConfig::new(capabilities)
            .with_server_info(Implementation::new("tideyard", env!("CARGO_PKG_VERSION")))
            .with_instructions(self.0.instructions())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(
            self.0.describe().await.iter().map(|tool| self.describe(tool)).collect(),
        ))
    }

    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        let tools = self.0.clone();
        if tools.awaits_packages() {
            tokio::spawn(async move {
                if tools.description_changed().await {
                    let _ = context.peer.notify_tool_list_changed().await;
                }
            });
        }
    }

    fn accepted_subscription_filter(&self, _: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        self.0.awaits_packages().then(|| SubscriptionFilter::builder().tools_list_changed().build())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let tell = async {
            if self.0.description_changed().await {
                let _ = context.sink().notify_tool_list_changed().await;
            }
            std::future::pending().await
        };
        tokio::select! { () = context.cancelled() => Ok(()), never = tell => never }
    }

    async fn list_resources(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListResourcesResult, ErrorData> {
        catalogue::resources(&self.0).await
    }

    async fn list_resource_templates(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListResourceTemplatesResult, ErrorData> {
        Ok(catalogue::templates(&self.0))
    }

    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<ReadResourceResponse, ErrorData> {
        catalogue::read(&self.0, &request.uri).await.map(Into::into)
    }

    async fn list_prompts(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListPromptsResult, ErrorData> {
        Ok(catalogue::prompts(&self.0))
    }

    async fn get_prompt(
        &self,
        request: GetPromptRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<GetPromptResponse, ErrorData> {
        catalogue::prompt(&self.0, request).map(Into::into)
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let token = context.meta.get_progress_token();
        let progress = token.as_ref().map(|_| Progress::quiet());
        let mut lines = progress.as_ref().map(Progress::follow);
        let report = async {
            let mut count = 0.0;
            while let (Some(token), Some(lines)) = (&token, &mut lines) {
                let message = lines.next().await;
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
        rmcp::model::Tool::new(tool.name.clone(), tool.description.clone(), tool.input_schema.clone())
            .with_raw_output_schema(Arc::new(tool.output_schema.clone()))
            .with_annotations(annotations)
    }
}

fn success(output: ToolOutput) -> CallToolResult {
    let images =
        output.images.iter().map(|it| ContentBlock::image(BASE64_STANDARD.encode(&it.bytes), &it.media_type));
    let mut result =
        CallToolResult::success([ContentBlock::text(output.text)].into_iter().chain(images).collect());
    result.structured_content = Some(output.structured);
    result
}
