"""What the official conformance suite expects of a server, on the official SDK.

It speaks on stdio, or given a port over Streamable HTTP.
"""

import asyncio
import base64
import sys
import warnings

from mcp import MCPError, types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import (
    InMemorySubscriptionBus,
    ListenHandler,
    PromptsListChanged,
    ToolsListChanged,
)

BYTES = base64.b64encode(b"some bytes").decode()
IMAGE = {"type": "image", "data": BYTES, "mimeType": "image/png"}
ROOTS = {"method": "roots/list", "params": {}}
bus = InMemorySubscriptionBus()


def text(words):
    return {"type": "text", "text": words}


def embedded(uri):
    return {
        "type": "resource",
        "resource": {"uri": uri, "mimeType": "text/plain", "text": "inside"},
    }


def form(**properties):
    return {"type": "object", "properties": properties}


def question(field):
    params = {"message": f"{field}?", "requestedSchema": form(**{field: {"type": "string"}})}
    return {"method": "elicitation/create", "params": params}


def prompt_for_model(words):
    params = {"messages": [{"role": "user", "content": text(words)}], "maxTokens": 100}
    return {"method": "sampling/createMessage", "params": params}


def titled(*values):
    return [{"const": value, "title": value.title()} for value in values]


CONTENTS = {
    "test_simple_text": [text("This is a simple text response for testing.")],
    "test_image_content": [IMAGE],
    "test_audio_content": [{"type": "audio", "data": BYTES, "mimeType": "audio/wav"}],
    "test_embedded_resource": [embedded("test://embedded-resource")],
    "test_multiple_content_types": [text("several"), IMAGE, embedded("test://mixed")],
}
CHOICE = {"type": "string", "enum": ["a", "b"]}
FORMS = {
    "test_elicitation": form(username={"type": "string"}, email={"type": "string"}),
    "test_elicitation_sep1034_defaults": form(
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    ),
    "test_elicitation_sep1330_enums": form(
        untitledSingle=CHOICE,
        titledSingle={"type": "string", "oneOf": titled("a", "b")},
        legacyEnum=CHOICE | {"enumNames": ["A", "B"]},
        untitledMulti={"type": "array", "items": CHOICE},
        titledMulti={"type": "array", "items": {"anyOf": titled("a", "b")}},
    ),
}
ALL_KINDS = {
    "user_name": question("name"),
    "greeting": prompt_for_model("Hi"),
    "client_roots": ROOTS,
}
# The rounds of questions that each of these tools asks.
ROUNDS = {
    "test_streaming_elicitation": [{"user_name": question("name")}],
    "test_input_required_result_elicitation": [{"user_name": question("name")}],
    "test_input_required_result_sampling": [{"capital_question": prompt_for_model("Capital?")}],
    "test_input_required_result_list_roots": [{"client_roots": ROOTS}],
    "test_input_required_result_request_state": [{"confirm": question("ok")}],
    "test_input_required_result_tampered_state": [{"confirm": question("ok")}],
    "test_input_required_result_multiple_inputs": [ALL_KINDS],
    "test_input_required_result_multi_round": [{"step1": question("a")}, {"step2": question("b")}],
    "test_input_required_result_capabilities": [{"greeting": prompt_for_model("Hi")}],
}
CHANGES = {
    "test_trigger_tool_change": ToolsListChanged(),
    "test_trigger_prompt_change": PromptsListChanged(),
}
OTHERS = ["test_error_handling", "test_tool_with_logging", "test_logging_tool", "test_sampling"]
OTHERS += ["test_tool_with_progress", "test_missing_capability", "test_headers"]
PROMPTS = {
    "test_simple_prompt": lambda _: [text("simple")],
    "test_prompt_with_arguments": lambda it: [text(f"arg1='{it['arg1']}', arg2='{it['arg2']}'")],
    "test_prompt_with_embedded_resource": lambda it: [embedded(it["resourceUri"])],
    "test_prompt_with_image": lambda _: [IMAGE, text("above")],
    "test_input_required_result_prompt": lambda _: [text("asked")],
}
RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "static"},
    "test://static-binary": {"mimeType": "image/png", "blob": BYTES},
    "test://template/123/data": {"mimeType": "application/json", "text": '{"id":"123"}'},
}


