//! One line of `tideyard doctor`.

#[derive(Debug, serde::Serialize)]
pub(crate) struct Finding {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    Ok,
    Warn,
    /// A back end that is not set up here.
    Absent,
    Fail,
}

impl Finding {
    /// Our errors give the cause, and after a semicolon the remedy.
    pub fn from_error(name: &'static str, status: Status, error: &crate::error::Error) -> Self {
        let message = error.to_string();
        let (detail, remedy) = message
            .split_once("; ")
            .map_or((&*message, None), |(cause, remedy)| (cause, Some(remedy.into())));
        Self { name, status, detail: detail.into(), remedy }
    }

    pub fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, status: Status::Ok, detail: detail.into(), remedy: None }
    }

    pub fn warn(name: &'static str, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { name, status: Status::Warn, detail: detail.into(), remedy: Some(remedy.into()) }
    }
}
