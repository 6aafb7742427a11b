//! The flag that would give a sandbox what it lacks. Each is tried out on a plan before it is named.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, OFlags};

use super::sensitive::is_sensitive;
use crate::backend;
use crate::error::quoted;
use crate::host::confined::open_at;
use crate::host::hidden::Finder;
use crate::host::ids::IdMap;
use crate::plan::{Plan, Reason, Rootfs, Sight, Storage, Target, Workspace};
use crate::policy::network::Host;
use crate::policy::paths::{self, TEMPORARY_PATHS, is_system_path, normalize};
use crate::policy::{Policy, SandboxMode};
use crate::sandbox::Sandbox;

fn plan_with(sandbox: &Sandbox, policy: &Policy) -> Option<Plan> {
    let own = sandbox.plan();
    let target = Target { rootfs: own.rootfs, workspace: own.workspace, has_broker: own.brokered.is_some() };
    Plan::new(policy, target, &mut Storage::dry()).ok()
}

/// Whether this back end would take the flag, which is named without its dashes.
fn takes(sandbox: &Sandbox, flag: &str, value: &str) -> bool {
    sandbox.config().with_flag(flag, value.as_ref()).is_ok_and(|it| backend::select(&it).is_ok())
}

fn sight(plan: &Plan, path: &Path) -> Sight {
    plan.sight(path).map_or(Sight::Hidden, |it| it.sight)
}

/// The flag that grants `root`, if `path` then has what it lacks. Both are the host's.
fn grant(sandbox: &Sandbox, root: &Path, path: &Path, writes: bool) -> Option<String> {
    let (policy, real) = (sandbox.policy(), paths::real(root).ok()?);
    let is_hidden = |it: &Path| {
        policy.hide.globs.iter().any(|glob| it.ancestors().any(|it| glob.matches(it, it.is_dir())))
    };
    let is_off_limits =
        |it: &Path| is_sensitive(it) || is_hidden(it) || is_system_path(it) || it == Path::new("/tmp");
    if sandbox.plan().workspace == Workspace::Copied || is_off_limits(root) || is_off_limits(&real) {
        return None;
    }
    // A link that a sandbox could have made is refused. Of any other, the model need not learn the target.
    let (named, wider) = [root, &real].into_iter().find_map(|it| Some((it, policy.try_root(it, writes)?)))?;
    let (plan, needed) =
        (plan_with(sandbox, &wider)?, if writes { Sight::ThroughGit } else { Sight::ReadOnly });
    let flag = if writes { "--writable-root" } else { "--readable-root" };
    (sight(&plan, root).min(sight(&plan, path)) >= needed)
        .then(|| format!("{flag} {}", quoted(named.as_os_str())))
}

/// For an absolute path in the sandbox, if `--hide` hides it or something in it.
pub(crate) fn hidden(sandbox: &Sandbox, inside: &Path, counts_contents: bool) -> Option<String> {
    let hidden = Some(sandbox.hidden_so_far()).filter(|it| !it.hide.is_empty())?;
    let path = sandbox.plan().on_host(&normalize(inside));
    let name = path.strip_prefix(&sandbox.plan().host_workdir).unwrap_or(&path).display().to_string();
    let holds_one = counts_contents
        && !hidden.hide.holds_root(&path)
        && hidden.existing().any(|it| it.0.starts_with(&path));
    let is_there = hidden.existing().any(|it| path.starts_with(it.0));
    match is_there && Finder::new(hidden).hides(&path, path.is_dir()) {
        true => Some(format!("{name} is hidden on purpose (--hide), and cannot be read, changed or moved")),
        false => holds_one
            .then(|| format!("{name} holds a hidden file (--hide), and so cannot be moved or removed")),
    }
}

/// For an absolute path that the sandbox has not found, if the host has it.
pub(crate) fn unseen(sandbox: &Sandbox, inside: &Path) -> Option<String> {
    let path = sandbox.plan().on_host(&normalize(inside));
    let (metadata, seen) = (path.metadata().ok()?, sandbox.plan().sight(&path).ok()?);
    if seen.sight >= Sight::ReadOnly {
        return unseen_interpreter(sandbox, &seen.real);
    }
    if seen.sight != Sight::Private && seen.reason != Reason::NotGranted {
        return None;
    }
    // To connect to a socket is to write it.
    let flag = grant(sandbox, &path, &path, metadata.file_type().is_socket())?;
    Some(format!("the sandbox cannot see {}; {flag} grants it", path.display()))
}

