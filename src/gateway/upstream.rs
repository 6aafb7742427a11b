//! The host's own HTTP proxy, as its environment names it.

use std::io;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ipnet::IpNet;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::http::Form;
use crate::error::{Error, Result, describe};
use crate::policy::network::{Destination, Host, Network};

#[derive(Default)]
pub(crate) struct Upstream {
    https: Option<Proxy>,
    http: Option<Proxy>,
    exceptions: Vec<String>,
}

pub(super) struct Proxy {
    address: String,
    /// A whole header line, or nothing.
    authorization: String,
}

impl Upstream {
    pub fn from_environment(network: &Network) -> Result<Self> {
        if !network.is_on() {
            return Ok(Self::default());
        }
        Self::new(|name| {
            [name.to_lowercase(), name.into()]
                .iter()
                .find_map(|it| std::env::var(it).ok().filter(|it| !it.is_empty()))
        })
    }

    fn new(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        // The message leaves out the value, which may hold a password.
        let unusable = |name| {
            Error::invalid(format!(
                "{name} must be of the form http://[USER:PASSWORD@]HOST[:PORT]; correct or unset it"
            ))
        };
        let proxy = |name| {
            variable(name).map(|url| Proxy::parse(url.trim()).ok_or_else(|| unusable(name))).transpose()
        };
        let exceptions = variable("NO_PROXY").unwrap_or_default();
        Ok(Self {
            https: proxy("HTTPS_PROXY")?,
            http: proxy("HTTP_PROXY")?,
            exceptions: exceptions.split([',', ' ']).filter(|it| !it.is_empty()).map(String::from).collect(),
        })
    }

    /// Where a proxy is the way out, it is so for every port.
    pub(super) fn proxy_for(&self, destination: &Destination) -> Option<&Proxy> {
        let is_local = matches!(destination.host, Host::Loopback)
            || matches!(destination.host, Host::Address(it) if it.is_loopback());
        let proxy = self.http.as_ref().filter(|_| destination.port == 80).or(self.https.as_ref());
        proxy
            .filter(|_| !is_local && !self.exceptions.iter().any(|exception| excepts(exception, destination)))
    }
}

fn excepts(exception: &str, destination: &Destination) -> bool {
    if let (Ok(range), Host::Address(address)) = (exception.parse::<IpNet>(), &destination.host) {
        return range.contains(address);
    }
    exception == "*"
        || Host::parse_authority(exception.trim_start_matches(['*', '.'])).is_ok_and(|(host, port)| {
            let is_below = matches!((&destination.host, &host), (Host::Name(name), Host::Name(parent)) if name.is_below(parent));
            (is_below || host == destination.host) && port.is_none_or(|port| port == destination.port)
        })
}

impl Proxy {
    fn parse(url: &str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let (login, authority) =
            rest.rsplit_once('@').map_or((None, rest), |(login, authority)| (Some(login), authority));
        let (host, port) = Host::parse_authority(authority.trim_end_matches('/')).ok()?;
        let login = login.map(|login| {
            BASE64_STANDARD.encode(percent_encoding::percent_decode_str(login).collect::<Vec<u8>>())
        });
        scheme.eq_ignore_ascii_case("http").then(|| Self {
            address: format!("{host}:{}", port.unwrap_or(80)),
            authorization: login
                .map_or(String::new(), |login| format!("Proxy-Authorization: Basic {login}\r\n")),
        })
    }

    /// A connection that leads to the destination, and the form that requests on it must take.
    pub async fn open(&self, destination: &Destination) -> io::Result<(TcpStream, Form)> {
        let failed = |cause: String| io::Error::other(format!("the host's proxy {}: {cause}", self.address));
        let connect =
            || async { TcpStream::connect(&self.address).await.map_err(|error| failed(describe(&error))) };
        let mut stream = connect().await?;
        match self.tunnel(&mut stream, destination).await.map_err(|error| failed(describe(&error)))? {
            200..300 => Ok((stream, Form::AsSent)),
            // Many proxies tunnel to port 443 only, and take plain HTTP as requests of their own.
            _ if destination.port == 80 => {
                Ok((connect().await?, Form::Absolute { authorization: self.authorization.clone() }))
            }
            status => Err(failed(format!("it answered {status}"))),
        }
    }

    /// Returns the status of the proxy's answer.
    async fn tunnel(&self, stream: &mut TcpStream, destination: &Destination) -> io::Result<u16> {
        let request =
            format!("CONNECT {destination} HTTP/1.1\r\nHost: {destination}\r\n{}\r\n", self.authorization);
        stream.write_all(request.as_bytes()).await?;
        let mut head = Vec::new();
        // Byte by byte, since what follows the head is the server's.
        while !head.ends_with(b"\r\n\r\n") && !head.ends_with(b"\n\n") && head.len() < 16 << 10 {
            head.push(stream.read_u8().await?);
        }
        let status =
            String::from_utf8_lossy(&head).split_ascii_whitespace().nth(1).and_then(|it| it.parse().ok());
        status.ok_or_else(|| io::Error::other("its answer is not HTTP"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn upstream(proxy: &str, exceptions: &str) -> Result<Upstream> {
        Upstream::new(|name| match name {
            "HTTPS_PROXY" => Some(proxy.into()),
            "NO_PROXY" => Some(exceptions.into()),
            _ => None,
        })
    }

    #[test]
    fn exceptions_match_as_they_do_for_curl_and_go() {
        let upstream = upstream("proxy.test:3128", ".a.test, b.test:8443,10.0.0.0/8").unwrap();
        for (host, port, direct) in [
            ("a.test", 443, true),
            ("x.a.test", 443, true),
            ("xa.test", 443, false),
            ("b.test", 8443, true),
            ("b.test", 443, false),
            ("10.1.2.3", 443, true),
            ("localhost", 443, true),
        ] {
            let destination = Destination { host: Host::parse(host).unwrap(), port };
            assert_eq!(upstream.proxy_for(&destination).is_none(), direct, "{destination}");
        }
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_refused_without_showing_its_password() {
        let message = upstream("socks5://me:canary@proxy.test", "").err().unwrap().to_string();
        assert!(message.contains("HTTPS_PROXY") && !message.contains("canary"), "{message}");
    }
}
