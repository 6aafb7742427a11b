//! What a client can read without a tool call: the packages, the policy and the workspace's files.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use serde_json::json;

use super::picture::picture_type;
use super::{Call, PACKAGES_URI, ToolGroup, ToolSet, info, shown};
use crate::error::{ErrorCode, Result};
use crate::sandbox::files::Entry;
use crate::session::Session;

const POLICY: &str = "tideyard://policy";
const FILES: &str = "tideyard://workspace/";
const MAX_FILE_BYTES: u64 = 8 << 20;
const LISTED_FILES: usize = 200;
const NOT_IN_PATHS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

pub(crate) struct Resource {
    pub uri: String,
    pub name: String,
    pub description: Option<&'static str>,
    pub size: Option<u64>,
    pub media_type: Option<&'static str>,
}

impl Resource {
    fn fixed(uri: impl Into<String>, name: &str, description: &'static str) -> Self {
        Self {
            uri: uri.into(),
            name: name.into(),
            description: Some(description),
            size: None,
            media_type: None,
        }
    }
}

pub(crate) struct Contents {
    pub media_type: &'static str,
    /// Text, or else the bytes.
    pub body: Result<String, Vec<u8>>,
}

impl ToolSet {
    /// A resource shows nothing that the tools on offer could not.
    fn shows_files(&self) -> bool {
        [ToolGroup::Files, ToolGroup::Terminal, ToolGroup::Code].iter().any(|it| self.groups.contains(it))
    }

    pub(crate) async fn resources(&self) -> Result<Vec<Resource>> {
        let mut all =
            vec![Resource::fixed(POLICY, "policy", "What the sandbox allows: paths, network and limits.")];
        if self.shows_files() {
            all.push(Resource::fixed(
                PACKAGES_URI,
                "packages",
                "The Python version, and every installed package.",
            ));
            let session = self.context.fleet.get(None).await?;
            let entries = session.files().list(".".as_ref(), 2, 5 * LISTED_FILES as u32).await?;
            let is_noise = |name: &OsStr| {
                name.as_bytes().starts_with(b".") || name == "__pycache__" || name == "node_modules"
            };
            let files = entries.iter().filter(|it| it.kind == Entry::FILE && !it.path.iter().any(is_noise));
            all.extend(files.take(LISTED_FILES).map(|file| Resource {
                uri: format!("{FILES}{}", percent_encode(file.path.as_os_str().as_bytes(), NOT_IN_PATHS)),
                name: shown(&file.path),
                description: None,
                size: Some(file.size),
                media_type: type_by_name(&file.path),
            }));
        }
        Ok(all)
    }

    pub(crate) fn resource_templates(&self) -> Option<Resource> {
        let description = "Any file in the workspace, of up to 8 MiB. Only the top two levels are listed.";
        self.shows_files()
            .then(|| Resource::fixed(format!("{FILES}{{+path}}"), "workspace file", description))
    }

    pub(crate) async fn read_resource(&self, uri: &str) -> Result<Contents> {
        self.audit.record("resource_read", || json!({"uri": format!("{uri:.4096}")}))?;
        let session = self.context.fleet.get(None).await?;
        match (uri, uri.strip_prefix(FILES)) {
            (POLICY, _) => {
                let described = info::describe(session.sandbox()).await;
                Ok(Contents { media_type: "application/json", body: Ok(format!("{:#}", json!(described))) })
            }
            (PACKAGES_URI, _) if self.shows_files() => {
                Call { session: session.clone(), context: self.context.clone() }.prepared().await?;
                let python = session.python().survey().await?;
                let lines: String =
                    python.packages.iter().map(|(name, it)| format!("{name}=={it}\n")).collect();
                Ok(Contents {
                    media_type: "text/plain",
                    body: Ok(format!("# Python {}\n{lines}", python.version)),
                })
            }
            (_, Some(path)) if self.shows_files() => read_file(&session, path).await,
            _ => Err(ErrorCode::NotFound
                .because(format!("there is no resource {uri:.200}"))
                .advise("resources/list shows them")),
        }
    }
}

/// Only for text: a picture is known by its contents.
fn type_by_name(path: &Path) -> Option<&'static str> {
    match path.extension()?.to_str()? {
        "json" => Some("application/json"),
        "csv" => Some("text/csv"),
        "md" => Some("text/markdown"),
        "py" => Some("text/x-python"),
        "txt" => Some("text/plain"),
        _ => None,
    }
}

async fn read_file(session: &Session, encoded: &str) -> Result<Contents> {
    let name: Vec<u8> = percent_decode_str(encoded).collect();
    let path = Path::new(OsStr::from_bytes(&name));
    if !path.components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(
            ErrorCode::OutsideWorkspace.because(format!("{encoded:.200} is not a path in the workspace"))
        );
    }
    let (bytes, size) = session.files().read_part(&Path::new(".").join(path), 0, MAX_FILE_BYTES).await?;
    if size > MAX_FILE_BYTES {
        return Err(ErrorCode::TooLarge
            .because(format!("{} has {size} bytes, and a resource has at most 8 MiB", path.display()))
            .advise("work on it with the tools"));
    }
    let binary = picture_type(&bytes).unwrap_or("application/octet-stream");
    let body =
        if bytes.contains(&0) { Err(bytes) } else { String::from_utf8(bytes).map_err(|it| it.into_bytes()) };
    let text = type_by_name(path).unwrap_or("text/plain");
    Ok(Contents { media_type: if body.is_ok() { text } else { binary }, body })
}