/// The kernel reports a script as missing if its interpreter is.
fn unseen_interpreter(sandbox: &Sandbox, script: &Path) -> Option<String> {
    let is_hidden = Finder::new(sandbox.hidden_so_far()).hides(script, false);
    script.metadata().ok().filter(|it| it.is_file() && it.mode() & 0o111 != 0 && !is_hidden)?;
    let (file, _) = open_at(CWD, script, OFlags::NONBLOCK | OFlags::NOCTTY).ok()?;
    let mut start = [0; 256];
    let length = rustix::io::read(file, &mut start).ok()?;
    let line = start.get(..length)?.strip_prefix(b"#!")?.trim_ascii_start();
    let interpreter = Path::new(OsStr::from_bytes(line.split(u8::is_ascii_whitespace).next()?));
    let is_unseen = interpreter.is_absolute() && sight(sandbox.plan(), interpreter) < Sight::ReadOnly;
    is_unseen.then(|| unseen(sandbox, interpreter))?
}

/// For an absolute path outside the workspace that the sandbox could not write or make.
pub(crate) fn unwritable(sandbox: &Sandbox, inside: &Path) -> Option<String> {
    let (plan, policy) = (sandbox.plan(), sandbox.policy());
    let path = plan.on_host(&normalize(inside));
    let existing = path.ancestors().find(|it| it.exists())?;
    let root =
        policy.readable_roots.iter().map(|it| it.real.as_path()).filter(|it| path.starts_with(it)).max();
    // It can write there, if not to the host's file of that name.
    let is_own = |it: &Path| it == plan.home || TEMPORARY_PATHS.map(Path::new).contains(&it);
    // What is shown without a grant is a toolchain, whose programs the host runs.
    if path.starts_with(&plan.host_workdir)
        || (root.is_none()
            && plan.workspace == Workspace::Mounted
            && path.parent().is_some_and(is_own)
            && !path.is_dir())
        || (root.is_none() && plan.view.shows(existing))
        || sight(plan, existing) >= Sight::ThroughGit
    {
        return None;
    }
    let flag = grant(sandbox, root.unwrap_or(existing), &path, true)?;
    Some(format!("the sandbox cannot write {}; {flag} allows it", path.display()))
}

/// For a program that was not found, if the host's `PATH` has it.
pub(crate) fn missing_program(sandbox: &Sandbox, name: &str) -> Option<String> {
    if name.contains('/') {
        return unseen(sandbox, &sandbox.workspace().join(name));
    }
    if let Some(hint) = closed_programs(sandbox) {
        return Some(hint);
    }
    let is_program = |it: &PathBuf| {
        it.is_absolute() && it.is_file() && rustix::fs::access(it, rustix::fs::Access::EXEC_OK).is_ok()
    };
    let found_on =
        |path: &OsStr| Vec::from_iter(std::env::split_paths(path).map(|it| it.join(name)).filter(is_program));
    let program = found_on(&std::env::var_os("PATH")?).into_iter().next()?;
    if sandbox.plan().rootfs == Rootfs::Image {
        let flags = if sandbox.capabilities().builds_images { "--apt-package or --image" } else { "--image" };
        return Some(format!(
            "the sandbox has an image's programs, and not the host's; {flags} can give it {name}"
        ));
    }
    let on_own_path = found_on(sandbox.env().get(OsStr::new("PATH"))?);
    if let Some(shown) = on_own_path.iter().find(|it| sight(sandbox.plan(), it) >= Sight::ReadOnly) {
        return unseen(sandbox, shown);
    }
    let policy = sandbox.policy();
    let shows_it = |plan: Plan| sight(&plan, &program) >= Sight::ReadOnly;
    if !policy.toolchains && plan_with(sandbox, &policy.try_toolchains()).is_some_and(shows_it) {
        return Some(format!("{name} is one of the toolchains; start Tideyard without --no-toolchains"));
    }
    let flag = grant(sandbox, on_own_path.first()?, on_own_path.first()?, false)?;
    Some(format!("the sandbox cannot see the program {name}; {flag} grants it"))
}

/// For a program that was not found in an image whose installers have used root's home, as many do.
pub(crate) fn closed_programs(sandbox: &Sandbox) -> Option<String> {
    let (layers, home) = (sandbox.plan().layers.as_ref()?, Path::new("/root"));
    let directory =
        std::env::split_paths(sandbox.env().get(OsStr::new("PATH"))?).find(|it| it.starts_with(home))?;
    layers.find(home).filter(|it| it.1.mode() & 0o001 == 0 && IdMap::get().has_range())?;
    let flag = if sandbox.policy().allow_root { "" } else { ", which --allow-root gives" };
    Some(format!(
        "only root can enter {}, which is on the image's PATH; run its programs with `sudo`{flag}",
        directory.display()
    ))
}

