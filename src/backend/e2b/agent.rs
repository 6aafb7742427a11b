//! Puts the guest into a sandbox and reaches it, through the agent that E2B runs there.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::Arc;

use reqwest::{RequestBuilder, Response, StatusCode};
use tokio::io::{AsyncReadExt, DuplexStream};
use tokio::time::{sleep, timeout};
use tokio_util::io::StreamReader;

use super::api::{Api, REQUEST_TIMEOUT, backoff, body, checked, json, retried, retry_after};
use super::lease::Deadline;
use crate::backend::BoxFuture;
use crate::backend::remote::{Attach, SOCKET};
use crate::e2b_wire::connect::{self, Decoder, Frame};
use crate::e2b_wire::control::Sandbox;
use crate::e2b_wire::header;
use crate::e2b_wire::process::{
    Bytes, Config, Event, Input, Output, SERVICE, Selector, Start, Target, Update,
};
use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::{ATTACH, READY_LINE, SERVE};
use crate::link::{Reader, Writer};
use crate::plan::USER;

const GUEST: &str = "/tmp/.tideyard-guest";
const MAX_EVENT_BYTES: usize = 4 << 20;
const MAX_INPUT_BYTES: usize = 512 << 10;
const START_TRIES: u32 = 6;

/// Its arguments are the directories to make, which mostly takes the template's `sudo`.
const START_SCRIPT: &str = r#"set -e
for directory do
    { mkdir -p "$directory" 2>/dev/null && [ -w "$directory" ]; } ||
        sudo -n install -d -o "$(id -u)" -g "$(id -g)" "$directory" ||
        { echo "cannot make $directory" >&2; exit 1; }
done"#;

#[derive(Clone)]
pub(super) struct Agent {
    pub api: Api,
    pub sandbox: Arc<Sandbox>,
    pub deadline: Deadline,
}

/// A process's events.
struct Events {
    response: Response,
    decoder: Decoder,
    /// The end of its stderr.
    complaint: String,
}

impl Events {
    async fn next(&mut self) -> io::Result<Event> {
        loop {
            match self.decoder.next::<Update>().map_err(|failure| io::Error::other(failure.message))? {
                Some(Frame::Message(Update { event: Some(Event::Data(Output::Stderr(Bytes(bytes)))) })) => {
                    self.complaint = format!("{:.500}", String::from_utf8_lossy(&bytes).trim());
                }
                Some(Frame::Message(Update { event: Some(Event::End(end)) })) => {
                    return Err(io::Error::other(format!("{} ({:.100})", self.complaint, end.status)));
                }
                Some(Frame::Message(Update { event: Some(event) })) => return Ok(event),
                Some(Frame::Message(_)) => {}
                Some(Frame::End(failure)) => {
                    return Err(io::Error::other(failure.unwrap_or_default().message));
                }
                None => {
                    let chunk = self.response.chunk().await.map_err(io::Error::other)?;
                    self.decoder.feed(&chunk.ok_or(io::ErrorKind::UnexpectedEof)?);
                }
            }
        }
    }

    async fn output(&mut self) -> io::Result<Vec<u8>> {
        loop {
            if let Event::Data(Output::Stdout(Bytes(bytes))) = self.next().await? {
                return Ok(bytes);
            }
        }
    }
}

impl Agent {
    fn call(&self, method: &str) -> RequestBuilder {
        self.api.agent(&self.sandbox, &format!("{SERVICE}{method}")).header("connect-protocol-version", "1")
    }

    /// Only the guest is ever started this way, and a second copy of that does nothing.
    async fn start(&self, program: &str, args: Vec<String>, stdin: bool) -> Result<Events> {
        let process = Config { cmd: program.into(), args, ..Config::default() };
        let start = connect::message(&Start { process, stdin: Some(stdin), ..Start::default() });
        let request =
            self.call("Start").header("content-type", connect::STREAM_TYPE).header(header::KEEPALIVE, "50");
        // Without a name, the template's default user applies, which may be root.
        let request = request.basic_auth(USER, None::<&str>).body(start);
        let response = checked("start the guest", request.send().await).await;
        let response = response.map_err(|error| self.deadline.explain(error))?;
        Ok(Events { response, decoder: Decoder::new(MAX_EVENT_BYTES), complaint: String::new() })
    }

