//! The settings that only the Modal back end has.

use super::Settings;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Modal {
    pub app: String,
    /// Names of secrets that are stored there.
    pub secrets: Vec<String>,
}

impl Modal {
    pub const DEFAULT_APP: &str = "tideyard";

    pub(super) fn new(settings: &Settings) -> Self {
        let app = settings.modal_app.clone().unwrap_or(Self::DEFAULT_APP.into());
        Self { app, secrets: super::distinct(&settings.modal_secret) }
    }
}

pub(super) fn name(text: &str) -> Result<String, &'static str> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    // Modal would take this for the id of an app, which may be any app.
    let is_id = text
        .strip_prefix("ap-")
        .is_some_and(|rest| rest.len() == 22 && rest.bytes().all(|it| it.is_ascii_alphanumeric()));
    (is_plain && !is_id && (1..=64).contains(&text.len()))
        .then(|| text.into())
        .ok_or("expected a name of up to 64 letters, digits, dots, hyphens and underscores, and not an id")
}

#[cfg(test)]
mod tests {
    use crate::policy::Config;

    #[test]
    fn the_builder_checks_names_and_installers_get_no_secret() {
        let builder = Config::builder().modal_app("shop").modal_secret("keys").modal_secret("keys");
        let policy = builder.clone().build().unwrap().policy;
        let modal = &policy.provider.modal;
        assert_eq!((modal.app.as_str(), &modal.secrets), ("shop", &vec!["keys".to_owned()]));
        assert!(policy.for_download().provider.modal.secrets.is_empty());
        assert!(builder.modal_secret("a b").build().unwrap_err().to_string().starts_with("modal_secret("));
    }
}
