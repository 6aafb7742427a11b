//! envd's `process.Process` service.

use std::sync::Arc;

use axum::Router;

use super::commands::{self, Command, update};
use super::instance::Instance;
use super::rpc::{Call, RpcResult, framed, method, unary, unknown};
use super::user::User;
use crate::e2b_wire::Empty;
use crate::e2b_wire::connect::{self, Code, Failure};
use crate::e2b_wire::process::{Event, List, Signal, StreamInput, Target};

pub fn routes() -> Router {
    Router::new()
        .route("/Start", method(start))
        .route("/Connect", method(attach))
        .route("/List", method(list))
        .route("/Update", method(resize))
        .route("/SendInput", method(send_input))
        .route("/StreamInput", method(stream_input))
        .route("/CloseStdin", method(close_stdin))
        .route("/SendSignal", method(send_signal))
        .route("/{*method}", method(unknown))
}

async fn start(instance: Arc<Instance>, mut call: Call) -> RpcResult {
    let start = call.single_message().await?;
    let user = User::of_call(&instance, &call.headers).await?;
    let reader = commands::start(instance, start, user, call.timeout).await?;
    let deadline = reader.deadline(call.deadline());
    call.stream(deadline, &update(Event::Keepalive(Empty {})), |sink| reader.copy_to(sink))
}

async fn attach(instance: Arc<Instance>, mut call: Call) -> RpcResult {
    let target: Target = call.single_message().await?;
    let reader = instance.commands.find(target.process.as_ref())?.read();
    call.stream(call.deadline(), &update(Event::Keepalive(Empty {})), |sink| reader.copy_to(sink))
}

async fn list(instance: Arc<Instance>, call: Call) -> RpcResult {
    call.message::<Empty>().await.and_then(|_| unary(List { processes: instance.commands.list() }))
}

/// The request of a unary call, and the command that it selects.
async fn read_target(instance: &Instance, call: Call) -> RpcResult<(Arc<Command>, Target)> {
    let target: Target = call.message().await?;
    Ok((instance.commands.find(target.process.as_ref())?, target))
}

fn nothing_to_send(method: &str) -> Failure {
    Code::InvalidArgument.because(format!("{method} was given nothing to send"))
}

async fn resize(instance: Arc<Instance>, call: Call) -> RpcResult {
    let (command, target) = read_target(&instance, call).await?;
    target.pty.iter().try_for_each(|pty| command.resize(&pty.size)).and(unary(Empty {}))
}

async fn send_input(instance: Arc<Instance>, call: Call) -> RpcResult {
    let (command, target) = read_target(&instance, call).await?;
    command.write(target.input.ok_or_else(|| nothing_to_send("SendInput"))?).await.and(unary(Empty {}))
}

async fn close_stdin(instance: Arc<Instance>, call: Call) -> RpcResult {
    let (command, _) = read_target(&instance, call).await?;
    command.close_input().await.and(unary(Empty {}))
}

async fn send_signal(instance: Arc<Instance>, call: Call) -> RpcResult {
    let (command, target) = read_target(&instance, call).await?;
    match target.signal {
        Some(Signal::Kill) => command.signal(libc::SIGKILL).await,
        Some(Signal::Terminate) => command.signal(libc::SIGTERM).await,
        _ => return Err(nothing_to_send("SendSignal")),
    }
    unary(Empty {})
}

async fn stream_input(instance: Arc<Instance>, call: Call) -> RpcResult {
    tokio::select! {
        failure = call.deadline() => Err(failure),
        outcome = copy_input(&instance, call) => {
            outcome.map(|()| framed([connect::message(&Empty {}), connect::end(None)].concat()))
        }
    }
}

async fn copy_input(instance: &Instance, mut call: Call) -> RpcResult<()> {
    let mut command = None;
    while let Some(message) = call.next().await? {
        match (message, &command) {
            (StreamInput::Start { process }, _) => command = Some(instance.commands.find(Some(&process))?),
            (StreamInput::Data { input }, Some(command)) => command.write(input).await?,
            (StreamInput::Data { .. }, None) => {
                return Err(Code::InvalidArgument.because("`start` must come first"));
            }
            (StreamInput::Keepalive(_), _) => {}
        }
    }
    Ok(())
}
