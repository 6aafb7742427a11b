//! The list of sandboxes, with its filters and pages.

use std::sync::Arc;

use axum::Json;
use axum::http::Uri;
use axum::response::{AppendHeaders, IntoResponse};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;

use super::reply::{Refusal, Reply, read_query};
use super::stored::StoredSandbox;
use crate::e2b_wire::header;

const PAGE: usize = 100;

/// A page's token is the key of its last sandbox, so it stays valid after that sandbox has ended.
fn sort_key(sandbox: &StoredSandbox) -> String {
    format!("{:020}{}", sandbox.record().started.as_nanosecond(), sandbox.id)
}

/// The filter is a query within the query, whose names and values were encoded once more.
fn metadata(filter: &str) -> Reply<Vec<(String, String)>> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pair = |pair: &str| {
        let (name, value) =
            pair.split_once('=').ok_or_else(|| Refusal::invalid("`metadata` is NAME=VALUE&..."))?;
        Ok([name, value].map(|it| decode(&decode(&it.replace('+', " ")))).into())
    };
    filter.split('&').filter(|it| !it.is_empty()).map(pair).collect()
}

/// The route without a version has no pages, and leaves out paused sandboxes.
pub fn list(mut all: Vec<Arc<StoredSandbox>>, uri: &Uri, is_v2: bool) -> Reply {
    let (mut limit, mut states) = if is_v2 { (PAGE, Vec::new()) } else { (usize::MAX, vec!["running"]) };
    let (query, mut oldest_first, mut token) = (read_query::<Vec<(String, String)>>(uri)?, false, None);
    for (name, value) in &query {
        let invalid = |expected| Refusal::invalid(format!("`{name}` must be {expected}"));
        match name.as_str() {
            "metadata" => {
                let wanted = metadata(value)?;
                all.retain(|it| {
                    wanted.iter().all(|(name, value)| it.record().requested.metadata.get(name) == Some(value))
                });
            }
            "template" => all.retain(|it| {
                let record = it.record();
                let (id, name) = record.template();
                [Some(id), name, Some(record.requested.template_id.as_str())].contains(&Some(value.as_str()))
            }),
            "startedAfter" => {
                let time: Timestamp =
                    value.parse().map_err(|_| invalid("a time such as 2030-01-31T12:00:00Z"))?;
                all.retain(|it| it.record().started >= time);
            }
            "state" if value.split(',').all(|it| it == "running" || it == "paused") => {
                states.extend(value.split(','))
            }
            "state" => return Err(invalid("running or paused")),
            "order" if value == "asc" || value == "desc" => oldest_first = value == "asc",
            "order" => return Err(invalid("asc or desc")),
            "limit" => limit = value.parse().ok().filter(|it| *it > 0).ok_or_else(|| invalid("1 or more"))?,
            "nextToken" if value.get(..20).is_some_and(|it| it.parse::<u64>().is_ok()) => token = Some(value),
            "nextToken" => return Err(invalid("the X-Next-Token of an earlier page")),
            _ => {}
        }
    }
    all.retain(|it| states.is_empty() || states.contains(&it.state()));
    all.retain(|it| {
        token.is_none_or(|token| if oldest_first { sort_key(it) > *token } else { sort_key(it) < *token })
    });
    all.sort_by_cached_key(|it| sort_key(it));
    if !oldest_first {
        all.reverse();
    }
    let next = (all.len() > limit).then(|| (header::NEXT_TOKEN, sort_key(&all[limit - 1])));
    let page = Vec::from_iter(all.iter().take(limit).map(|it| it.detail(None)));
    Ok((AppendHeaders(next), Json(page)).into_response())
}
