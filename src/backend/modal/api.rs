//! A client of Modal's control plane.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use prost::Message;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::{Code, Status};

use super::account::Account;
use super::channel::{Channel, ServerUrl};
use super::messages::{AppGetOrCreateRequest, AuthTokenGetRequest, Method, ObjectCreationType, control};
use super::retry::Tries;
use crate::error::{Error, ErrorCode, Result};
use crate::sync::lock;

/// We speak as this release of the Python SDK does, and the service goes by that.
const CLIENT_VERSION: &str = "1.7.1";
const CLIENT_TYPE: &str = "1";
/// Far less than a token lasts. Its own `exp` would have to be read on our clock, which may be wrong.
const TOKEN_AGE: Duration = Duration::from_secs(60);
/// No round of the servers begins after this. Behind a firewall that drops packets, each takes long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Clone)]
pub(super) struct Api {
    pub account: Arc<Account>,
    pub server: ServerUrl,
    pub channel: Channel,
    token: Arc<Mutex<Option<(Instant, String)>>>,
}

impl Api {
    pub async fn connect(account: Arc<Account>) -> Result<Self> {
        let (mut tries, started) = (Tries::new(), Instant::now());
        loop {
            let mut causes = Vec::new();
            for server in &account.servers {
                match Channel::open(server, account.certificates.as_deref()).await {
                    Ok(channel) => {
                        return Ok(Self { server: server.clone(), account, channel, token: Arc::default() });
                    }
                    Err(status) => causes.push(format!("{server}: {}", status.message())),
                }
            }
            let causes = causes.join(", or at ");
            if started.elapsed() > CONNECT_TIMEOUT || tries.pause(Status::unavailable("")).await.is_err() {
                let remedy = match causes.contains("invalid peer certificate") {
                    true => {
                        "if a proxy inspects TLS here, name its CA's PEM file in MODAL_EXTRA_CA_CERT_FILE"
                    }
                    false => "check the network, HTTPS_PROXY and MODAL_SERVER_URL",
                };
                return Err(ErrorCode::BackendUnavailable
                    .because(format!("cannot reach Modal at {causes}"))
                    .advise(remedy));
            }
        }
    }

    /// For another runtime, on which the old connection does not work.
    pub async fn reconnected(&self) -> Result<Self> {
        Ok(Self { token: self.token.clone(), ..Self::connect(self.account.clone()).await? })
    }

    /// What every call carries.
    pub fn headers(&self) -> MetadataMap {
        let mut headers = MetadataMap::new();
        headers.insert("x-modal-token-id", self.account.token_id.clone());
        headers.insert("x-modal-token-secret", self.account.token_secret.clone());
        put(&mut headers, "x-modal-client-type", CLIENT_TYPE);
        put(&mut headers, "x-modal-client-version", CLIENT_VERSION);
        put(&mut headers, "x-modal-host", self.server.host());
        headers
    }

    pub async fn call<Q: Message, R: Message + Default>(
        &self,
        method: &Method<Q, R>,
        request: &Q,
    ) -> Result<R, Status> {
        self.call_with(method, request, self.headers(), &Key::new()?).await
    }

    pub async fn call_v2<Q: Message, R: Message + Default>(
        &self,
        method: &Method<Q, R>,
        request: &Q,
        sandbox_token: &str,
    ) -> Result<R, Status> {
        self.call_with(method, request, self.headers_v2(sandbox_token).await?, &Key::new()?).await
    }

    /// For the newer kind of sandbox, whose calls take a short-lived token too, and the sandbox's own.
    pub async fn headers_v2(&self, sandbox_token: &str) -> Result<MetadataMap, Status> {
        let mut headers = self.headers();
        if !sandbox_token.is_empty() {
            put(&mut headers, "x-modal-sandbox-token", sandbox_token);
        }
        put(&mut headers, "x-modal-auth-token", &self.token().await?);
        Ok(headers)
    }

