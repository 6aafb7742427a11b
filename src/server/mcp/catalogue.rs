//! Resources and prompts, translated for rmcp.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::ErrorData;
use rmcp::model::{
    GetPromptRequestParams, GetPromptResult, ListPromptsResult, ListResourceTemplatesResult,
    ListResourcesResult, Prompt, PromptArgument, PromptMessage, ReadResourceResult, Resource,
    ResourceContents, ResourceTemplate, Role,
};
use serde_json::json;

use crate::error::{Error, ErrorCode};
use crate::tools::ToolSet;

fn failure(error: &Error) -> ErrorData {
    let message = format!("{}: {error}", error.code());
    match error.code() {
        ErrorCode::InvalidArgument
        | ErrorCode::OutsideWorkspace
        | ErrorCode::PermissionDenied
        | ErrorCode::TooLarge => ErrorData::invalid_params(message, None),
        _ => ErrorData::internal_error(message, None),
    }
}

pub(super) async fn resources(tools: &ToolSet) -> Result<ListResourcesResult, ErrorData> {
    let all = tools.resources().await.map_err(|error| failure(&error))?.into_iter().map(|it| {
        let mut resource = Resource::new(it.uri, it.name);
        (resource.description, resource.size) = (it.description.map(Into::into), it.size);
        resource.mime_type = it.media_type.map(Into::into);
        resource
    });
    Ok(ListResourcesResult::with_all_items(all.collect()))
}

pub(super) fn templates(tools: &ToolSet) -> ListResourceTemplatesResult {
    let all = tools.resource_templates().into_iter();
    let all = all.map(|it| {
        ResourceTemplate::new(it.uri, it.name).with_description(it.description.unwrap_or_default())
    });
    ListResourceTemplatesResult::with_all_items(all.collect())
}

pub(super) async fn read(tools: &ToolSet, uri: &str) -> Result<ReadResourceResult, ErrorData> {
    let contents = tools.read_resource(uri).await.map_err(|error| match error.code() {
        ErrorCode::NotFound => ErrorData::resource_not_found(error.to_string(), Some(json!({"uri": uri}))),
        _ => failure(&error),
    })?;
    let body = match contents.body {
        Ok(text) => ResourceContents::text(text, uri),
        Err(bytes) => ResourceContents::blob(BASE64_STANDARD.encode(bytes), uri),
    };
    Ok(ReadResourceResult::new(vec![body.with_mime_type(contents.media_type)]))
}

pub(super) fn prompts(tools: &ToolSet) -> ListPromptsResult {
    let all = tools.prompts().map(|prompt| {
        let arguments = prompt.arguments.iter().map(|it| {
            PromptArgument::new(it.name).with_description(it.description).with_required(it.default.is_none())
        });
        Prompt::new(prompt.name, Some(prompt.description), Some(arguments.collect()))
    });
    ListPromptsResult::with_all_items(all.collect())
}

pub(super) fn prompt(tools: &ToolSet, request: GetPromptRequestParams) -> Result<GetPromptResult, ErrorData> {
    let arguments = request.arguments.unwrap_or_default();
    let (prompt, text) = tools.prompt(&request.name, &arguments).map_err(|error| failure(&error))?;
    Ok(GetPromptResult::new(vec![PromptMessage::new_text(Role::User, text)])
        .with_description(prompt.description))
}
