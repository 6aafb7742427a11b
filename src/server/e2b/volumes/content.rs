//! The routes for a volume's files. They take the volume's own token, and not the API key.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures_util::StreamExt;
use serde::Deserialize;

use super::super::Server;
use super::super::reply::{Refusal, read_json, read_query, streamed_body};
use super::tree::{Attributes, Entry, MAX_LISTED, Tree};
use crate::error::{Error, describe};
use crate::host::reserve::DiskMeter;
use crate::policy::paths::normalize;
use crate::policy::units::show_size;
use crate::server::http::{Token, bearer};
use crate::sync::on_thread;

const PIECE_BYTES: u64 = 256 << 10;
const MAX_DEPTH: u32 = 10;
const MAX_PATH_BYTES: usize = 4095;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/volumecontent/{id}/dir", get(list).post(make_directory))
        .route("/volumecontent/{id}/file", get(download).put(upload))
        .route("/volumecontent/{id}/path", get(describe_path).patch(update).delete(remove))
}

/// Unlike the other routes', these errors have a word for their `code`.
struct Failure(Refusal);

type Reply<T> = Result<T, Failure>;

impl<E: Into<Refusal>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let code = self.0.status.canonical_reason().unwrap_or_default().to_lowercase().replace(' ', "_");
        self.0.with("code", code).into_response()
    }
}

#[derive(Deserialize)]
struct Query {
    path: String,
    depth: Option<u32>,
    #[serde(default)]
    force: bool,
}

/// What a request is about, once its token has been checked.
struct Target {
    tree: Arc<Tree>,
    path: PathBuf,
    query: Query,
    attributes: Attributes,
    disk_limit: Option<u64>,
}

impl FromRequestParts<Arc<Server>> for Target {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Reply<Self> {
        let id = axum::extract::Path::<String>::from_request_parts(parts, server).await;
        let volume = server.local_volumes()?.find(&id.map(|it| it.0).unwrap_or_default());
        // Without a token, nobody learns which volumes there are.
        let Some(volume) =
            volume.ok().filter(|it| Token::new(Some(&it.token)).admits(bearer(&parts.headers)))
        else {
            let advice =
                "no volume has that id and token; send `Authorization: Bearer TOKEN`, with the volume's own";
            return Err(Refusal::new(StatusCode::UNAUTHORIZED, advice).into());
        };
        let (query, attributes): (Query, _) = (read_query(&parts.uri)?, checked(read_query(&parts.uri)?)?);
        if query.path.len() > MAX_PATH_BYTES || query.path.contains('\0') {
            return Err(
                Refusal::invalid(format!("`path` has at most {MAX_PATH_BYTES} bytes, and no NUL")).into()
            );
        }
        let (path, disk_limit) =
            (normalize(&Path::new("/").join(&query.path)), server.fleet.policy().limits.disk);
        let server = server.clone();
        let tree = on_thread(move || server.volumes.tree(&volume.id)).await?.into();
        Ok(Self { tree, path, query, attributes, disk_limit })
    }
}

impl Target {
    /// Does work that may block.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Tree, &Path) -> io::Result<T> + Send + 'static,
    ) -> Reply<T> {
        let (tree, path) = (self.tree.clone(), self.path.clone());
        on_thread(move || Ok(work(&tree, &path))).await?.map_err(|error| refusal(&self.path, &error).into())
    }
}

fn checked(attributes: Attributes) -> Reply<Attributes> {
    match attributes.mode {
        Some(mode) if mode & !0o1777 != 0 => Err(Refusal::invalid(format!(
            "`mode` is {mode:#o}; give permissions such as 0o644, with no set-id bit"
        ))
        .into()),
        _ => Ok(attributes),
    }
}

