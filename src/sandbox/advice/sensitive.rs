//! The host's paths that no hint suggests granting, and so none admits to exist. Code in the sandbox chooses what
//! a hint is about, and a user may follow one without thinking.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use crate::policy::paths;

/// Names anywhere in a path.
const NAMES: &str = ".ssh .gnupg .aws .azure .kube .docker .netrc .pgpass .my.cnf .npmrc .yarnrc .yarnrc.yml .pypirc \
    .gitconfig .password-store .vault-token .terraform.d .terraformrc .oci .s3cfg .boto .modal.toml .databrickscfg \
    .claude .claude.json .codex .gemini .mozilla .thunderbird .pki .Xauthority .envrc .env secrets .secrets keyrings \
    kubeconfig auth.json token tokens .token .kaggle kaggle.json .huggingface .wandb .comet.config .cdsapirc \
    .dockercfg .condarc .gemrc .hgrc .bunfig.toml .sentryclirc .snowsql .snowflake .dbt .pulumi .fly .netlify .vercel \
    .wrangler .railway .doppler .gsutil .aliyun .mc .passwd-s3fs .authinfo .msmtprc .fetchmailrc .mylogin.cnf";
const PARTS: &str =
    "credential password private_key privatekey api_key apikey _token -token token. service-account _history";
const STARTS: &str = ".env. id_rsa id_dsa id_ecdsa id_ed25519 secrets. client_secret";
const EXTENSIONS: &str = "pem key p12 pfx jks keystore kdbx gpg env tfstate tfvars ovpn";
/// Below the home. What holds one of these is as sensitive as what lies in it.
const IN_HOME: &str = ".config/gh .config/hub .config/glab-cli .config/gcloud .config/git .config/containers \
    .config/rclone .config/op .config/sops .config/pip .config/uv .config/github-copilot .config/google-chrome \
    .config/chromium .config/BraveSoftware .config/Code .config/Claude .local/share/keyrings .cargo/credentials.toml \
    .m2/settings.xml .gradle/gradle.properties .gem/credentials .cache/huggingface/token .config/kaggle .config/doctl \
    .config/hcloud .config/heroku .config/netlify .config/configstore .config/ngrok .config/stripe .config/openstack \
    .config/pypoetry/auth.toml .config/NuGet .nuget/NuGet .local/share/com.vercel.cli .bundle/config .hex/hex.config \
    .config/pnpm .config/mise .config/go/env .cargo/config.toml";
const ON_HOST: &str = "/run/user /run/secrets /run/credentials /var/lib/docker /var/lib/kubelet /etc/shadow";
/// Any other socket, such as an engine's or an agent's, acts with the user's rights.
const DATABASE_SOCKETS: &str = ".s.PGSQL. mysql mariadb redis mongodb";

pub(super) fn is_sensitive(path: &Path) -> bool {
    let has_name = path.iter().map(|it| it.to_string_lossy()).any(|name| {
        let folded = name.to_lowercase();
        NAMES.split_whitespace().any(|it| name == it)
            || PARTS.split_whitespace().any(|it| folded.contains(it))
            || STARTS.split_whitespace().any(|it| folded.starts_with(it))
    });
    let has_extension = path.extension().is_some_and(|own| EXTENSIONS.split(' ').any(|it| own == it));
    let homes = paths::home().into_iter().flat_map(|home| [paths::resolve_partly(&home).0.real, home]);
    let mut places = (homes.flat_map(|home| IN_HOME.split_whitespace().map(move |it| home.join(it))))
        .chain(ON_HOST.split(' ').map(Into::into));
    has_name
        || has_extension
        || places.any(|it| it.starts_with(path) || path.starts_with(it))
        || is_guarded(path)
}

/// By what the file is, whatever its name.
fn is_guarded(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.metadata().is_ok_and(|it| match it.file_type().is_socket() {
        true => !DATABASE_SOCKETS.split(' ').any(|it| name.starts_with(it)),
        false => it.mode() & 0o044 == 0,
    })
}
