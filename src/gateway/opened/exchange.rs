//! Takes each request of an opened connection through the rules, the swap, the server and the scrubber.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpStream;

use super::origin::{Failure, Origin};
use super::response::{self, Body};
use super::scrub::Needles;
use super::tasks::Spawner;
use super::vault::Entry;
use super::{Io, Site, client, request, swap, websocket};
use crate::audit::WarningKind;
use crate::gateway::http::{Form, MAX_HEAD_BYTES, MAX_HEADERS};
use crate::gateway::inspect::Violation;
use crate::policy::network::is_loopback;
use crate::sync::lock;

const MAX_STREAMS: u32 = 128;

pub(super) struct Exchange {
    site: Arc<Site>,
    origin: Arc<Origin>,
    spawner: Spawner,
    /// The client takes us for a plain proxy, and might send its next request, for any host, on this connection.
    serves_one: bool,
    is_upgraded: Arc<AtomicBool>,
    /// The client's side and the server's, which take over once hyper is done.
    websocket: Mutex<Option<(OnUpgrade, OnUpgrade, Arc<Needles>)>>,
}

impl Exchange {
    pub fn new(site: Arc<Site>, dialled: (TcpStream, Form), serves_one: bool, spawner: Spawner) -> Arc<Self> {
        let origin = Origin::new(site.clone(), dialled, spawner.clone());
        Arc::new(Self {
            site,
            origin,
            spawner,
            serves_one,
            is_upgraded: Arc::default(),
            websocket: None.into(),
        })
    }

    pub async fn serve(self: Arc<Self>, stream: Box<dyn Io>) {
        let this = self.clone();
        let service = service_fn(move |request| this.clone().answer(request));
        let outcome = if self.site.is_http2 {
            let mut builder = http2::Builder::new(self.spawner.clone());
            builder.auto_date_header(false).max_concurrent_streams(MAX_STREAMS);
            builder.max_header_list_size(MAX_HEAD_BYTES as u32);
            builder.serve_connection(TokioIo::new(stream), service).await
        } else {
            let stream = client::strict(stream, self.site.clone(), self.is_upgraded.clone());
            let mut builder = http1::Builder::new();
            builder
                .auto_date_header(false)
                .half_close(true)
                .preserve_header_case(true)
                .max_headers(MAX_HEADERS);
            builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await
        };
        if outcome.is_err_and(|error| error.is_parse()) {
            self.site.cut(Violation::Unclear(
                "something other than HTTP, to a host with a secret or a request rule",
            ));
        }
        let Some((client, server, needles)) = lock(&self.websocket).take() else { return };
        if let Err(fault) = websocket::relay(client, server, needles).await {
            self.site
                .warn(&format!("a WebSocket to {} was cut: the server sent {fault}", self.site.destination));
        }
    }

