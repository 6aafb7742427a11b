//! The agent's `process.Process` service.

use std::sync::Arc;

use super::commands::{self, update};
use super::hosted::Hosted;
use super::rpc::{Answer, Call, framed, unary, unknown};
use super::user::User;
use crate::e2b_wire::Empty;
use crate::e2b_wire::connect::{self, Code};
use crate::e2b_wire::process::{Event, List, Signal, StreamInput, Target};

pub async fn serve(hosted: Arc<Hosted>, method: &str, mut call: Call) -> Answer {
    match method {
        "Start" => {
            let (start, user) = (call.only().await?, User::of_call(&call.headers)?);
            let reader = commands::start(hosted, start, user, call.timeout).await?;
            let deadline = reader.deadline(call.deadline());
            call.stream_until(deadline, &update(Event::Keepalive(Empty {})), |outlet| reader.copy_to(outlet))
        }
        "Connect" => {
            let target: Target = call.only().await?;
            let reader = hosted.commands.find(target.process.as_ref())?.read();
            call.stream(&update(Event::Keepalive(Empty {})), |outlet| reader.copy_to(outlet))
        }
        "List" => call.whole::<Empty>().await.and_then(|_| unary(List { processes: hosted.commands.list() })),
        "StreamInput" => tokio::select! {
            failure = call.deadline() => Err(failure),
            outcome = stream_input(&hosted, call) => {
                outcome.map(|()| framed([connect::message(&Empty {}), connect::end(None)].concat()))
            }
        },
        "Update" | "SendInput" | "SendSignal" | "CloseStdin" => {
            let target: Target = call.whole().await?;
            let command = hosted.commands.find(target.process.as_ref())?;
            match (method, target) {
                ("Update", Target { pty, .. }) => pty.iter().try_for_each(|pty| command.resize(&pty.size))?,
                ("SendInput", Target { input: Some(input), .. }) => command.write(input).await?,
                ("SendSignal", Target { signal: Some(Signal::Kill), .. }) => {
                    command.signal(libc::SIGKILL).await
                }
                ("SendSignal", Target { signal: Some(Signal::Terminate), .. }) => {
                    command.signal(libc::SIGTERM).await
                }
                ("CloseStdin", _) => command.close_input().await?,
                _ => return Err(Code::InvalidArgument.because(format!("{method} was given nothing to send"))),
            }
            unary(Empty {})
        }
        _ => Err(unknown(method)),
    }
}

async fn stream_input(hosted: &Hosted, mut call: Call) -> Answer<()> {
    let mut command = None;
    while let Some(message) = call.next().await? {
        match (message, &command) {
            (StreamInput::Start { process }, _) => command = Some(hosted.commands.find(Some(&process))?),
            (StreamInput::Data { input }, Some(command)) => command.write(input).await?,
            (StreamInput::Data { .. }, None) => {
                return Err(Code::InvalidArgument.because("`start` must come first"));
            }
            (StreamInput::Keepalive(_), _) => {}
        }
    }
    Ok(())
}
