//! The files that a build's `COPY` steps take. Each upload is an image in the store, which is a cache for them.

use std::io::{self, Read};
use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Path;
use axum::http::header::HOST;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::put;
use axum::{Json, Router};
use futures_util::StreamExt;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;

use super::super::Server;
use super::super::reply::{Refusal, Reply, read_query};
use super::ServerState;
use super::catalog::Reference;
use crate::error::Result;
use crate::host::store::Store;
use crate::image::{Image, Images};
use crate::server::http::{Token, text};
use crate::sync::on_thread;

const VALID_SECONDS: i64 = 3600;

/// These take no API key.
pub fn routes() -> Router<Arc<Server>> {
    Router::new().route("/template-uploads/{template}/{hash}", put(receive))
}

/// The hash is the caller's word, so it counts for one template alone.
fn key(template_id: &str, hash: &str) -> String {
    json!(["upload", template_id, hash]).to_string()
}

pub(super) fn find(template_id: &str, hash: &str) -> Result<Option<Image>> {
    Images::open(&Store::locate()?)?.cached_step(&key(template_id, hash))
}

fn signature(server: &Server, template_id: &str, hash: &str, expires: i64) -> String {
    let secret = blake3::hash(server.templates.secret.as_bytes());
    blake3::keyed_hash(secret.as_bytes(), format!("{}{expires}", key(template_id, hash)).as_bytes())
        .to_string()
}

pub(super) async fn offer(
    server: ServerState,
    Path((template, hash)): Path<(String, String)>,
    headers: HeaderMap,
) -> Reply {
    let id = server.callers_template(&Reference::parse(&template))?.id.clone();
    if hash.len() != 64 || !hash.bytes().all(|it| it.is_ascii_hexdigit()) {
        return Err(Refusal::invalid("the files' hash is 64 hexadecimal digits"));
    }
    // The port takes plain HTTP too, and the caller knows best by which name it reaches that.
    let base =
        server.public_url.clone().unwrap_or(format!("http://{}", text(&headers, HOST).unwrap_or_default()));
    let expires = Timestamp::now().as_second() + VALID_SECONDS;
    let signature = signature(&server, &id, &hash, expires);
    let url = format!("{base}/template-uploads/{id}/{hash}?expires={expires}&signature={signature}");
    Ok((StatusCode::CREATED, Json(json!({"present": find(&id, &hash)?.is_some(), "url": url})))
        .into_response())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Proof {
    expires: i64,
    signature: String,
}

async fn receive(
    server: ServerState,
    Path((id, hash)): Path<(String, String)>,
    uri: Uri,
    body: Body,
) -> Reply<StatusCode> {
    let proof: Proof = read_query(&uri)?;
    let expected = Token::new(Some(&signature(&server, &id, &hash, proof.expires)));
    if !expected.is(Some(&proof.signature)) || proof.expires < Timestamp::now().as_second() {
        return Err(Refusal::new(
            StatusCode::FORBIDDEN,
            "that URL is not signed, or has expired; ask for a new one",
        ));
    }
    let size = HttpBody::size_hint(&body).exact();
    let size = size.ok_or_else(|| Refusal::new(StatusCode::LENGTH_REQUIRED, "send Content-Length"))?;
    if server.fleet.policy().limits.disk.is_some_and(|most| size > most) {
        return Err(Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "the upload is larger than the operator's --disk",
        ));
    }
    let (sender, pieces) = mpsc::channel(4);
    let unpack = on_thread(move || {
        let images = Images::open(&Store::locate()?)?;
        let mut tar = Received { pieces, current: Bytes::new(), left: size };
        let image = images.add_tar(&mut tar, size)?;
        // A tar file that is cut between two entries looks whole.
        io::copy(&mut tar, &mut io::sink()).map_err(crate::error::Error::invalid)?;
        images.cache_step(&key(&id, &hash), &image)
    });
    let forward = async move {
        let mut body = body.into_data_stream();
        while let Some(Ok(piece)) = body.next().await {
            if sender.send(piece).await.is_err() {
                break;
            }
        }
    };
    let (unpacked, ()) = tokio::join!(unpack, forward);
    Ok(unpacked.map(|()| StatusCode::OK)?)
}

/// A body, for a thread that blocks.
struct Received {
    pieces: mpsc::Receiver<Bytes>,
    current: Bytes,
    left: u64,
}

impl Read for Received {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() && self.left > 0 {
            self.current =
                self.pieces.blocking_recv().ok_or_else(|| io::Error::other("the upload was cut"))?;
            self.left = self.left.saturating_sub(self.current.len() as u64);
        }
        let piece = self.current.split_to(self.current.len().min(buffer.len()));
        buffer[..piece.len()].copy_from_slice(&piece);
        Ok(piece.len())
    }
}
