//! Requests to the API server, in one namespace. Objects are plain JSON, of which few fields are read.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::stream::BoxStream;
use http_body_util::LengthLimitError;
use kube::api::{AttachParams, DeleteParams, ListParams, Patch, WatchEvent, WatchParams};
use kube::client::Connection;
use kube::core::{Request, Status};
use kube::{Client, Config};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::access::{self, MAX_REPLY_BYTES, innermost};
use crate::error::{Error, ErrorCode, Result, root_cause};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a server that has answered before may be away or busy, as it is for a restart.
const TIMEOUT: Duration = Duration::from_secs(15);

/// The path of an API group, and a resource's name in it.
#[derive(Clone, Copy)]
pub(super) struct Kind(&'static str, &'static str);

pub(super) const PODS: Kind = Kind("api/v1", "pods");
pub(super) const EVENTS: Kind = Kind("api/v1", "events");
pub(super) const CLAIMS: Kind = Kind("api/v1", "persistentvolumeclaims");
pub(super) const JOBS: Kind = Kind("apis/batch/v1", "jobs");
pub(super) const NETWORK_POLICIES: Kind = Kind("apis/networking.k8s.io/v1", "networkpolicies");

type Built = Result<hyper::Request<Vec<u8>>, kube::core::request::Error>;
pub(super) type Watch = BoxStream<'static, kube::Result<WatchEvent<Value>>>;

#[derive(Clone)]
pub(super) struct Api {
    client: Client,
    pub config: Arc<Config>,
    retry_time: Duration,
    has_answered: Arc<AtomicBool>,
}

impl Api {
    pub async fn new(config: Arc<Config>) -> Result<Self> {
        let settings = config.clone();
        let made =
            tokio::task::spawn_blocking(move || access::client(&settings).map_err(|it| innermost(&it)));
        let client = made.await.map_err(Error::internal)?.map_err(|cause| {
            ErrorCode::BackendUnavailable
                .because(format!("cannot use the credentials for Kubernetes: {cause}"))
                .advise("`kubectl get pods` must work with the same settings")
        })?;
        Ok(Self { client, config, retry_time: TIMEOUT, has_answered: Arc::default() })
    }

    /// For callers that try again by themselves.
    pub fn without_retries(&self) -> Self {
        Self { retry_time: Duration::ZERO, ..self.clone() }
    }

    pub fn namespace(&self) -> &str {
        &self.config.default_namespace
    }

    fn collection(&self, Kind(group, name): Kind) -> Request {
        Request::new(format!("/{group}/namespaces/{}/{name}", self.namespace()))
    }

