//! Trades an AWS key for a login to Amazon's registry, ECR, by its call `GetAuthorizationToken`.
//!
//! The API's host follows from the name of a registry that the operator allows. Of the caller's text only the key's
//! id is sent. A build's error is stored, so none quotes the key or the login.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use reqwest::StatusCode;
use ring::hmac;
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::error::{Error, ErrorCode, Result, root_cause};
use crate::host::engine_settings::Login;
use crate::host::hex;
use crate::host::reply::body_within;
use crate::image::{Access, client_builder};
use crate::sync::on_thread;

const TARGET: &str = "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken";
const CONTENT_TYPE: &str = "application/x-amz-json-1.1";
const BODY: &str = "{}";
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
pub struct AwsKey {
    #[serde(rename = "awsAccessKeyId")]
    id: String,
    #[serde(rename = "awsSecretAccessKey")]
    secret: String,
    #[serde(rename = "awsRegion")]
    region: String,
}

impl AwsKey {
    /// Asks nothing of AWS unless `access` allows the image's registry.
    pub async fn login(&self, image: &str, access: &Access) -> Result<Login> {
        let host = self.api_host(&access.registry_of(image)?)?;
        self.check()?;
        let login = self.ask(&host).await.and_then(|(status, body)| self.read(status, &body));
        login.map_err(|error| error.within(format!("cannot get a login from {host}")))
    }

    fn api_host(&self, registry: &str) -> Result<String> {
        let labels = Vec::from_iter(registry.splitn(5, '.'));
        let [_account, "dkr", "ecr", region, domain @ ("amazonaws.com" | "amazonaws.com.cn")] = labels[..]
        else {
            return Err(Error::invalid(format!(
                "an AWS key is for a registry named ACCOUNT.dkr.ecr.REGION.amazonaws.com, and {registry} is none"
            ))
            .advise("give from_image a user and a password"));
        };
        if self.region != region {
            return Err(Error::invalid(format!("the region is not that of the registry {registry}"))
                .advise(format!("give {region}")));
        }
        Ok(format!("api.ecr.{region}.{domain}"))
    }

    fn check(&self) -> Result<()> {
        let is_word = self.id.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        let cause = if !is_word || !(16..=128).contains(&self.id.len()) {
            "the AWS access key id is not 16 to 128 letters and digits"
        } else if self.secret.is_empty() || !self.secret.bytes().all(|it| it.is_ascii_graphic()) {
            "the AWS secret access key is empty, or has a space, a line break or the like"
        } else {
            return Ok(());
        };
        Err(Error::invalid(cause).advise("give it exactly as AWS did"))
    }

    /// By Signature Version 4. `time` is as in `X-Amz-Date`.
    fn authorization(&self, host: &str, time: &str) -> String {
        const SIGNED: &str = "content-type;host;x-amz-date;x-amz-target";
        let hash = |text: &str| hex(&Sha256::digest(text.as_bytes()));
        let sign = |key: Vec<u8>, text: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
        };
        let headers =
            format!("content-type:{CONTENT_TYPE}\nhost:{host}\nx-amz-date:{time}\nx-amz-target:{TARGET}\n");
        let request = format!("POST\n/\n\n{headers}\n{SIGNED}\n{}", hash(BODY));
        let scope = format!("{time:.8}/{}/ecr/aws4_request", self.region);
        let key = scope.split('/').fold(format!("AWS4{}", self.secret).into_bytes(), sign);
        let signature = hex(&sign(key, &format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", hash(&request))));
        format!(
            "AWS4-HMAC-SHA256 Credential={}/{scope}, SignedHeaders={SIGNED}, Signature={signature}",
            self.id
        )
    }

    async fn ask(&self, host: &str) -> Result<(StatusCode, Vec<u8>)> {
        let builder = client_builder(host).map_err(unreachable)?.timeout(TIMEOUT);
        // It reads the host's CAs.
        let client = on_thread(move || builder.build().map_err(unreachable)).await?;
        let time = Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
        let request = client
            .post(format!("https://{host}/"))
            .header("authorization", self.authorization(host, &time))
            .header("content-type", CONTENT_TYPE)
            .header("x-amz-date", time)
            .header("x-amz-target", TARGET)
            .body(BODY);
        let response = request.send().await.map_err(unreachable)?;
        let status = response.status();
        let body = body_within(response, MAX_REPLY_BYTES).await.map_err(unreachable)?;
        let body =
            body.ok_or_else(|| unusable(&format!("its reply is over {} KiB", MAX_REPLY_BYTES >> 10)))?;
        Ok((status, body))
    }

    fn read(&self, status: StatusCode, body: &[u8]) -> Result<Login> {
        let reply: Value = serde_json::from_slice(body).unwrap_or_default();
        if status == StatusCode::OK {
            return login_in(&reply).ok_or_else(|| unusable("its reply has no login"));
        }
        let words = ["__type", "message", "Message"].into_iter().filter_map(|it| reply[it].as_str());
        let words = String::from_iter(words.map(|it| format!(": {it}"))).replace(&self.id, "[the key's id]");
        let cause = format!("it answers with the status {}{words:.1000}", status.as_u16());
        Err(match status.is_client_error() {
            true => ErrorCode::PermissionDenied
                .because(cause)
                .advise("check the key, and that it is allowed ecr:GetAuthorizationToken"),
            false => unusable(&cause),
        })
    }
}

fn login_in(reply: &Value) -> Option<Login> {
    let token = reply["authorizationData"][0]["authorizationToken"].as_str()?;
    let pair = String::from_utf8(BASE64_STANDARD.decode(token).ok()?).ok()?;
    let (user, secret) = pair.split_once(':')?;
    Some(Login { user: user.into(), secret: secret.into() })
}

fn unusable(cause: &str) -> Error {
    ErrorCode::BackendUnavailable.because(cause).advise("try again")
}

fn unreachable(error: reqwest::Error) -> Error {
    ErrorCode::BackendUnavailable
        .because(root_cause(&error.without_url()))
        .advise("the operator can check the server's network, HTTPS_PROXY and SSL_CERT_FILE")
}