/// For the first of these ports that the host listens on, and the sandbox may not reach.
pub(crate) fn closed_port(sandbox: &Sandbox, ports: &[u16]) -> Option<String> {
    /// Docker's, which would give the whole host away.
    const ENGINES: [u16; 2] = [2375, 2376];
    let listening = listening_ports();
    let is_closed = |port: u16| sandbox.policy().network.decide(&Host::Loopback, Some(port)).is_none();
    let port = ports.iter().find(|it| listening.contains(it) && is_closed(**it) && !ENGINES.contains(it))?;
    let rule = format!("localhost:{port}");
    let beside = if sandbox.config().forbids_network() { ", in place of --no-network," } else { "" };
    takes(sandbox, "allow-host", &rule).then(|| {
        format!(
            "the sandbox's localhost is its own; --allow-host {rule}{beside} leads that port to the host's"
        )
    })
}

/// Those of the host's at which a connection to its loopback arrives.
fn listening_ports() -> Vec<u16> {
    const LISTEN: &str = "0A";
    let tables =
        ["tcp", "tcp6"].map(|it| std::fs::read_to_string(format!("/proc/self/net/{it}")).unwrap_or_default());
    let port = |line: &str| {
        let mut fields = line.split_whitespace().skip(1);
        let (address, port) = fields.next()?.split_once(':')?;
        // The last word of the address, in this machine's byte order: any, 127.0.0.1 or ::1.
        let last = u32::from_str_radix(address.get(address.len().checked_sub(8)?..)?, 16).ok()?.to_ne_bytes();
        let is_local = matches!(last, [0, 0, 0, 0 | 1] | [127, 0, 0, 1]);
        u16::from_str_radix(port, 16).ok().filter(|_| is_local && fields.nth(1) == Some(LISTEN))
    };
    tables.iter().flat_map(|it| it.lines()).filter_map(port).collect()
}

pub(crate) fn no_root(sandbox: &Sandbox) -> Option<String> {
    let remedy = match sandbox.plan().rootfs {
        _ if sandbox.policy().allow_root => return None,
        _ if takes(sandbox, "allow-root", "true") => "--allow-root gives it a `sudo`",
        Rootfs::Host => "do without `sudo`, or use --allow-root without --isolation landlock",
        Rootfs::Image => "put what needs root into an --image",
    };
    Some(format!("commands cannot become root in this sandbox; {remedy}"))
}

/// For a package manager or the like that has failed, in a sandbox that has no system of its own, or only one id.
pub(crate) fn limited_root(sandbox: &Sandbox) -> Option<String> {
    let plan = sandbox.plan();
    if !plan.allow_root || !plan.is_built_here() {
        return None;
    }
    match plan.rootfs {
        Rootfs::Host => Some(
            "the system's programs and accounts are the host's, which not even root can change here; --image, as in \
             --image debian:12, gives the sandbox a system of its own"
                .into(),
        ),
        Rootfs::Image => IdMap::get().require_range("using any account or group but root").err().map(|it| it.to_string()),
    }
}

pub(crate) fn no_nesting(sandbox: &Sandbox) -> Option<String> {
    let remedy = match takes(sandbox, "allow-nested", "true") {
        _ if sandbox.policy().allow_nested => return None,
        true => "turn that one off, or start Tideyard with --allow-nested",
        false => "turn that one off",
    };
    Some(format!("a program cannot build a sandbox of its own inside this one; {remedy}"))
}

/// For a refused write that no flag should or could allow.
pub(crate) fn no_remedy(sandbox: &Sandbox) -> String {
    let temporary = if sandbox.plan().workspace == Workspace::InPlace { "$TMPDIR" } else { "/tmp" };
    let workspace = match sandbox.policy().mode {
        SandboxMode::ReadOnly => String::new(),
        SandboxMode::WorkspaceWrite => format!("the workspace ({}), ", sandbox.workspace().display()),
    };
    let root = match sandbox.plan().layers.is_some() && !sandbox.policy().allow_root {
        true => ", or --allow-root and `sudo` to change the image's files",
        false => "",
    };
    format!(
        "only {workspace}{temporary}, the home and the writable roots can be written; use one of those{root}"
    )
}
