//! Passes HTTP, and what it is upgraded to, on to a server in a sandbox.
//!
//! With `exposeLocalhostPorts: false`, a port that has a listener on any single address counts as closed. The server
//! in the sandbox judges `Origin` itself.

use std::io::ErrorKind;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONNECTION, HOST, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Version};
use hyper_util::rt::TokioIo;

use super::https_ports;
use super::instance::Instance;
use super::reply::{Refusal, Reply};
use super::stored::StoredSandbox;
use crate::e2b_wire::{PORT_NOT_OPEN, header};
use crate::gateway::opened::Io;
use crate::server::http::text;

/// Headers that are meant for this server, and that the sandbox must not see.
const PRIVATE_HEADERS: [&str; 4] =
    [header::ACCESS_TOKEN, header::TRAFFIC_TOKEN, header::SANDBOX_ID, header::SANDBOX_PORT];

/// Removes the hop-by-hop headers.
fn strip(headers: &mut HeaderMap, keeps_upgrade: bool) {
    headers.remove("keep-alive");
    if !keeps_upgrade {
        headers.remove(CONNECTION);
        headers.remove(UPGRADE);
    }
}

/// For a connection that has ended before any answer.
fn closed(instance: &Instance, port: u16, more: &str) -> Refusal {
    let id = instance.session.id();
    if !instance.is_alive() {
        return Refusal::gone(id, "");
    }
    Refusal::new(StatusCode::BAD_GATEWAY, format!("{PORT_NOT_OPEN}{more}"))
        .with("sandboxId", id)
        .with("port", port)
}

async fn connect(sandbox: &StoredSandbox, instance: &Instance, port: u16) -> Reply<Box<dyn Io>> {
    let (record, gateway) = (sandbox.record(), instance.session.sandbox().gateway());
    let network = record.requested.network.as_ref();
    let hides_loopback = network.is_some_and(|it| it.expose_localhost_ports == Some(false));
    let is_https = network.and_then(|it| it.https_ports.as_ref()).is_some_and(|it| it.contains(&port));
    if hides_loopback && !gateway.listens_on_every_address(port).await {
        return Err(closed(instance, port, " on 0.0.0.0, which `exposeLocalhostPorts: false` asks for"));
    }
    let stream = gateway.connect(port)?;
    if !is_https {
        return Ok(Box::new(stream));
    }
    https_ports::secure(stream).await.map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe => closed(instance, port, ""),
        _ => Refusal::new(
            StatusCode::BAD_GATEWAY,
            format!(
                "TLS with port {port} failed ({error}); serve HTTPS there, or take it out of `httpsPorts`"
            ),
        ),
    })
}

pub async fn forward(
    sandbox: &StoredSandbox,
    instance: &Instance,
    port: u16,
    key: crate::server::http::Token,
    mut request: Request,
) -> Reply {
    let stream = TokioIo::new(connect(sandbox, instance, port).await?);
    let closed = |_| closed(instance, port, "");
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) =
        builder.title_case_headers(true).handshake(stream).await.map_err(closed)?;
    tokio::spawn(connection.with_upgrades());

    let client = request.headers().contains_key(UPGRADE).then(|| hyper::upgrade::on(&mut request));
    let headers = request.headers_mut();
    strip(headers, client.is_some());
    PRIVATE_HEADERS.iter().for_each(|name| _ = headers.remove(*name));
    // The server in there may have a key of its own under that name.
    if key.is(text(headers, header::API_KEY)) {
        headers.remove(header::API_KEY);
    }
    let mask = sandbox.record().requested.network.as_ref().and_then(|it| it.mask_request_host.clone());
    let mask = mask.filter(|it| !it.is_empty()).map(|it| it.replace("${PORT}", &port.to_string()));
    if let Some(real) =
        mask.and_then(|it| HeaderValue::try_from(it).ok()).and_then(|it| headers.insert(HOST, it))
    {
        headers.insert("x-forwarded-host", real);
    }

    let mut response = sender.send_request(request).await.map_err(closed)?;
    let client = client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    strip(response.headers_mut(), client.is_some());
    *response.version_mut() = Version::HTTP_11;
    if let Some(client) = client {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Ok((client, server)) = tokio::try_join!(client, server) {
                let _ =
                    tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
            }
        });
    }
    Ok(response.map(Body::new))
}
