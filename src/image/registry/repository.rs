//! The pulling side of the OCI's distribution API, for one repository.
//!
//! The `oci-client` crate reads manifests, tokens and error messages whole, with no limit to set, so a registry that
//! answers without end would exhaust our memory. Here each has a limit on its size, and each request on its time.

use std::sync::Mutex;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderMap, HeaderValue, RANGE};
use reqwest::{Response, StatusCode, Url};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::runtime::Runtime;

use super::challenge::Challenge;
use super::transport::{Failure, Transport, is_about_trust, is_loopback};
use crate::error::{Error, ErrorCode, Result};
use crate::host::engine_settings::Login;
use crate::image::budget::MAX_DOCUMENT_BYTES;
use crate::image::manifest::spelled;
use crate::policy::image::reference::{DOCKER_HUB, Name};
use crate::policy::paths::Untrusted;
use crate::sync::lock;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
/// For a request with its token and its redirects, up to the end of a document or the start of a layer.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// Of a token service's reply, and of an error message.
const MAX_MESSAGE_BYTES: usize = 64 << 10;
/// How often a request is made again after a failure that may pass.
const MAX_RETRIES: u32 = 3;
/// With which Azure, the one registry that hands out identity tokens, takes one as a password.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

pub(super) struct Repository {
    transport: Transport,
    /// Ends in `/v2/`.
    api: Url,
    name: String,
    /// As a `Basic` header.
    login: Option<HeaderValue>,
    /// The registry's last challenge, and the header that answers it.
    authorization: Mutex<Option<(Challenge, HeaderValue)>>,
    /// The threads that unpack take turns to drive it. So TLS and hashing never hold up a server's thread.
    pub runtime: Runtime,
}

impl Repository {
    pub fn connect(name: &Name, login: Option<Login>, untrusted: &Untrusted) -> Result<Self> {
        let host = name.registry();
        let api = |scheme: &str| {
            let server = if host == DOCKER_HUB { "index.docker.io" } else { host };
            Url::parse(&format!("{scheme}://{server}/v2/")).map_err(|error| {
                Error::invalid(format!("{host} is no registry: {error}")).advise("check the name")
            })
        };
        let login = login.and_then(|login| {
            let user = if login.is_identity_token() { TOKEN_USER } else { login.user.as_str() };
            secret_header("Basic", &BASE64_STANDARD.encode(format!("{user}:{}", login.secret)))
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let mut this = Self {
            transport: Transport::new(host, untrusted)?,
            api: api("https")?,
            name: name.repository(),
            login,
            authorization: Mutex::default(),
            runtime: runtime.map_err(|error| Error::io("start a runtime", error))?,
        };
        let challenge = match this.ask_for_challenge() {
            Err(error) if is_loopback(host) && !is_about_trust(&error) => {
                this.api = api("http")?;
                this.ask_for_challenge()?
            }
            other => other?,
        };
        if let Some(challenge) = challenge {
            this.retry(|| this.authorize(challenge.clone()))?;
        }
        Ok(this)
    }

    /// By its tag or its digest.
    pub fn manifest(&self, reference: &str) -> Result<Vec<u8>> {
        let path = format!("manifests/{reference}");
        self.retry(|| async {
            let response = self.get(&path, 0).await?;
            let claimed = response.headers().get("docker-content-digest").and_then(|it| it.to_str().ok());
            let expected = [claimed.unwrap_or_default(), reference].map(String::from);
            let bytes = self.transport.read(response, "manifest", MAX_DOCUMENT_BYTES as usize).await?;
            let digest = spelled(Sha256::new_with_prefix(&bytes));
            match expected.iter().any(|it| it.starts_with("sha256:") && *it != digest) {
                true => Err(Failure::Final(Error::invalid("its manifest does not match its digest"))),
                false => Ok(bytes),
            }
        })
    }

    /// The caller checks its digest.
    pub fn config(&self, digest: &str) -> Result<Vec<u8>> {
        self.retry(|| async {
            let response = self.blob(digest, 0).await?;
            self.transport.read(response, "config", MAX_DOCUMENT_BYTES as usize).await
        })
    }

    /// By its digest alone: the other URLs that a manifest may list would let an image aim the host's requests.
    pub async fn blob(&self, digest: &str, offset: u64) -> Result<Response, Failure> {
        self.get(&format!("blobs/{digest}"), offset).await
    }

    /// A cache such as Nexus says nothing until it has fetched the whole layer, so a late reply is asked for again.
    pub fn start_layer(&self, digest: &str) -> Result<Response> {
        self.retry_if(|failure| !matches!(failure, Failure::Final(_)), || self.blob(digest, 0))
    }

    pub fn in_time<T>(&self, request: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let outcome = self.runtime.block_on(async { tokio::time::timeout(REPLY_TIMEOUT, request).await });
        outcome.unwrap_or_else(|_| {
            let cause = format!("its reply takes longer than the limit of {} s", REPLY_TIMEOUT.as_secs());
            Err(Failure::Late(self.transport.unavailable(&cause).advise("try again")))
        })
    }

    /// A request that runs out of time is not made again.
    fn retry<T, F: Future<Output = Result<T, Failure>>>(&self, request: impl Fn() -> F) -> Result<T> {
        self.retry_if(|failure| matches!(failure, Failure::Passing(_)), request)
    }

    fn retry_if<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        may_pass: fn(&Failure) -> bool,
        request: impl Fn() -> F,
    ) -> Result<T> {
        let mut retries = 0;
        loop {
            match self.in_time(request()) {
                Err(failure) if may_pass(&failure) && retries < MAX_RETRIES => {
                    std::thread::sleep(Duration::from_millis(250 << retries));
                    retries += 1;
                }
                outcome => return outcome.map_err(Failure::into_error),
            }
        }
    }

    fn ask_for_challenge(&self) -> Result<Option<Challenge>> {
        let request = async {
            let response = self.transport.get(self.api.clone(), HeaderMap::new()).await?;
            Ok(Challenge::of(response.headers()).filter(|_| self.is_own(&response)))
        };
        self.in_time(request).map_err(Failure::into_error)
    }

    /// A host that the registry redirects to may not say where the login goes.
    fn is_own(&self, response: &Response) -> bool {
        response.url().origin() == self.api.origin()
    }

    /// A token that has expired is renewed.
    async fn get(&self, path: &str, offset: u64) -> Result<Response, Failure> {
        let mut url = self.api.clone();
        url.set_path(&format!("/v2/{}/{path}", self.name));
        let mut may_renew = true;
        loop {
            let (last_challenge, authorization) = lock(&self.authorization).clone().unzip();
            let mut headers = HeaderMap::new();
            headers.insert(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES));
            headers.extend(authorization.map(|value| (AUTHORIZATION, value)));
            let range = HeaderValue::try_from(format!("bytes={offset}-")).ok().filter(|_| offset > 0);
            headers.extend(range.map(|value| (RANGE, value)));
            let response = self.transport.get(url.clone(), headers).await?;
            let status = response.status();
            if status == StatusCode::OK || (status == StatusCode::PARTIAL_CONTENT && offset > 0) {
                return Ok(response);
            }
            let wants_login = status == StatusCode::UNAUTHORIZED && self.is_own(&response);
            // Only once for `Basic`, since a registry may lock an account after a few wrong passwords.
            let is_new = |it: &Challenge| *it != Challenge::Basic || last_challenge.is_none();
            match Challenge::of(response.headers()).or(last_challenge.clone()).filter(is_new) {
                Some(challenge) if wants_login && may_renew => self.authorize(challenge).await?,
                _ => return Err(self.refusal(response).await),
            }
            may_renew = false;
        }
    }

