//! A client of E2B's API: the few calls that we make, retried as its SDK retries them.

use std::time::Duration;

use reqwest::{Client, Method, RequestBuilder, Response, StatusCode};
use serde::Serialize;

use crate::e2b_wire::control::{Change, Detail, NewSandbox, Sandbox};
use crate::e2b_wire::{ENVD_PORT, header};
use crate::error::{Error, ErrorCode, Result, root_cause};
use crate::host::enable_tls;
use crate::host::reply::body_within;
use crate::plan::USER;
use crate::policy::Credentials;

const OWN_DOMAIN: &str = "e2b.app";
/// Under these, one host name serves all sandboxes.
const SHARED_HOST_DOMAINS: [&str; 4] = [OWN_DOMAIN, "e2b.dev", "e2b.pro", "e2b-staging.dev"];
const RETRIES: u32 = 3;
const MAX_BODY_BYTES: usize = 1 << 20;
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Where the API is, from the variables that the SDKs read.
#[derive(Clone)]
pub(super) struct Address {
    key: Option<String>,
    domain: String,
    pub api: String,
    sandboxes: Option<String>,
}

impl Address {
    pub fn of(credentials: &Credentials) -> Self {
        let url = |name| credentials.get(name).map(|url| url.trim_end_matches('/').to_owned());
        let domain = credentials.get("E2B_DOMAIN").unwrap_or(OWN_DOMAIN.into());
        let api = url("E2B_API_URL").unwrap_or_else(|| format!("https://api.{domain}"));
        let key = credentials.get("E2B_API_KEY").map(|key| key.trim().to_owned());
        Self { key, domain, api, sandboxes: url("E2B_SANDBOX_URL") }
    }

    pub fn is_e2b_itself(&self) -> bool {
        self.sandboxes.is_none()
            && [OWN_DOMAIN, "e2b.dev"].iter().any(|own| self.api == format!("https://api.{own}"))
    }

    pub fn key(&self) -> Result<&str> {
        if self.key.as_ref().is_some_and(|key| key.is_empty() || !key.bytes().all(|it| it.is_ascii_graphic()))
        {
            return Err(Error::invalid("E2B_API_KEY must be ASCII without spaces; copy the key again"));
        }
        self.key.as_deref().ok_or_else(|| Error::invalid("E2B_API_KEY is not set; set it to a key from E2B, or to the one that `tideyard serve` prints"))
    }
}

#[derive(Clone)]
pub(super) struct Api {
    client: Client,
    pub address: Address,
}

impl Api {
    pub fn new(address: Address) -> Result<Self> {
        address.key()?;
        enable_tls();
        let builder = Client::builder().user_agent(concat!("tideyard/", env!("CARGO_PKG_VERSION")));
        // A redirect would carry the key to wherever it led.
        let builder =
            builder.redirect(reqwest::redirect::Policy::none()).connect_timeout(Duration::from_secs(20));
        let client = builder.build().map_err(|error| unreachable(&address.api, error))?;
        Ok(Self { client, address })
    }

    fn control(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        let request = self.client.request(method, format!("{}{path}", self.address.api));
        Ok(request.header(header::API_KEY, self.address.key()?).timeout(REQUEST_TIMEOUT))
    }

    /// A request to a sandbox's agent.
    pub fn agent(&self, sandbox: &Sandbox, path: &str) -> RequestBuilder {
        let (id, domain) = (&sandbox.sandbox_id, sandbox.domain.as_ref().unwrap_or(&self.address.domain));
        let base = match &self.address.sandboxes {
            Some(url) => url.clone(),
            None if SHARED_HOST_DOMAINS.contains(&domain.as_str()) => format!("https://sandbox.{domain}"),
            None => format!("https://{ENVD_PORT}-{id}.{domain}"),
        };
        let request = self
            .client
            .post(base + path)
            .header(header::SANDBOX_ID, id)
            .header(header::SANDBOX_PORT, ENVD_PORT);
        sandbox
            .envd_access_token
            .iter()
            .fold(request, |request, token| request.header(header::ACCESS_TOKEN, token))
    }