    /// Names are ours alone, so an object that is there already is from an earlier try.
    pub async fn create(&self, kind: Kind, object: &Value) -> Result<()> {
        let request = self.collection(kind).create(&Default::default(), object.to_string().into());
        match self.json("create", kind, request).await {
            Err(error) if error.code() == ErrorCode::AlreadyExists => Ok(()),
            other => other.map(drop),
        }
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Result<Option<Value>> {
        if_found(self.json("get", kind, self.collection(kind).get(name, &Default::default())).await)
    }

    pub async fn list(&self, kind: Kind, fields: Option<String>) -> Result<Vec<Value>> {
        let request =
            self.collection(kind).list(&ListParams { field_selector: fields, ..Default::default() });
        let list = self.json("list", kind, request).await?;
        Ok(list["items"].as_array().cloned().unwrap_or_default())
    }

    pub async fn patch(&self, kind: Kind, name: &str, change: Value) -> Result<Option<Value>> {
        let request = self.collection(kind).patch(name, &Default::default(), &Patch::Merge(change));
        if_found(self.json("patch", kind, request).await)
    }

    /// What the object owns goes too.
    pub async fn delete(&self, kind: Kind, name: &str) -> Result<()> {
        let request = self.collection(kind).delete(name, &DeleteParams::background());
        if_found(self.json("delete", kind, request).await).map(drop)
    }

    /// The changes to a pod since it was like this.
    pub async fn watch(&self, pod: &Value) -> Result<Watch> {
        let [name, version] = ["name", "resourceVersion"].map(|field| text(&pod["metadata"][field]));
        let only = WatchParams::default().fields(&format!("metadata.name={name}"));
        let open = |request| self.client.request_events::<Value>(request);
        let events = self.send("watch", PODS, self.collection(PODS).watch(&only, version), open).await?;
        Ok(Box::pin(events))
    }

    pub async fn exec(&self, pod: &str, container: &str, argv: &[&str]) -> Result<Connection> {
        let streams = AttachParams::default().stdin(true).container(container);
        let request = self.collection(PODS).exec(pod, argv.iter().copied(), &streams);
        self.send("exec in", PODS, request, |request| self.client.connect(request)).await
    }

    async fn json(&self, verb: &str, kind: Kind, request: Built) -> Result<Value> {
        let text = self.send(verb, kind, request, |request| self.client.request_text(request)).await?;
        serde_json::from_str(&text).map_err(|_| self.unreachable("what answers there is no API server"))
    }

    async fn send<T, F: Future<Output = kube::Result<T>>>(
        &self,
        verb: &str,
        kind: Kind,
        request: Built,
        attempt: impl Fn(hyper::Request<Vec<u8>>) -> F,
    ) -> Result<T> {
        let request = request.map_err(Error::internal)?;
        let (began, mut pause) = (Instant::now(), Duration::from_millis(50));
        loop {
            let (error, is_transient) = match timeout(REQUEST_TIMEOUT, attempt(request.clone())).await {
                Ok(Ok(answer)) => {
                    self.has_answered.store(true, Ordering::Relaxed);
                    return Ok(answer);
                }
                Ok(Err(kube::Error::Api(status))) => {
                    let is_busy = status.code == 429 || status.code >= 500 || status.reason == "Conflict";
                    (self.refusal(verb, kind, &status).caused_by(kube::Error::Api(status)), is_busy)
                }
                Ok(Err(error)) if root_cause(&error).is::<LengthLimitError>() => {
                    let cause =
                        format!("its reply is larger than the limit of {} MiB", MAX_REPLY_BYTES >> 20);
                    (self.unreachable(&cause), false)
                }
                // Not kept as the source, since it may quote the output of a credential plugin.
                Ok(Err(error)) => {
                    (self.unreachable(&innermost(&error)), self.has_answered.load(Ordering::Relaxed))
                }
                Err(_) => (self.unreachable("it does not answer"), false),
            };
            if !is_transient || began.elapsed() + pause > self.retry_time {
                return Err(error);
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    fn unreachable(&self, cause: &str) -> Error {
        ErrorCode::BackendUnavailable
            .because(format!(
                "the Kubernetes API server at {} is unreachable: {cause}",
                self.config.cluster_url
            ))
            .advise("`kubectl cluster-info` shows whether it is up")
    }

    fn refusal(&self, verb: &str, Kind(_, kind): Kind, status: &Status) -> Error {
        let says = |words| status.message.contains(words);
        let (code, remedy) = match status.code {
            401 => (ErrorCode::PermissionDenied, "renew the kubeconfig's credentials"),
            403 if says("exceeded quota") => {
                (ErrorCode::LimitReached, "end a sandbox, ask for less, or have the ResourceQuota raised")
            }
            403 if says("failed quota") => (ErrorCode::LimitReached, "give --cpus and --memory"),
            403 if says("RuntimeClass") => (ErrorCode::Unsupported, "--runtime must name a RuntimeClass"),
            403 if says("cannot ") => {
                (ErrorCode::PermissionDenied, "deploy/sandboxes has the role that Tideyard needs")
            }
            403 => (ErrorCode::PermissionDenied, "the namespace's admission rules must allow that"),
            404 if status.details.as_ref().is_some_and(|it| it.kind == kind) => {
                (ErrorCode::NotFound, "something has deleted it")
            }
            404 => (ErrorCode::BackendUnavailable, "--k8s-namespace must name one that exists"),
            409 if status.reason == "AlreadyExists" => (ErrorCode::AlreadyExists, "use that one"),
            400 | 422 => (ErrorCode::InvalidArgument, "change the setting behind that"),
            _ => (ErrorCode::BackendUnavailable, "try again"),
        };
        let (namespace, message) = (self.namespace(), status.message.trim());
        code.because(format!(
            "Kubernetes refuses to {verb} {kind} in the namespace {namespace}: {message:.600}"
        ))
        .advise(remedy)
    }
}

fn if_found(answer: Result<Value>) -> Result<Option<Value>> {
    match answer {
        Err(error) if error.code() == ErrorCode::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// A field that may be missing.
pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A list that may be missing.
pub(super) fn items(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().map_or(&[][..], Vec::as_slice).iter()
}
