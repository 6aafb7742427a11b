//! Answers a request that repeats an earlier one's `Idempotency-Key` as that was answered.
//!
//! This is for builds, tags, snapshots and forks. A creation's key is stored with its sandbox.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{Request, State};
use axum::http::response::Parts;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use tokio::sync::OnceCell;

use super::Server;
use super::reply::{MAX_JSON_BYTES, Refusal, Reply};
use crate::e2b_wire::header;
use crate::server::http::text;
use crate::sync::lock;

/// The SDKs repeat a request within seconds.
const KEPT: usize = 4096;

/// With the digest of the request.
type Answer = Arc<OnceCell<(blake3::Hash, Parts, Bytes)>>;

/// By the digest of the key and the path, oldest first.
#[derive(Default)]
pub struct Answers(Mutex<VecDeque<(blake3::Hash, Answer)>>);

impl Answers {
    fn of(&self, key: blake3::Hash) -> Answer {
        let mut all = lock(&self.0);
        if let Some((_, answer)) = all.iter().find(|it| it.0 == key) {
            return answer.clone();
        }
        if all.len() == KEPT {
            all.pop_front();
        }
        let answer = Answer::default();
        all.push_back((key, answer.clone()));
        answer
    }
}

pub async fn answer_once(State(server): State<Arc<Server>>, request: Request, next: Next) -> Reply {
    let path = request.uri().path();
    let is_ours = path.contains("/templates") || path.ends_with("/snapshots") || path.ends_with("/fork");
    let key = text(request.headers(), header::IDEMPOTENCY_KEY)
        .filter(|_| is_ours && request.method() == Method::POST);
    let Some(key) = key.map(|key| blake3::hash(format!("{path} {key}").as_bytes())) else {
        return Ok(next.run(request).await);
    };
    let (head, body) = request.into_parts();
    let body = to_bytes(body, MAX_JSON_BYTES).await.map_err(|_| {
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "the body was cut, or is larger than 64 MiB")
    })?;
    let (digest, answer) = (blake3::hash(&body), server.answers.of(key));
    // A failure is not kept, so that the request can be tried again.
    let perform = move || async move {
        let (head, body) = next.run(Request::from_parts(head, body.into())).await.into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
        if head.status.is_success() { Ok((digest, head, body)) } else { Err((head, body)) }
    };
    match answer.get_or_try_init(perform).await {
        Ok((first, ..)) if *first != digest => Err(Refusal::idempotency_mismatch()),
        Ok((_, head, body)) => Ok(Response::from_parts(head.clone(), Body::from(body.clone()))),
        Err((head, body)) => Ok(Response::from_parts(head, Body::from(body))),
    }
}