    pub async fn create(&self, wanted: &NewSandbox, key: &str) -> Result<Sandbox> {
        let request =
            json(self.control(Method::POST, "/v2/sandboxes")?, wanted).header(header::IDEMPOTENCY_KEY, key);
        let attempt = format!("make a sandbox from the template `{}`", wanted.template_id);
        let body = body(checked(&attempt, retried(request).await).await?).await;
        let is_usable = |it: &Sandbox| {
            !it.sandbox_id.is_empty()
                && it.sandbox_id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        serde_json::from_slice(&body).ok().filter(is_usable).ok_or_else(|| self.malformed_answer())
    }

    pub async fn detail(&self, id: &str) -> Result<Detail> {
        let request = self.control(Method::GET, &format!("/sandboxes/{id}"))?;
        let body = body(checked("look up the sandbox", retried(request).await).await?).await;
        serde_json::from_slice(&body).map_err(|_| self.malformed_answer())
    }

    fn malformed_answer(&self) -> Error {
        ErrorCode::BackendUnavailable
            .because(format!("{} did not answer as E2B's API does", self.address.api))
            .advise("check E2B_API_URL")
    }

    pub async fn set_timeout(&self, id: &str, seconds: u32) -> Result<()> {
        let request = self.control(Method::POST, &format!("/sandboxes/{id}/timeout"))?;
        let change = Change { timeout: Some(seconds), ..Change::default() };
        checked("renew the sandbox", retried(json(request, &change)).await).await.map(drop)
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        match retried(self.control(Method::DELETE, &format!("/sandboxes/{id}"))?).await {
            Ok(response) if response.status() == StatusCode::NOT_FOUND => Ok(()),
            other => checked("delete the sandbox", other).await.map(drop),
        }
    }
}

pub(super) fn json(request: RequestBuilder, value: &impl Serialize) -> RequestBuilder {
    request.header("content-type", "application/json").body(serde_json::to_vec(value).unwrap_or_default())
}

/// Only for a request that does no harm if it is carried out twice.
pub(super) async fn retried(request: RequestBuilder) -> reqwest::Result<Response> {
    for attempt in 0..RETRIES {
        let Some(copy) = request.try_clone() else { break };
        let asked = match copy.send().await {
            Ok(response) if !wants_retry(&response) => return Ok(response),
            Ok(response) => retry_after(&response),
            Err(error) if error.is_builder() => return Err(error),
            Err(_) => None,
        };
        tokio::time::sleep(asked.unwrap_or_else(|| backoff(attempt))).await;
    }
    request.send().await
}

fn wants_retry(response: &Response) -> bool {
    match response.headers().get("should-retry") {
        Some(verdict) => verdict.as_bytes().trim_ascii().eq_ignore_ascii_case(b"true"),
        None => matches!(response.status().as_u16(), 429 | 502..=504),
    }
}

pub(super) fn retry_after(response: &Response) -> Option<Duration> {
    let seconds: u64 = response.headers().get("retry-after")?.to_str().ok()?.trim().parse().ok()?;
    (seconds <= 60).then(|| Duration::from_secs(seconds))
}

pub(super) fn backoff(attempt: u32) -> Duration {
    let jitter = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_micros() % 50;
    Duration::from_millis(u64::from(50 + jitter) << attempt.min(6))
}

/// Empty if it breaks off, or is past the limit.
pub(super) async fn body(response: Response) -> Vec<u8> {
    body_within(response, MAX_BODY_BYTES).await.ok().flatten().unwrap_or_default()
}

/// `attempt` completes "cannot ...".
pub(super) async fn checked(attempt: &str, outcome: reqwest::Result<Response>) -> Result<Response> {
    let response = outcome.map_err(|error| {
        unreachable(&error.url().map(|url| url.origin().ascii_serialization()).unwrap_or_default(), error)
    })?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let bytes = body(response).await;
    let said = serde_json::from_slice::<serde_json::Value>(&bytes)
        .ok()
        .and_then(|it| Some(it["message"].as_str()?.to_owned()));
    let said = said.unwrap_or_else(|| String::from_utf8_lossy(&bytes).trim().into());
    let failed = |code: ErrorCode| {
        code.because(format!("E2B cannot {attempt}: {said:.500} (status {})", status.as_u16()))
    };
    Err(match status.as_u16() {
        502 if said.contains("was not found") => ErrorCode::SandboxNotRunning
            .because("E2B no longer has it: it was killed there, or its time ran out"),
        400 => failed(ErrorCode::InvalidArgument),
        401 if said.contains(&format!("'{USER}'")) => failed(ErrorCode::PermissionDenied)
            .advise(format!("the template needs an account named `{USER}`, which commands run as")),
        401 => failed(ErrorCode::PermissionDenied).advise("check E2B_API_KEY"),
        403 => failed(ErrorCode::PermissionDenied),
        404 => failed(ErrorCode::NotFound).advise("check --image, which names the template, and E2B_API_URL"),
        429 => failed(ErrorCode::LimitReached).advise("end some sandboxes, or try again later"),
        _ => failed(ErrorCode::BackendUnavailable),
    })
}

fn unreachable(place: &str, error: reqwest::Error) -> Error {
    ErrorCode::BackendUnavailable
        .because(format!("cannot reach E2B at {place}: {}", root_cause(&error)))
        .caused_by(error.without_url())
        .advise("check the network, E2B_API_URL, E2B_SANDBOX_URL and E2B_DOMAIN")
}