def still_wanted(rounds, params):
    """The result that asks the next round of questions, unless all have been answered."""
    states = [f"round-{number}" for number in range(len(rounds))]
    if (params.request_state or states[0]) not in states:
        raise MCPError(-32602, "that state is not ours")
    number = states.index(params.request_state or states[0])
    number += rounds[number].keys() <= (params.input_responses or {}).keys()
    if number == len(rounds):
        return None
    wanted = {"inputRequests": rounds[number], "requestState": states[number]}
    return types.InputRequiredResult.model_validate(wanted)


async def act(session, name):
    if name in FORMS:
        return str(await session.elicit_form("Fill this in", FORMS[name]))
    if name in CHANGES:
        await bus.publish(CHANGES[name])
    if name == "test_sampling":
        message = types.SamplingMessage(role="user", content=text("Hi"))
        return f"LLM response: {await session.create_message([message], max_tokens=100)}"
    if name == "test_missing_capability" and not session.client_capabilities.sampling:
        raise MCPError(-32021, "needs sampling", {"requiredCapabilities": {"sampling": {}}})
    for step in (0, 50, 100):
        if "logging" in name:
            await session.send_log_message("info", f"step {step}")
        if "progress" in name:
            await session.report_progress(step, 100)
    return "done, state-ok"


async def call_tool(context, params):
    if params.name in ROUNDS and (wanted := still_wanted(ROUNDS[params.name], params)):
        return wanted
    content = CONTENTS.get(params.name) or [text(await act(context.session, params.name))]
    return types.CallToolResult(content=content, is_error=params.name == "test_error_handling")


async def list_tools(*_):
    schemas = dict.fromkeys([*CONTENTS, *FORMS, *ROUNDS, *CHANGES, *OTHERS], form())
    schemas["test_headers"] = form(region={"type": "string", "x-mcp-header": "Region"})
    tools = [types.Tool(name=it, description=it, input_schema=schemas[it]) for it in schemas]
    return types.ListToolsResult(tools=tools)


async def get_prompt(_, params):
    rounds = [{"user_context": question("context")}]
    if "input_required" in params.name and (wanted := still_wanted(rounds, params)):
        return wanted
    contents = PROMPTS[params.name](params.arguments)
    return types.GetPromptResult(messages=[{"role": "user", "content": it} for it in contents])


async def read_resource(_, params):
    if params.uri not in RESOURCES:
        raise MCPError(-32602, "no such resource", {"uri": params.uri})
    return types.ReadResourceResult(contents=[{"uri": params.uri} | RESOURCES[params.uri]])


def always(result):
    async def handler(*_):
        return result

    return handler


async def on_stdio(server):
    options = server.create_initialization_options(NotificationOptions())
    async with stdio_server() as streams:
        await server.run(*streams, options)


def main():
    warnings.simplefilter("ignore")
    prompts = [{"name": it, "description": it} for it in PROMPTS]
    resources = [{"uri": it, "name": it, "description": it} for it in RESOURCES]
    templates = [{"uriTemplate": "test://template/{id}/data", "name": "data"}]
    server = Server(
        "conformance",
        version="1",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_prompts=always(types.ListPromptsResult(prompts=prompts)),
        on_get_prompt=get_prompt,
        on_list_resources=always(types.ListResourcesResult(resources=resources)),
        on_list_resource_templates=always(
            types.ListResourceTemplatesResult(resource_templates=templates)
        ),
        on_read_resource=read_resource,
        on_subscribe_resource=always(types.EmptyResult()),
        on_unsubscribe_resource=always(types.EmptyResult()),
        on_set_logging_level=always(types.EmptyResult()),
        on_completion=always(types.CompleteResult(completion={"values": ["one"]})),
        on_subscriptions_listen=ListenHandler(bus),
    )
    if len(sys.argv) == 1:
        asyncio.run(on_stdio(server))
        return
    import uvicorn

    uvicorn.run(server.streamable_http_app(), port=int(sys.argv[1]), log_level="warning")


main()
