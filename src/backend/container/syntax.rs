//! Refuses, by name, Containerfile syntax that the engine's builder would get wrong.
//!
//! Docker's API builds with the legacy builder; BuildKit would need a gRPC session with us. Recent versions
//! of that builder parse BuildKit's syntax and drop some of it, so that a heredoc gives an empty file.
//! Podman's builder fails on a flag that it lacks.

use std::path::Path;

use super::Kind;
use super::engine::Engine;
use crate::error::{ErrorCode, Result};
use crate::policy::image::{Containerfile, Instruction, platform_argument};

/// `--link` changes only how layers are cached, so it does no harm where it is dropped.
const LEGACY_FLAGS: [&str; 3] = ["--chown", "--from", "--link"];
const PODMAN_WITH_HEREDOCS: (u32, u32) = (4, 8);
/// Earlier ones download the address as a file, as the legacy builder does.
const PODMAN_WITH_GIT_SOURCES: (u32, u32) = (5, 3);

pub(super) async fn check(engine: &Engine, path: &Path, file: &Containerfile) -> Result<()> {
    let podman = if engine.kind == Kind::Podman { Some(engine.version().await?) } else { None };
    let lacking = (file.instructions.iter())
        .find_map(|it| Some(format!("{} on line {}", unsupported(it, podman)?, it.line)));
    let frontend = file.foreign_frontend();
    let Some(what) = frontend.map(|name| format!("`# syntax={name:.100}`")).or(lacking) else {
        return Ok(());
    };
    let builder = if engine.kind == Kind::Docker { "Docker's legacy builder" } else { "this Podman" };
    Err(ErrorCode::Unsupported
        .because(format!("{} uses {what}, which {builder} does not support", path.display()))
        .advise("do without it, or build the image with BuildKit and name it with --image"))
}

/// `podman` is its version, or `None` for Docker.
fn unsupported(instruction: &Instruction, podman: Option<(u32, u32)>) -> Option<String> {
    let Instruction { verb, flags, arguments, heredocs, .. } = instruction;
    let lacks = |since| podman.is_none_or(|version| version < since);
    match verb.as_str() {
        _ if !heredocs.is_empty() && lacks(PODMAN_WITH_HEREDOCS) => Some("a heredoc".into()),
        "ADD" if arguments.iter().any(|it| is_repository(it)) && lacks(PODMAN_WITH_GIT_SOURCES) => {
            Some("`ADD` of a git repository".into())
        }
        "ADD" | "COPY" | "RUN" if podman.is_none() => {
            let mut names = flags.iter().filter_map(|flag| flag.split('=').next());
            names.find(|name| !LEGACY_FLAGS.contains(name)).map(|name| format!("`{verb} {name:.40}`"))
        }
        _ => None,
    }
}

fn is_repository(source: &str) -> bool {
    let address = source.trim_matches(['[', '"', ',']).split(['#', '?']).next().unwrap_or_default();
    ["git@", "git://", "ssh://"].iter().any(|start| address.starts_with(start))
        || (address.contains("://") && address.ends_with(".git"))
}

/// The values of the `ARG`s that BuildKit and Podman define by themselves, and the legacy builder leaves
/// empty. Only those that the file declares are given, since the builder warns of others.
pub(super) fn platform_arguments(file: &Containerfile) -> Vec<(String, String)> {
    let declared = file.instructions.iter().filter(|it| it.verb == "ARG").flat_map(|it| &it.arguments);
    declared.filter_map(|name| Some((name.clone(), platform_argument(name)?))).collect()
}
