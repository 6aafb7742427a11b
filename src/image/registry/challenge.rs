//! How a registry asks to be shown a login, in `WWW-Authenticate`.

use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::header::{HeaderMap, WWW_AUTHENTICATE};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Challenge {
    /// With every request.
    Basic,
    /// To the token service at `realm`, whose token then goes with every request.
    Bearer { realm: String, service: Option<String> },
}

impl Challenge {
    /// Any but a usable `Bearer` is taken for `Basic`.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let values = headers.get_all(WWW_AUTHENTICATE).into_iter().filter_map(|value| value.to_str().ok());
        let bearer = values.flat_map(ChallengeParser::new).flatten().find_map(|it| Self::bearer(&it));
        bearer.or(headers.contains_key(WWW_AUTHENTICATE).then_some(Self::Basic))
    }

    fn bearer(challenge: &ChallengeRef<'_>) -> Option<Self> {
        let parameter = |name: &str| {
            let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = parameter("realm").filter(|_| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
        Some(Self::Bearer { realm, service: parameter("service") })
    }
}