    pub async fn call_with<Q: Message, R: Message + Default>(
        &self,
        method: &Method<Q, R>,
        request: &Q,
        mut headers: MetadataMap,
        key: &Key,
    ) -> Result<R, Status> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        put(&mut headers, "x-idempotency-key", &key.text);
        put(&mut headers, "x-modal-timestamp", &now.as_secs_f64().to_string());
        let mut tries = Tries::new();
        loop {
            headers.insert("x-retry-attempt", (key.earlier_tries + tries.failed).into());
            headers.insert("x-throttle-retry-attempt", tries.throttled.into());
            match self.channel.call(method, request, headers.clone()).await {
                Ok(reply) => return Ok(reply),
                Err(status) if tries.wants_token(&status) && headers.contains_key("x-modal-auth-token") => {
                    *lock(&self.token) = None;
                    put(&mut headers, "x-modal-auth-token", &self.token().await?);
                }
                Err(status) => tries.pause(status).await?,
            }
        }
    }

    fn token(&self) -> crate::backend::BoxFuture<'_, Result<String, Status>> {
        Box::pin(async {
            let known = lock(&self.token).clone();
            if let Some((_, token)) = known.as_ref().filter(|(fetched, _)| fetched.elapsed() < TOKEN_AGE) {
                return Ok(token.clone());
            }
            match self.call(control::AuthTokenGet, &AuthTokenGetRequest {}).await {
                Ok(reply) => Ok(lock(&self.token).insert((Instant::now(), reply.token)).1.clone()),
                // The old one may well hold still.
                Err(status) => known.map(|(_, token)| token).ok_or(status),
            }
        })
    }

    /// The app's id. It is made if it is missing.
    pub async fn app(&self, name: &str) -> Result<String> {
        let request = AppGetOrCreateRequest {
            app_name: name.into(),
            environment_name: self.account.environment.clone(),
            object_creation_type: ObjectCreationType::CreateIfMissing.into(),
        };
        let reply = self.call(control::AppGetOrCreate, &request).await;
        reply.map(|it| it.app_id).map_err(|status| {
            self.failed_to_find(
                &format!("open the app `{name}`"),
                &status,
                "check MODAL_ENVIRONMENT and --modal-app",
            )
        })
    }

    /// `attempt` completes "cannot ...".
    pub fn failed(&self, attempt: &str, status: &Status) -> Error {
        let (said, code) = (status.message(), status.code());
        let failed = |ours: ErrorCode| {
            // Without the answer's headers, which a status prints.
            let source = Status::new(code, format!("{said:.500}"));
            ours.because(format!("Modal cannot {attempt}: {said:.500} ({code:?})")).caused_by(source)
        };
        match code {
            Code::Unauthenticated | Code::PermissionDenied => {
                failed(ErrorCode::PermissionDenied).advise(format!("check {}", self.account.origin))
            }
            Code::InvalidArgument | Code::FailedPrecondition => failed(ErrorCode::InvalidArgument),
            Code::NotFound => failed(ErrorCode::NotFound),
            Code::ResourceExhausted => failed(ErrorCode::LimitReached).advise("end some sandboxes, or try again later"),
            Code::Unimplemented => failed(ErrorCode::BackendUnavailable)
                .advise("check MODAL_SERVER_URL; if that is right, Modal's API has changed and Tideyard needs an update"),
            _ => failed(ErrorCode::BackendUnavailable).advise(format!("try again, and check the way to {}", self.server)),
        }
    }

    /// The same, with the remedy for something that is not there.
    pub fn failed_to_find(&self, attempt: &str, status: &Status, remedy: &str) -> Error {
        let error = self.failed(attempt, status);
        if status.code() == Code::NotFound { error.advise(remedy) } else { error }
    }
}

/// A value that no header can hold is left out, and the server then refuses the call.
pub(super) fn put(headers: &mut MetadataMap, name: &'static str, value: &str) {
    if let Ok(mut value) = value.parse::<AsciiMetadataValue>() {
        value.set_sensitive(name.ends_with("token") || name == "authorization");
        headers.insert(name, value);
    }
}

/// Every try of a call has the same one, so that the service acts once.
pub(super) struct Key {
    /// A random UUID.
    text: String,
    pub earlier_tries: u32,
}

impl Key {
    pub fn new() -> Result<Self, Status> {
        let hex = crate::host::random_hex(15).map_err(|error| Status::aborted(error.to_string()))?;
        let text =
            format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[12..15], &hex[15..18], &hex[18..]);
        Ok(Self { text, earlier_tries: 0 })
    }
}