    /// An error resets the stream, or closes the connection.
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> io::Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let (method, path) = (request::method(&head).to_owned(), head.uri.path().to_owned());
        let Site { keeper, destination, .. } = &*self.site;
        let what = format!("{method:.20} {destination}{path:.200}");
        let verdict = request::judge(&head, &keeper.network, destination);
        let recorded = self.record(&method, &path, verdict.as_ref().err());
        let mut response = match verdict.and_then(|authority| recorded.map(|()| authority)) {
            Err(reason) => self.refuse(StatusCode::FORBIDDEN, &format!("{what} was denied: {reason}")),
            Ok(authority) => match self.forward(head, body, &authority).await {
                Ok(response) => response,
                Err(Failure::Explained(why)) => {
                    self.refuse(StatusCode::BAD_GATEWAY, &format!("{what} failed: {why}"))
                }
                Err(Failure::Broken) => return Err(io::ErrorKind::ConnectionReset.into()),
            },
        };
        if self.serves_one && response.status() != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }

    /// The query is left out, since it often holds credentials.
    fn record(&self, method: &str, path: &str, refusal: Option<&String>) -> Result<(), String> {
        let Site { keeper, destination, .. } = &*self.site;
        let decision = if refusal.is_some() { "denied" } else { "allowed" };
        keeper.audit.diagnostics.network(format_args!("{decision} {method} {destination}{path}"));
        let fields = || {
            let (host, port) = (destination.host.to_string(), destination.port);
            let mut fields =
                json!({"host": host, "port": port, "method": method, "path": path, "decision": decision});
            refusal.iter().for_each(|reason| fields["reason"] = reason.as_str().into());
            fields
        };
        keeper.audit.record("request", fields).map_err(|error| {
            keeper.notices.add(WarningKind::Audit, &error.to_string());
            "it could not be recorded".into()
        })
    }

    fn refuse(&self, status: StatusCode, message: &str) -> Response<Body> {
        self.site.warn(message);
        let text = Full::from(format!("tideyard: {message}\n"));
        let mut response = Response::new(text.map_err(|never| match never {}).boxed_unsync());
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        response
    }

    async fn forward(
        &self,
        mut head: Parts,
        body: Incoming,
        authority: &hyper::http::uri::Authority,
    ) -> Result<Response<Body>, Failure> {
        let client = head.extensions.remove::<OnUpgrade>().filter(|_| request::is_websocket(&head));
        request::prepare_for_next_hop(&mut head);
        let (used, needles) =
            self.add_secrets(&mut head, authority.host()).await.map_err(Failure::Explained)?;
        if !needles.is_empty() {
            request::ask_for_plain_response(&mut head.headers);
        }
        let mut response = self.origin.send(Request::from_parts(head, body), authority).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            for entry in used {
                entry.reject().await;
            }
        }
        let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switches {
            let client =
                client.filter(|_| request::items(response.headers(), header::UPGRADE) == ["websocket"]);
            let client =
                client.ok_or(Failure::Explained("the server switched to another protocol".into()))?;
            *lock(&self.websocket) = Some((client, hyper::upgrade::on(&mut response), needles.clone()));
            self.is_upgraded.store(true, Ordering::Relaxed);
        }
        let site = self.site.clone();
        let on_fault = move |fault: &str| {
            site.warn(&format!(
                "a response from {} was cut, as it cannot be scrubbed: {fault}",
                site.destination
            ));
        };
        let mut response = response::for_sandbox(response, needles, on_fault).map_err(Failure::Explained)?;
        if switches {
            request::ask_for_websocket(response.headers_mut());
        }
        Ok(response)
    }

    /// Returns the secrets that were put in, and what the response must not hold. That is every value for this
    /// host, since a server can also echo what an earlier request has sent.
    async fn add_secrets(&self, head: &mut Parts, name: &str) -> Result<(Vec<&Entry>, Arc<Needles>), String> {
        let Site { opener, destination, tls_name, .. } = &*self.site;
        let is_private = tls_name.is_some() || is_loopback(&destination.host);
        let (mut used, mut swaps, site) = (Vec::new(), Vec::new(), self.site.clone());
        let mut needles = Needles::reporting(move || site.warn_of_change());
        for entry in opener.vault.entries_for(destination) {
            let value = opener.vault.value(entry, &mut needles).await;
            match (swap::is_wanted(head, &entry.secret), is_private) {
                (false, _) => {}
                (true, false) => self.site.warn(&format!(
                    "{} was not sent to {destination}, since the request is plain HTTP; use https://",
                    entry.secret.name
                )),
                (true, true) => {
                    swaps.push((&entry.secret, value?));
                    used.push(entry);
                }
            }
        }
        swap::apply(head, &swaps, &mut needles).or(Err("with the secret in it, the request is malformed"))?;
        if let Some(rules) = opener.header_rules(destination).filter(|_| tls_name.is_some()) {
            let hidden = rules.apply(destination, name, &mut head.headers)?;
            hidden.iter().for_each(|it| needles.add_in_every_form(&it.value, &it.placeholder));
        }
        Ok((used, needles.into()))
    }
}
