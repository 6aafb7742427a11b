//! Refuses, by name, Containerfile syntax that the engine's builder would get wrong.
//!
//! Docker's API builds with the legacy builder; BuildKit would need a gRPC session with us. From Docker 23
//! on, that builder parses BuildKit's syntax and drops some of it: a heredoc gives an empty file, and
//! `--exclude` excludes nothing. Podman's builder fails on a flag that it lacks.

use std::path::Path;

use super::Kind;
use super::engine::Engine;
use crate::error::{ErrorCode, Result};
use crate::policy::image::{Containerfile, Instruction};

/// `--link` changes only how layers are cached, so it does no harm where it is dropped.
const LEGACY_FLAGS: [&str; 3] = ["--chown", "--from", "--link"];
const STANDARD_FRONTENDS: [&str; 2] = ["docker/dockerfile", "docker/dockerfile-upstream"];
const PODMAN_WITH_HEREDOCS: (u32, u32) = (4, 8);

pub(super) async fn check(engine: &Engine, path: &Path, file: &Containerfile) -> Result<()> {
    let heredoc = file.instructions.iter().find(|it| it.has_heredoc);
    let lacking = match (engine.kind, heredoc) {
        (Kind::Docker, _) => file.instructions.iter().find_map(|it| Some(on_line(it, &needs_buildkit(it)?))),
        (Kind::Podman, Some(it)) if engine.version().await? < PODMAN_WITH_HEREDOCS => {
            Some(on_line(it, "a heredoc"))
        }
        (Kind::Podman, _) => None,
    };
    let frontend = file.syntax.as_deref().filter(|name| !is_standard_frontend(name));
    let Some(what) = frontend.map(|name| format!("`# syntax={name:.100}`")).or(lacking) else {
        return Ok(());
    };
    let builder = if engine.kind == Kind::Docker { "Docker's legacy builder" } else { "this Podman" };
    Err(ErrorCode::Unsupported
        .because(format!("{} uses {what}, which {builder} does not support", path.display()))
        .advise("do without it, or build the image with BuildKit and name it with --image"))
}

fn on_line(instruction: &Instruction, what: &str) -> String {
    format!("{what} on line {}", instruction.line)
}

fn needs_buildkit(Instruction { verb, flags, arguments, has_heredoc, .. }: &Instruction) -> Option<String> {
    let mut names = flags.iter().filter_map(|flag| flag.split('=').next());
    let is_repository = |source: &String| {
        let address = source.trim_matches(['[', '"', ',']).split(['#', '?']).next().unwrap_or_default();
        ["git@", "git://", "ssh://"].iter().any(|start| address.starts_with(start))
            || (address.contains("://") && address.ends_with(".git"))
    };
    match verb.as_str() {
        _ if *has_heredoc => Some("a heredoc".into()),
        "ADD" if arguments.iter().any(is_repository) => Some("`ADD` of a git repository".into()),
        "ADD" | "COPY" | "RUN" => {
            names.find(|name| !LEGACY_FLAGS.contains(name)).map(|name| format!("`{verb} {name:.40}`"))
        }
        _ => None,
    }
}

fn is_standard_frontend(name: &str) -> bool {
    let repository = name.trim_start_matches("docker.io/").split([':', '@']).next().unwrap_or_default();
    STANDARD_FRONTENDS.contains(&repository)
}

/// The values of the `ARG`s that BuildKit and Podman define by themselves, and the legacy builder leaves
/// empty. Only those that the file declares are given, since the builder warns of others.
pub(super) fn platform_arguments(file: &Containerfile) -> Vec<(String, String)> {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let value = |name: &str| match name.strip_prefix("TARGET").or(name.strip_prefix("BUILD"))? {
        "OS" => Some("linux".into()),
        "ARCH" => Some(architecture.into()),
        "PLATFORM" => Some(format!("linux/{architecture}")),
        _ => None,
    };
    let declared = file.instructions.iter().filter(|it| it.verb == "ARG").flat_map(|it| &it.arguments);
    declared.filter_map(|name| Some((name.clone(), value(name)?))).collect()
}