fn refusal(path: &Path, error: &io::Error) -> Refusal {
    let (status, cause) = match error.raw_os_error().unwrap_or_default() {
        libc::ENOENT => (StatusCode::NOT_FOUND, describe(error)),
        libc::EEXIST => (StatusCode::CONFLICT, "it exists; `force` allows that".into()),
        libc::EINVAL => (StatusCode::BAD_REQUEST, "it is not a regular file".into()),
        libc::E2BIG => {
            (StatusCode::PAYLOAD_TOO_LARGE, format!("it has over {MAX_LISTED} entries; list less deep"))
        }
        libc::ENOTDIR | libc::EISDIR | libc::ELOOP | libc::ENAMETOOLONG => {
            (StatusCode::BAD_REQUEST, describe(error))
        }
        libc::EACCES | libc::EPERM => (StatusCode::FORBIDDEN, describe(error)),
        libc::ENOSPC | libc::EDQUOT => {
            (StatusCode::INSUFFICIENT_STORAGE, "the host's disk is nearly full".into())
        }
        _ => (StatusCode::INTERNAL_SERVER_ERROR, describe(error)),
    };
    Refusal::new(status, format!("{:.200}: {cause}", path.to_string_lossy()))
}

async fn list(target: Target) -> Reply<Json<Vec<Entry>>> {
    let depth = target.query.depth.unwrap_or(1);
    if depth > MAX_DEPTH {
        return Err(Refusal::invalid(format!("`depth` is at most {MAX_DEPTH}")).into());
    }
    target.with(move |tree, path| tree.list(path, depth)).await.map(Json)
}

async fn make_directory(target: Target) -> Reply<(StatusCode, Json<Entry>)> {
    let (attributes, force) = (target.attributes, target.query.force);
    let entry = target.with(move |tree, path| tree.make_directory(path, attributes, force)).await?;
    Ok((StatusCode::CREATED, Json(entry)))
}

async fn describe_path(target: Target) -> Reply<Json<Entry>> {
    // Nothing is below a file, and the SDKs' `exists` takes only a 404 for no.
    let absent = |error: io::Error| match error.kind() {
        io::ErrorKind::NotADirectory => rustix::io::Errno::NOENT.into(),
        _ => error,
    };
    target.with(move |tree, path| tree.describe(path).map_err(absent)).await.map(Json)
}

async fn update(target: Target, body: Body) -> Reply<Json<Entry>> {
    let attributes = checked(read_json(body).await?)?;
    target.with(move |tree, path| tree.update(path, attributes)).await.map(Json)
}

async fn remove(target: Target) -> Reply<StatusCode> {
    if target.path.parent().is_none() {
        return Err(Refusal::invalid("a volume's root cannot be removed; destroy the volume").into());
    }
    target.with(Tree::remove).await.map(|()| StatusCode::NO_CONTENT)
}

async fn download(target: Target) -> Reply<Response> {
    let file = Arc::new(target.with(Tree::read).await?);
    let body = streamed_body(async move |sink| {
        loop {
            let (file, mut piece) = (file.clone(), Vec::with_capacity(PIECE_BYTES as usize));
            let read = move || {
                let outcome = (&*file).take(PIECE_BYTES).read_to_end(&mut piece);
                outcome.map(|_| piece).map_err(|error| Error::io("read the file", error))
            };
            match on_thread(read).await? {
                piece if piece.is_empty() => return Ok(()),
                piece => sink.send(piece).await,
            }
        }
    });
    // A browser must never run a sandbox's file as a page of this server.
    Ok(([(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], body)
        .into_response())
}

async fn upload(target: Target, body: Body) -> Reply<(StatusCode, Json<Entry>)> {
    let (attributes, force) = (target.attributes, target.query.force);
    let upload = Arc::new(target.with(move |tree, path| tree.begin_upload(path, force)).await?);
    let (mut pieces, meter, mut size) = (body.into_data_stream(), Arc::new(DiskMeter::default()), 0);
    while let Some(piece) = pieces.next().await {
        let piece =
            piece.map_err(|error| Refusal::invalid(format!("the upload is cut or damaged: {error}")))?;
        size += piece.len() as u64;
        if let Some(limit) = target.disk_limit.filter(|limit| size > *limit) {
            let message = format!("the file is larger than the operator's --disk of {}", show_size(limit));
            return Err(Refusal::new(StatusCode::INSUFFICIENT_STORAGE, message).into());
        }
        let (upload, meter) = (upload.clone(), meter.clone());
        target.with(move |_, _| meter.watch(&upload.file).write_all(&piece)).await?;
    }
    let entry = target.with(move |tree, path| tree.finish_upload(&upload, path, attributes, force)).await?;
    Ok((StatusCode::CREATED, Json(entry)))
}