    /// As a form, which every version of the agent takes. A plain body needs envd 0.5.7.
    async fn upload(&self, guest: &[u8]) -> Result<()> {
        let boundary = crate::host::random_hex(16)?;
        let head = format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{GUEST}\"\r\n\r\n"
        );
        let form = [head.as_bytes(), guest, format!("\r\n--{boundary}--\r\n").as_bytes()].concat();
        let request = self.api.agent(&self.sandbox, "/files").query(&[("path", GUEST), ("username", USER)]);
        let request = request.header("content-type", format!("multipart/form-data; boundary={boundary}"));
        checked("take the guest", retried(request.timeout(REQUEST_TIMEOUT).body(form)).await).await.map(drop)
    }

    pub async fn deliver(&self, guest: &[u8], directories: [&Path; 2]) -> Result<()> {
        self.upload(guest).await?;
        let script = format!("{START_SCRIPT}\nchmod +x {GUEST}\nexec {GUEST} {SERVE} {SOCKET}");
        let words = ["-c", &script, "sh"].map(String::from).into_iter();
        let args: Vec<String> = words.chain(directories.map(|path| path.to_string_lossy().into())).collect();
        let mut attempt = 0;
        loop {
            let ready = async {
                let mut events = self.start("/bin/sh", args.clone(), false).await?;

                while !events.output().await.map_err(not_started)?.ends_with(READY_LINE) {}
                Ok(())
            };
            attempt += 1;
            match timeout(REQUEST_TIMEOUT, ready).await.unwrap_or_else(|late| Err(not_started(late.into()))) {
                Err(error) if attempt < START_TRIES && error.code() != ErrorCode::SandboxNotRunning => {
                    sleep(backoff(attempt - 1)).await
                }
                outcome => return outcome,
            }
        }
    }

    /// Ends at the first doubt about what has arrived.
    async fn feed(self, pid: u32, mut input: DuplexStream) -> Option<()> {
        loop {
            let mut bytes = Vec::with_capacity(MAX_INPUT_BYTES);
            input.read_buf(&mut bytes).await.ok().filter(|length| *length > 0)?;
            let target = Target {
                process: Some(Selector::Pid(pid)),
                input: Some(Input::Stdin(Bytes(bytes))),
                ..Target::default()
            };
            for attempt in 0.. {
                let response =
                    json(self.call("SendInput"), &target).timeout(REQUEST_TIMEOUT).send().await.ok()?;
                match response.status() {
                    StatusCode::OK => {
                        // Read to its end, so that the connection is used again.
                        body(response).await;
                        break;
                    }
                    // That one alone says that nothing was done.
                    StatusCode::TOO_MANY_REQUESTS if attempt < 3 => {
                        sleep(retry_after(&response).unwrap_or(backoff(attempt))).await
                    }
                    _ => return None,
                }
            }
        }
    }
}

fn not_started(cause: io::Error) -> Error {
    ErrorCode::BackendUnavailable
        .because(format!("the guest did not start in the E2B sandbox: {cause}"))
        .caused_by(cause)
        .advise("the template needs /bin/sh, mkdir and chmod, and for another architecture --guest-binary")
}

impl Attach for Agent {
    fn attach(&self) -> BoxFuture<'_, Result<(Reader, Writer)>> {
        Box::pin(async {
            let mut events = self.start(GUEST, vec![ATTACH.into(), SOCKET.into()], true).await?;
            let Event::Start { pid } = events.next().await.map_err(not_started)? else {
                return Err(not_started(io::ErrorKind::InvalidData.into()));
            };
            let (writer, input) = tokio::io::duplex(MAX_INPUT_BYTES);
            let feeding =
                tokio_util::task::AbortOnDropHandle::new(tokio::spawn(self.clone().feed(pid, input)));
            let pieces = futures_util::stream::try_unfold(
                (events, feeding),
                async |(mut events, mut feeding)| {
                    let bytes = tokio::select! {
                        bytes = events.output() => bytes?,
                        _ = &mut feeding => return Err(io::Error::other("E2B did not take the guest's input")),
                    };
                    Ok(Some((VecDeque::from(bytes), (events, feeding))))
                },
            );
            Ok((Box::new(StreamReader::new(Box::pin(pieces))) as Reader, Box::new(writer) as Writer))
        })
    }
}
