//! The MCP server: the tool set, translated for rmcp.

mod backpressure;
mod elicitation;
#[cfg(feature = "http")]
pub(crate) mod http;
pub(crate) mod stdio;
mod transport;

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, GetPromptRequestParams,
    GetPromptResponse, GetPromptResult, Implementation, ListPromptsResult, ListResourceTemplatesResult,
    ListResourcesResult, ListToolsResult, PaginatedRequestParams, ProgressNotificationParam, Prompt,
    PromptArgument, PromptMessage, ReadResourceRequestParams, ReadResourceResponse, ReadResourceResult,
    Resource, ResourceContents, ResourceTemplate, Role, ServerCapabilities, ServerConfig, SubscriptionFilter,
    ToolAnnotations,
};
use rmcp::service::{NotificationContext, RequestContext, SubscriptionContext};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::json;

use crate::error::{Error, ErrorCode};
use crate::progress::Progress;
use crate::tools::{SideEffect, Tool, ToolOutput, ToolSet};
use elicitation::Step;

#[derive(Clone)]
struct Server(Arc<ToolSet>);

// rmcp makes one future of all these methods and moves it several times for each request, so the large ones are boxed.
impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let mut capabilities =
            ServerCapabilities::builder().enable_prompts().enable_resources().enable_tools().build();
        if let Some(tools) = &mut capabilities.tools {
            tools.list_changed = self.0.awaits_packages().then_some(true);
        }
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
            Box::pin(self.0.describe()).await.iter().map(|tool| self.describe(tool)).collect(),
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
            if Box::pin(self.0.description_changed()).await {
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
        let all = Box::pin(self.0.resources()).await.map_err(failure)?.into_iter().map(|it| {
            let mut resource = Resource::new(it.uri, it.name);
            (resource.description, resource.size) = (it.description.map(Into::into), it.size);
            resource.mime_type = it.media_type.map(Into::into);
            resource
        });
        Ok(ListResourcesResult::with_all_items(all.collect()))
    }

    async fn list_resource_templates(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListResourceTemplatesResult, ErrorData> {
        let all = self.0.resource_templates().into_iter().map(|it| {
            ResourceTemplate::new(it.uri, it.name).with_description(it.description.unwrap_or_default())
        });
        Ok(ListResourceTemplatesResult::with_all_items(all.collect()))
    }

    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<ReadResourceResponse, ErrorData> {
        let uri = request.uri.as_str();
        let contents = Box::pin(self.0.read_resource(uri)).await.map_err(|error| match error.code() {
            ErrorCode::NotFound => {
                ErrorData::resource_not_found(error.to_string(), Some(json!({"uri": uri})))
            }
            _ => failure(error),
        })?;
        let body = match contents.body {
            Ok(text) => ResourceContents::text(text, uri),
            Err(bytes) => ResourceContents::blob(BASE64_STANDARD.encode(bytes), uri),
        };
        Ok(ReadResourceResult::new(vec![body.with_mime_type(contents.media_type)]).into())
    }

    async fn list_prompts(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListPromptsResult, ErrorData> {
        let all = self.0.prompts().map(|prompt| {
            let arguments = prompt.arguments.iter().map(|it| {
                PromptArgument::new(it.name)
                    .with_description(it.description)
                    .with_required(it.default.is_none())
            });
            Prompt::new(prompt.name, Some(prompt.description), Some(arguments.collect()))
        });
        Ok(ListPromptsResult::with_all_items(all.collect()))
    }

    async fn get_prompt(
        &self,
        request: GetPromptRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<GetPromptResponse, ErrorData> {
        let arguments = request.arguments.unwrap_or_default();
        let (prompt, text) = self.0.prompt(&request.name, &arguments).map_err(failure)?;
        let messages = vec![PromptMessage::new_text(Role::User, text)];
        Ok(GetPromptResult::new(messages).with_description(prompt.description).into())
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
                let step = ProgressNotificationParam::new(token.clone(), count).with_message(message);
                let _ = context.peer.notify_progress(step).await;
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            biased;
            () = context.ct.cancelled() => return Err(ErrorData::internal_error("the call was cancelled", None)),
            step = Box::pin(elicitation::call(self.0.clone(), request, progress, &context)) => match step? {
                Step::Done(outcome) => outcome,
                Step::NeedsInput(request) => return Ok(request.into()),
            },
            never = report => never,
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

fn failure(error: Error) -> ErrorData {
    let message = format!("{}: {error}", error.code());
    match error.code() {
        ErrorCode::InvalidArgument
        | ErrorCode::OutsideWorkspace
        | ErrorCode::PermissionDenied
        | ErrorCode::TooLarge => ErrorData::invalid_params(message, None),
        _ => ErrorData::internal_error(message, None),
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
