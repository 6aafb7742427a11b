//! Secrets and request rules, as a program that embeds us gives them.

use tideyard::{Command, Policy, Sandbox};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[tokio::test]
async fn a_given_value_reaches_its_host_and_not_the_sandbox() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let host = format!("localhost:{}", listener.local_addr().unwrap().port());
    let policy = Policy::builder()
        .secret(format!("KEY@{host}"))
        .secret_value("KEY", "the-real-value")
        .allow_request(format!("GET {host}/open"));
    let sandbox = Sandbox::launch(&policy.build().unwrap()).await.unwrap();
    let script = format!("curl -s -H \"X-Key: $KEY\" http://{host}/closed http://{host}/open; env");
    let serve = async {
        loop {
            let (mut connection, mut head) = (listener.accept().await.unwrap().0, Vec::new());
            while !head.ends_with(b"\r\n\r\n") && connection.read_buf(&mut head).await.unwrap() > 0 {}
            if !head.is_empty() {
                connection.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
                return String::from_utf8(head).unwrap();
            }
        }
    };
    let (output, head) = tokio::join!(sandbox.run(Command::shell(script)), serve);
    assert!(head.starts_with("GET /open ") && head.contains("the-real-value"), "{head}");
    let seen = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(seen.contains("/closed was denied") && seen.contains("KEY=tideyard_"), "{seen}");
    assert!(!seen.contains("the-real-value"), "{seen}");
}
