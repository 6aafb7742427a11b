//! envd's `/files`: downloads and uploads of any size, by token or by signed URL.
//!
//! In a container, a file that is uploaded as root still belongs to `user`. Downloads are not compressed.

use std::io;
use std::path::Path;
use std::sync::Arc;

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, Multipart, Request};
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::IntoResponse;
use base64::Engine;
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio_util::io::{ReaderStream, StreamReader};

use super::Server;
use super::filesystem::name_of;
use super::instance::Instance;
use super::reply::{Refusal, Reply, read_query, streamed_body};
use super::stored::StoredSandbox;
use super::user::User;
use crate::e2b_wire::filesystem::Written;
use crate::e2b_wire::header;
use crate::error::{Error, ErrorCode};
use crate::sandbox::files::records::Labels;
use crate::sandbox::files::streaming::FileApi;
use crate::server::http::{Token, text};

const PIECE_BYTES: usize = 64 << 10;
pub const PATH: &str = "/files";
const LABEL_PREFIX: &str = "x-metadata-";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Query {
    path: String,
    username: String,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

/// Acts on that one of the `candidates` which the request has a token or a signature for.
pub async fn serve(server: &Arc<Server>, candidates: &[Arc<StoredSandbox>], request: Request) -> Reply {
    let query: Query = read_query(request.uri())?;
    let operation = match *request.method() {
        Method::GET | Method::HEAD => "read",
        Method::POST => "write",
        _ => return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "files take GET and POST")),
    };
    let instance = server.wake(authorize(candidates, request.headers(), &query, operation)?).await?;
    let user = User::find(&instance, &query.username).await.map_err(|failure| {
        let status = StatusCode::from_u16(failure.code.http_status());
        Refusal::new(status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), failure.message)
    })?;
    let files = user.files(&instance)?;
    match operation {
        "read" => download(&files, &user.resolve(&query.path)).await,
        _ => upload(&instance, &files, &user, &query.path, request).await,
    }
}

fn authorize<'a>(
    candidates: &'a [Arc<StoredSandbox>],
    headers: &HeaderMap,
    query: &Query,
    operation: &str,
) -> Reply<&'a Arc<StoredSandbox>> {
    let refusal = |message| Refusal::new(StatusCode::UNAUTHORIZED, message);
    if text(headers, header::ACCESS_TOKEN).is_some() {
        let found = candidates.iter().find(|it| it.has_access_token(headers));
        return found.ok_or_else(|| refusal("that is not this sandbox's X-Access-Token"));
    }
    let given = query.signature.as_deref().ok_or_else(|| refusal("missing signature query parameter"))?;
    let (Query { path, username, .. }, expiry) = (query, query.signature_expiration);
    let signed = |sandbox: &&Arc<StoredSandbox>| {
        let expiry = expiry.map(|it| format!(":{it}")).unwrap_or_default();
        let digest = Sha256::digest(format!(
            "{path}:{operation}:{username}:{}{expiry}",
            sandbox.record().access_token
        ));
        let expected = format!("v1_{}", base64::engine::general_purpose::STANDARD_NO_PAD.encode(digest));
        Token::new(Some(&expected)).admits(Some(given))
    };
    match candidates.iter().find(signed) {
        Some(_) if expiry.is_some_and(|it| it < jiff::Timestamp::now().as_second()) => {
            Err(refusal("signature is already expired"))
        }
        found => found.ok_or_else(|| refusal("invalid signature, or its sandbox has ended")),
    }
}

