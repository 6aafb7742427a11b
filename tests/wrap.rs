//! The library's connector for MCP servers, on the real kernel.

#![cfg(feature = "wrap")]
#![allow(clippy::unwrap_used)]

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmcp::ServiceExt;
use rmcp::model::CallToolRequestParams;
use serde_json::{Value, json};
use tideyard::wrap::{Connection, Message, Middleware, Server, Verdict};
use tideyard::{ChildInput, ChildOutput, Command, ErrorCode, Policy};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};

#[path = "../examples/wrap_client.rs"]
#[allow(dead_code)]
mod example;

fn server(command: Command) -> Server {
    Server::new(Policy::builder().fresh_home(true).build().unwrap(), command)
}

fn probe() -> Server {
    server(Command::new("/usr/bin/python3").args(["-c", include_str!("probes/mcp_server.py")]))
}

fn call(code: &str) -> CallToolRequestParams {
    CallToolRequestParams::new("eval").with_arguments(serde_json::from_value(json!({"code": code})).unwrap())
}

struct Client(Lines<BufReader<ChildOutput>>, ChildInput);

impl Client {
    async fn of(server: Server) -> (Connection, Self) {
        let (connection, (output, input)) = server.connect().await.unwrap();
        (connection, Self(BufReader::new(output).lines(), input))
    }

    async fn ask(&mut self, method: &str, code: &str) -> Value {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": call(code)});
        self.1.write_all(format!("{request}\n").as_bytes()).await.unwrap();
        serde_json::from_str(&self.0.next_line().await.unwrap().unwrap()).unwrap()
    }
}

fn is_alive(word: &str) -> bool {
    let has_it = |entry: std::fs::DirEntry| {
        std::fs::read_to_string(entry.path().join("cmdline")).is_ok_and(|it| it == format!("sleep\0{word}\0"))
    };
    std::fs::read_dir("/proc").unwrap().flatten().any(has_it)
}

async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), wait).await.unwrap();
}

#[tokio::test]
async fn the_examples_client_answers_a_sampling_request_within_its_budget() {
    let (connection, streams) = probe().middleware(example::Budget(50)).connect().await.unwrap();
    let client = example::Agent.serve(streams).await.unwrap();
    let code = "ask('sampling/createMessage', maxTokens=9000, \
                messages=[{'role': 'user', 'content': {'type': 'text', 'text': 'Hi'}}])['content']['text']";
    let result = serde_json::to_value(client.call_tool(call(code)).await.unwrap()).unwrap();
    assert_eq!(result["content"][0]["text"], r#""I may use 50 tokens.""#);
    assert!(connection.id().starts_with("sb"));
    connection.disconnect().await.unwrap();
}

#[tokio::test]
async fn disconnecting_waits_for_the_end_and_dropping_brings_it() {
    for (tag, awaits) in [(81, true), (82, false)] {
        let word = format!("{tag}.{}", std::process::id());
        let stubborn = Command::shell("trap '' TERM; sleep $1; true").arg(&word);
        let (connection, mut client) = Client::of(server(stubborn)).await;
        until(|| is_alive(&word)).await;
        if awaits {
            connection.disconnect().await.unwrap();
            assert!(!is_alive(&word));
        } else {
            drop(connection);
            until(|| !is_alive(&word)).await;
        }
        assert_eq!(client.0.next_line().await.unwrap(), None);
    }
}

#[tokio::test]
async fn a_death_reaches_the_client_the_log_and_the_disconnect() {
    let log = Arc::new(Mutex::new(Vec::new()));
    let lines = log.clone();
    let dying = server(Command::shell("echo no key >&2; exit 3")).name("x");
    let (connection, mut client) =
        Client::of(dying.log(move |it| lines.lock().unwrap().push(it.to_owned()))).await;
    assert_eq!(client.ask("ping", "").await["error"]["data"]["exitCode"], 3);
    let error = connection.disconnect().await.unwrap_err().to_string();
    assert!(error.contains("code 3") && error.contains("no key"), "{error}");
    assert_eq!(log.lock().unwrap()[0], "[x] no key");

    let missing = server(Command::new("no-such-server")).connect().await;
    assert_eq!(missing.unwrap_err().code(), ErrorCode::NotFound);
}

/// Notes what it sees, and refuses whatever holds its word.
struct Censor(&'static str, Arc<Mutex<Vec<String>>>);

impl Censor {
    async fn judge(&self, way: &str, message: &Message) -> Verdict {
        tokio::task::yield_now().await;
        self.1.lock().unwrap().push(format!("{} {way}", self.0));
        if message.as_str().contains(self.0) { Verdict::Refuse(format!("no {way}")) } else { Verdict::Pass }
    }
}

impl Middleware for Censor {
    async fn to_server(&self, message: &mut Message) -> Verdict {
        self.judge("in", message).await
    }

    async fn to_client(&self, message: &mut Message, request: Option<&Message>) -> Verdict {
        self.judge(request.and_then(Message::method).unwrap_or("out"), message).await
    }
}

#[tokio::test]
async fn middleware_is_layered_and_may_refuse_either_way() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let layered = probe().middleware(Censor("alpha", seen.clone())).middleware(Censor("beta", seen.clone()));
    let (connection, mut client) = Client::of(layered).await;
    assert_eq!(client.ask("ping", "").await["result"], json!({}));
    assert_eq!(*seen.lock().unwrap(), ["alpha in", "beta in", "beta ping", "alpha ping"]);

    assert_eq!(client.ask("tools/call", "'beta'").await["error"]["message"], "no in");
    assert_eq!(client.ask("tools/call", "'be' + 'ta'").await["error"]["message"], "no tools/call");
    let refused_question = client.ask("tools/call", "ask('be' + 'ta')['message']").await;
    assert_eq!(refused_question["result"]["content"][0]["text"], r#""no out""#);
    connection.disconnect().await.unwrap();
}
