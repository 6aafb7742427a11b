//! E2B's stored secrets, which callers name in their sandboxes' rules. No route returns a value.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri};
use axum::response::{AppendHeaders, IntoResponse};
use axum::routing::get;
use axum::{Json, Router};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Server;
use super::reply::{Refusal, Reply, read_json, read_query};
use super::state::{Kind, StateDirectory};
use crate::e2b_wire::control::{NewSecret, Secret};
use crate::e2b_wire::header;
use crate::host::random_hex;
use crate::server::http::text;
use crate::sync::lock;

/// What follows these, up to a `}`, is a secret's name, or random.
pub const BY_NAME: &str = "${e2b.secrets.";
pub const RANDOMIZED: &str = "${e2b.secrets.v2.";
const ID_PREFIX: &str = "sec_";
const MAX_SECRETS: usize = 1024;
const MAX_NAME_BYTES: usize = 128;
const MAX_VALUE_BYTES: usize = 16 << 10;
const REMEMBERED_VALUES: usize = 4;
const PAGE: usize = 100;

/// By name. Clones share the secrets.
#[derive(Clone)]
pub struct Store(Arc<Mutex<BTreeMap<String, Stored>>>);

/// Its fields are a part of the stored format.
#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    shown: Secret,
    /// The newest first. A server may still echo the earlier ones.
    values: Vec<String>,
    /// The `Idempotency-Key` that it was made with, and the answer to that request.
    creation: Option<(String, Secret)>,
}

impl Store {
    pub fn open(state: &StateDirectory) -> Self {
        let named = state.read_all::<Stored>(Kind::Secrets).map(|it| (it.shown.name.clone(), it));
        Self(Arc::new(Mutex::new(named.collect())))
    }

    /// The current value first. Empty if there is no such secret.
    pub fn values_of(&self, placeholder: &str) -> Vec<String> {
        let (secrets, wanted) = (lock(&self.0), Some(placeholder.to_lowercase()));
        secrets
            .values()
            .find(|it| it.shown.placeholder == wanted)
            .map(|it| it.values.clone())
            .unwrap_or_default()
    }

    fn with<T>(&self, id_or_name: &str, work: impl FnOnce(&mut Stored) -> T) -> Reply<T> {
        let (mut secrets, wanted) = (lock(&self.0), id_or_name.to_lowercase());
        let found = secrets.values_mut().find(|it| it.shown.secret_id == wanted || it.shown.name == wanted);
        let missing =
            || Refusal::new(StatusCode::NOT_FOUND, format!("the secret {id_or_name:.128} was not found"));
        found.map(work).ok_or_else(missing)
    }
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/secrets", get(list).post(create))
        .route("/secrets/{secret}", get(detail).post(update).delete(delete))
}