    async fn authorize(&self, challenge: Challenge) -> Result<(), Failure> {
        let header = match &challenge {
            Challenge::Basic => self.login.clone(),
            Challenge::Bearer { realm, service } => Some(self.token(realm, service.as_deref()).await?),
        };
        *lock(&self.authorization) = header.map(|header| (challenge, header));
        Ok(())
    }

    async fn token(&self, realm: &str, service: Option<&str>) -> Result<HeaderValue, Failure> {
        let unusable = |cause: &str| self.transport.unavailable(cause).advise("check the name");
        let mut url =
            Url::parse(realm).map_err(|_| unusable("the address of its token service is no URL"))?;
        url.query_pairs_mut()
            .append_pair("scope", &format!("repository:{}:pull", self.name))
            .extend_pairs(service.map(|service| ("service", service)));
        let headers = HeaderMap::from_iter(self.login.clone().map(|login| (AUTHORIZATION, login)));
        let response = self.transport.get(url, headers).await?;
        match response.status().as_u16() {
            200 => {}
            408 | 429 | 500.. => return Err(self.refusal(response).await),
            _ => return Err(self.denied().into()),
        }
        let reply = self.transport.read(response, "token", MAX_MESSAGE_BYTES).await?;
        let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
        let mut tokens = ["token", "access_token"].into_iter().filter_map(|key| reply[key].as_str());
        let header = tokens.find(|it| !it.is_empty()).and_then(|token| secret_header("Bearer", token));
        header.ok_or_else(|| unusable("it sent a bad token").into())
    }

    /// The status alone decides, where the message is past its limit or is not the API's.
    async fn refusal(&self, response: Response) -> Failure {
        let status = response.status().as_u16();
        let mut reply = Value::Null;
        if matches!(status, 400 | 402..500)
            && let Ok(body) = self.transport.read(response, "error message", MAX_MESSAGE_BYTES).await
        {
            reply = serde_json::from_slice(&body).unwrap_or_default();
        }
        let first = &reply["errors"][0];
        let by_status = || {
            self.transport.unavailable(&format!("it answers with the status {status}")).advise("try again")
        };
        Failure::Final(match (first["code"].as_str(), status) {
            (Some("DENIED" | "UNAUTHORIZED"), _) | (None, 401 | 403) => self.denied(),
            (Some("MANIFEST_UNKNOWN" | "NAME_UNKNOWN" | "BLOB_UNKNOWN" | "NOT_FOUND"), _) | (_, 404) => {
                let cause = format!("{} does not have it", self.transport.host);
                ErrorCode::NotFound.because(cause).advise("check the name and the tag")
            }
            (Some(code), _) => self.transport.unavailable(first["message"].as_str().unwrap_or(code)),
            (None, 408 | 429 | 500..) => return Failure::Passing(by_status()),
            (None, _) => by_status(),
        })
    }

    fn denied(&self) -> Error {
        let host = &self.transport.host;
        let who = if self.login.is_none() { "without a login" } else { "to this login" };
        ErrorCode::PermissionDenied
            .because(format!("{host} has no such image, or does not show it {who}"))
            .advise(format!(
                "check the name, and for a private image run `docker login {host}` or `podman login {host}`"
            ))
    }
}

/// `None` for a secret with a character that no header may have.
fn secret_header(scheme: &str, secret: &str) -> Option<HeaderValue> {
    let mut header = HeaderValue::try_from(format!("{scheme} {secret}")).ok()?;
    header.set_sensitive(true);
    Some(header)
}