async fn download(files: &FileApi, path: &Path) -> Reply {
    let mut reading = files.read(path).await?;
    // The status goes out first, and a small file can then have its length too.
    let mut start = Vec::new();
    let body = loop {
        match reading.next().await? {
            None => break Body::from(start),
            Some(bytes) => start.extend(bytes),
        }
        if start.len() > PIECE_BYTES {
            break streamed_body(async move |sink| {
                sink.send(start).await;
                while let Some(bytes) = reading.next().await? {
                    sink.send(bytes).await;
                }
                Ok(())
            });
        }
    };
    // A browser must never run a sandbox's file as a page of this server.
    Ok(([(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], body)
        .into_response())
}

async fn upload(instance: &Instance, files: &FileApi, user: &User, path: &str, request: Request) -> Reply {
    let labels = labels(request.headers())?;
    let request = decompressed(request)?;
    if !text(request.headers(), CONTENT_TYPE).is_some_and(|it| it.starts_with("multipart/")) {
        if path.is_empty() {
            return Err(Refusal::invalid("`path` is required, unless the body is multipart"));
        }
        let written =
            save(instance, files, &user.resolve(path), &labels, request.into_body().into_data_stream())
                .await?;
        return Ok(Json([written]).into_response());
    }
    let mut parts =
        Multipart::from_request(request, &()).await.map_err(|it| Refusal::invalid(it.body_text()))?;
    let mut written = Vec::new();
    while let Some(part) = parts.next_field().await.map_err(|it| Refusal::invalid(it.body_text()))? {
        let name = match (part.name(), path, part.file_name()) {
            (Some("file"), "", Some(name)) if !name.is_empty() => name,
            (Some("file"), "", _) => return Err(Refusal::invalid("a file needs a name, or `path`")),
            (Some("file"), ..) if written.is_empty() => path,
            (Some("file"), ..) => return Err(Refusal::invalid("with `path`, upload one file only")),
            _ => continue,
        };
        written.push(save(instance, files, &user.resolve(name), &labels, part).await?);
    }
    Ok(Json(written).into_response())
}

fn labels(headers: &HeaderMap) -> Reply<Labels> {
    let found =
        headers.iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix(LABEL_PREFIX)?, value)));
    let labels: Labels =
        found.map(|(key, it)| (key.into(), String::from_utf8_lossy(it.as_bytes()).into())).collect();
    // About what a file system keeps beside one file.
    let size: usize = labels.iter().map(|(key, value)| key.len() + value.len()).sum();
    if size > 4096 || labels.iter().any(|(key, _)| key.is_empty() || key.len() > 246) {
        return Err(Refusal::invalid("a file's metadata is at most 4096 bytes, and a key is 1 to 246"));
    }
    Ok(labels)
}

fn decompressed(request: Request) -> Reply<Request> {
    match text(request.headers(), CONTENT_ENCODING).map(str::to_ascii_lowercase).as_deref() {
        None | Some("identity") => Ok(request),
        Some("gzip") => Ok(request.map(|body| {
            let mut decoder =
                GzipDecoder::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
            decoder.multiple_members(true);
            // A little input can be much output, and the multipart parser takes all that is ready.
            Body::from_stream(ReaderStream::with_capacity(decoder, PIECE_BYTES).then(async |piece| {
                tokio::task::yield_now().await;
                piece
            }))
        })),
        Some(other) => Err(Refusal::invalid(format!("the encoding {other:.32} is not supported; gzip is"))),
    }
}

async fn save<E: std::fmt::Display>(
    instance: &Instance,
    files: &FileApi,
    path: &Path,
    labels: &Labels,
    mut pieces: impl Stream<Item = Result<Bytes, E>> + Unpin,
) -> Reply<Written> {
    let refusal = |error: Error| match error.code() {
        ErrorCode::LimitReached => Refusal::new(StatusCode::INSUFFICIENT_STORAGE, error),
        _ => error.into(),
    };
    let mut upload = files.write(path, labels.clone()).await?;
    while let Some(piece) = pieces.next().await {
        let piece =
            piece.map_err(|error| Refusal::invalid(format!("the upload is cut or damaged: {error}")))?;
        upload.write(&piece).await.map_err(refusal)?;
    }
    instance.uploads.finish(upload, path).await.map_err(refusal)?;
    let (name, metadata) = (name_of(path), labels.iter().cloned().collect());
    Ok(Written { name, path: path.to_string_lossy().into(), r#type: "file".into(), metadata })
}