async fn create(server: State<Arc<Server>>, headers: HeaderMap, body: Body) -> Reply {
    let new: NewSecret = read_json(body).await?;
    check(&new)?;
    let (name, is_randomized) = (checked_name(&new.name)?, new.randomized_placeholder == Some(true));
    let placeholder = match is_randomized {
        true => format!("{RANDOMIZED}{}}}", random_hex(16)?),
        false => format!("{BY_NAME}{name}}}"),
    };
    let created_at = now();
    let shown = Secret {
        secret_id: format!("{ID_PREFIX}{}", random_hex(12)?),
        name: name.clone(),
        current_version: 1,
        metadata: new.metadata.unwrap_or_default(),
        updated_at: created_at.clone(),
        created_at,
        randomized_placeholder: is_randomized,
        placeholder: Some(placeholder),
    };
    let (key, mut secrets) = (text(&headers, header::IDEMPOTENCY_KEY), lock(&server.secrets.0));
    let earlier = secrets.values().filter_map(|it| it.creation.as_ref()).find(|it| Some(&*it.0) == key);
    if let Some((_, first)) = earlier {
        // As at E2B, the value is not compared.
        if (&first.name, &first.metadata, first.randomized_placeholder)
            != (&name, &shown.metadata, is_randomized)
        {
            return Err(Refusal::idempotency_mismatch());
        }
        return Ok((StatusCode::CREATED, Json(first)).into_response());
    }
    if secrets.contains_key(&name) {
        return Err(Refusal::new(StatusCode::CONFLICT, format!("the secret {name} exists; update it")));
    }
    if secrets.len() >= MAX_SECRETS {
        // The SDKs would try a 429 again.
        return Err(Refusal::invalid(format!("a server keeps at most {MAX_SECRETS} secrets; delete one")));
    }
    let creation = key.map(|key| (key.into(), shown.clone()));
    let stored = Stored { shown: shown.clone(), values: vec![new.value], creation };
    server.state.write(Kind::Secrets, &shown.secret_id, &stored)?;
    secrets.insert(name, stored);
    Ok((StatusCode::CREATED, Json(shown)).into_response())
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Query {
    limit: Option<std::num::NonZeroUsize>,
    next_token: Option<String>,
    include_placeholder: Option<bool>,
}

/// In the order of the ids, one of which is a page's token.
async fn list(server: State<Arc<Server>>, uri: Uri) -> Reply {
    let Query { limit, next_token, .. } = read_query(&uri)?;
    let limit = limit.map_or(PAGE, |it| it.get());
    let mut page = Vec::from_iter(lock(&server.secrets.0).values().map(|it| it.shown.clone()));
    page.retain(|it| next_token.as_ref().is_none_or(|token| it.secret_id > *token));
    page.sort_by(|one, other| one.secret_id.cmp(&other.secret_id));
    let next = (page.len() > limit).then(|| (header::NEXT_TOKEN, page[limit - 1].secret_id.clone()));
    page.truncate(limit);
    Ok((AppendHeaders(next), Json(page)).into_response())
}

async fn detail(server: State<Arc<Server>>, Path(secret): Path<String>, uri: Uri) -> Reply<Json<Secret>> {
    let Query { include_placeholder, .. } = read_query(&uri)?;
    let mut shown = server.secrets.with(&secret, |it| it.shown.clone())?;
    shown.placeholder.take_if(|_| include_placeholder == Some(false));
    Ok(Json(shown))
}

async fn update(server: State<Arc<Server>>, Path(secret): Path<String>, body: Body) -> Reply<Json<Secret>> {
    let new: NewSecret = read_json(body).await?;
    check(&new)?;
    server.secrets.with(&secret, |stored| {
        let mut updated = stored.clone();
        let Stored { shown, values, .. } = &mut updated;
        values.truncate(REMEMBERED_VALUES - 1);
        values.insert(0, new.value);
        shown.updated_at = now();
        shown.current_version += 1;
        new.metadata.into_iter().for_each(|metadata| shown.metadata = metadata);
        server.state.write(Kind::Secrets, &updated.shown.secret_id, &updated)?;
        *stored = updated;
        Ok(Json(Secret { placeholder: None, ..stored.shown.clone() }))
    })?
}

async fn delete(server: State<Arc<Server>>, Path(secret): Path<String>) -> Reply<StatusCode> {
    let Secret { secret_id, name, .. } = server.secrets.with(&secret, |it| it.shown.clone())?;
    server.state.remove(Kind::Secrets, &secret_id)?;
    lock(&server.secrets.0).remove(&name);
    Ok(StatusCode::NO_CONTENT)
}

fn now() -> String {
    format!("{:.6}", Timestamp::now())
}

fn checked_name(name: &str) -> Reply<String> {
    let name = name.to_lowercase();
    let is_reserved = name.starts_with(ID_PREFIX) || format!("{BY_NAME}{name}").starts_with(RANDOMIZED);
    let breaks_placeholder = name.contains(|it: char| it.is_control() || it == '{' || it == '}');
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || is_reserved || breaks_placeholder {
        return Err(Refusal::invalid(format!(
            "a secret's `name` has 1 to {MAX_NAME_BYTES} bytes, no braces or control characters, and does not start \
             with `sec_` or `v2.`"
        )));
    }
    Ok(name)
}

fn check(new: &NewSecret) -> Reply<()> {
    if !(1..=MAX_VALUE_BYTES).contains(&new.value.len()) || HeaderValue::from_str(&new.value).is_err() {
        return Err(Refusal::invalid(format!(
            "a secret's `value` goes into a header, so it has 1 to {MAX_VALUE_BYTES} bytes and no line breaks"
        )));
    }
    let sizes = Vec::from_iter(new.metadata.iter().flatten().map(|(key, value)| (key.len(), value.len())));
    let total: usize = sizes.iter().map(|(key, value)| key + value).sum();
    if sizes.len() > 32 || total > 8192 || sizes.iter().any(|(key, value)| *key > 128 || *value > 1024) {
        return Err(Refusal::invalid(
            "`metadata` has at most 32 entries, with keys of 128 bytes, values of 1024, and 8192 in all",
        ));
    }
    Ok(())
}
