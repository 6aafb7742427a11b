//! The library's public API, on the real kernel.

#![allow(clippy::unwrap_used)]

#[cfg(all(feature = "e2b", feature = "serve"))]
mod copied;
mod reference;
#[cfg(feature = "secrets")]
mod secrets;

use std::path::Path;
use std::time::{Duration, SystemTime};

use serde_json::json;
use tideyard::{
    Backend, Command, ErrorCode, Isolation, IsolationLevel, Killed, Policy, Sandbox, SideEffect, ToolGroup,
    ToolSet, WarningKind,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

async fn sandbox() -> Sandbox {
    Sandbox::launch(&Policy::builder().build().unwrap()).await.unwrap()
}

/// A `sleep` that can be told from every other on the host.
struct Sleeper(String);

impl Sleeper {
    fn new(tag: u32) -> Self {
        Self(format!("9{tag}.{}", std::process::id()))
    }

    fn is_alive(&self) -> bool {
        let wanted = format!("sleep\0{}\0", self.0);
        let is_it = |entry: std::fs::DirEntry| {
            std::fs::read(entry.path().join("cmdline")).is_ok_and(|it| it == wanted.as_bytes())
        };
        std::fs::read_dir("/proc").unwrap().flatten().any(is_it)
    }

    async fn becomes(&self, alive: bool) {
        for _ in 0..2000 {
            if self.is_alive() == alive {
                return;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        assert_eq!(self.is_alive(), alive);
    }
}

#[tokio::test]
async fn no_file_is_written_once_the_workspace_has_been_replaced() {
    let top = tempfile::tempdir().unwrap();
    let (project, old) = (top.path().join("project"), top.path().join("old"));
    std::fs::create_dir(&project).unwrap();
    let policy = Policy::builder().workspace(&project).fresh_home(true).build().unwrap();
    let sandbox = Sandbox::launch(&policy).await.unwrap();
    sandbox.write_file("first", "x").await.unwrap();
    std::fs::rename(&project, &old).and_then(|()| std::fs::create_dir(&project)).unwrap();
    assert_eq!(sandbox.write_file("second", "x").await.unwrap_err().code(), ErrorCode::SandboxNotRunning);
    assert!(old.join("first").exists() && !old.join("second").exists());
}

#[tokio::test]
async fn run_returns_both_streams_and_the_code() {
    let command =
        Command::shell("cat; echo $1 $WORD $PWD >&2; exit 3").arg("a b").env("WORD", "w").cwd("/tmp");
    let input = vec![7; 3 << 20];
    let output = sandbox().await.run(command.input(input.clone())).await.unwrap();
    assert!(output.stdout == input);
    assert_eq!(
        (&output.stderr[..], output.status.code, output.status.success()),
        (&b"a b w /tmp\n"[..], 3, false)
    );
}

#[tokio::test]
async fn a_missing_program_is_an_error_and_the_sandbox_goes_on() {
    let sandbox = sandbox().await;
    assert_eq!(sandbox.run(Command::new("no-such-program")).await.unwrap_err().code(), ErrorCode::NotFound);
    assert!(sandbox.run(Command::new("true")).await.unwrap().status.success());
}

#[tokio::test]
async fn a_timeout_kills_the_tree_and_keeps_the_output() {
    let (sandbox, sleeper) = (sandbox().await, Sleeper::new(1));
    let command = Command::shell(format!("echo early; setsid sleep {0} & sleep {0}", sleeper.0));
    let output = sandbox.run(command.timeout(Duration::from_secs(2))).await.unwrap();
    assert_eq!((&output.stdout[..], output.status.killed), (&b"early\n"[..], Some(Killed::Timeout)));
    sleeper.becomes(false).await;
}

#[tokio::test]
async fn a_child_streams_both_ways() {
    let mut child = sandbox().await.spawn(Command::new("cat")).await.unwrap();
    let (mut stdin, mut stdout) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    for word in [b"one", b"two"] {
        let mut echo = [0; 3];
        stdin.write_all(word).await.unwrap();
        stdout.read_exact(&mut echo).await.unwrap();
        assert_eq!(&echo, word);
    }
    drop(stdin);
    assert!(child.wait().await.unwrap().success());
}

#[tokio::test]
async fn dropping_a_child_kills_it() {
    let (sandbox, sleeper) = (sandbox().await, Sleeper::new(2));
    let child = sandbox.spawn(Command::new("sleep").arg(&sleeper.0)).await.unwrap();
    sleeper.becomes(true).await;
    drop(child);
    sleeper.becomes(false).await;
    assert!(sandbox.is_running());
}

#[test]
fn dropping_a_sandbox_ends_it_with_or_without_a_runtime() {
    for (tag, runtime_stays) in [(3, true), (4, false)] {
        let (runtime, sleeper) =
            (tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(), Sleeper::new(tag));
        let sandbox = runtime.block_on(async {
            let sandbox = sandbox().await;
            sandbox.run(Command::shell(format!("sleep {} &", sleeper.0))).await.unwrap();
            sleeper.becomes(true).await;
            sandbox
        });
        let _idle = runtime_stays.then_some(runtime);
        drop(sandbox);
        assert!(!sleeper.is_alive());
    }
}

#[tokio::test]
async fn a_tree_makes_the_round_trip() {
    let (sandbox, host) = (sandbox().await, tempfile::tempdir().unwrap());
    std::fs::create_dir_all(host.path().join("in/empty")).unwrap();
    std::fs::write(host.path().join("in/file"), "abc").unwrap();
    assert_eq!(sandbox.push(host.path().join("in"), "tree").await.unwrap(), 3);
    sandbox.run(Command::shell("echo d >> tree/file; ln -s /etc tree/out")).await.unwrap();

    let out = host.path().join("new/out");
    assert_eq!(sandbox.pull("tree", &out).await.unwrap(), 5);
    assert_eq!(std::fs::read_to_string(out.join("file")).unwrap(), "abcd\n");
    assert!(out.join("empty").is_dir() && !out.join("out").is_symlink());
    let warning = sandbox.take_warnings().await.remove(0);
    assert!(warning.kind() == WarningKind::Files && warning.to_string().ends_with(": out"), "{warning}");
}

#[tokio::test]
async fn a_lifetime_can_be_moved_but_not_past_the_policys() {
    let sandbox = Sandbox::launch(&Policy::builder().lifetime(Duration::from_secs(600)).build().unwrap())
        .await
        .unwrap();
    assert!(sandbox.expires_at().unwrap() > SystemTime::now() + Duration::from_secs(500));
    assert_eq!(
        sandbox.extend(Duration::from_secs(601)).await.unwrap_err().code(),
        ErrorCode::PermissionDenied
    );
    sandbox.extend(Duration::from_millis(200)).await.unwrap();
    let error = sandbox.run(Command::new("sleep").arg("60")).await.unwrap_err();
    assert!(
        error.code() == ErrorCode::SandboxNotRunning && error.to_string().contains("lifetime"),
        "{error}"
    );
}

/// Programs share these between tasks, so losing a bound would break them.
#[tokio::test]
async fn handles_and_their_futures_can_move_to_another_task() {
    fn shared<T: Send + Sync + std::fmt::Debug + 'static>(value: T) -> T {
        value
    }
    let task = tokio::spawn(async {
        let policy = shared(shared(Policy::builder()).build().map_err(shared)?);
        let tools = shared(shared(ToolSet::builder(policy.clone())).groups([ToolGroup::Files]).build()?);
        let written = shared(tools.call("write_file", json!({"path": "f", "content": "a"})).await?);
        assert_eq!(tools.close().await, []);

        let (sandbox, host) = (shared(Sandbox::launch(&policy).await?), tempfile::tempdir().unwrap());
        sandbox.write_file("f", written.structured["size"].to_string()).await?;
        sandbox.pull("f", host.path().join("f")).await?;
        sandbox.push(host.path().join("f"), "g").await?;
        shared(sandbox.spawn(shared(Command::shell("cat f >> g"))).await?).wait().await?;
        let output = shared(sandbox.run(Command::shell("cat g")).await?);
        sandbox.close().await?;
        Ok::<_, tideyard::Error>(output.stdout)
    });
    assert_eq!(task.await.unwrap().unwrap(), b"11");
}

#[test]
fn the_builder_reports_its_first_mistake() {
    for (builder, word) in [
        (Policy::builder().allow_host("https://a.test").allow_host("b c"), "https://a.test"),
        (Policy::builder().workspace("/no/such/place"), "/no/such/place"),
        (Policy::builder().memory(1), "memory"),
        (Policy::builder().credential("E2B_KEY", "k"), "`E2B_API_KEY`"),
        (Policy::builder().python_version("2.7"), "python_version"),
        (Policy::builder().env("A=B", "c"), "A="),
        (Policy::builder().mount_volume("data", "/usr/bin"), "system path"),
    ] {
        let error = builder.build().unwrap_err();
        assert!(error.code() == ErrorCode::InvalidArgument && error.to_string().contains(word), "{error}");
    }
}

#[tokio::test]
async fn a_tool_set_reuses_one_sandbox_for_calls_that_overlap() {
    let tools =
        ToolSet::builder(Policy::builder().build().unwrap()).groups([ToolGroup::Terminal]).build().unwrap();
    let effect = |name| tools.tools().iter().find(|tool| tool.name == name).map(|tool| tool.side_effect);
    assert_eq!(
        [effect("run_command"), effect("read_output"), effect("read_file")],
        [Some(SideEffect::Execute), Some(SideEffect::ReadOnly), None]
    );

    // The first can end only if the second runs meanwhile, and in the same sandbox.
    let run = |command: &str| tools.call("run_command", json!({"command": command}));
    let (first, _) =
        tokio::try_join!(run("until [ -e flag ]; do sleep 0.01; done; echo met"), run("touch flag")).unwrap();
    assert_eq!(first.structured["output"], "met\n");
    assert_eq!(tools.sandbox().await.unwrap().workspace(), Path::new("/workspace"));

    assert_eq!(tools.close().await, []);
    assert_eq!(run("true").await.unwrap_err().code(), ErrorCode::SandboxNotRunning);
}

#[tokio::test]
async fn a_killed_child_can_be_waited_for_without_reading_its_output() {
    let mut child =
        sandbox().await.spawn(Command::new("yes").timeout(Duration::from_millis(300))).await.unwrap();
    assert_eq!(child.wait().await.unwrap().killed, Some(Killed::Timeout));
}

#[tokio::test]
async fn a_pull_does_not_open_up_an_existing_file() {
    use std::os::unix::fs::PermissionsExt;
    let (sandbox, secret) = (sandbox().await, tempfile::NamedTempFile::new().unwrap());
    sandbox.run(Command::shell("echo new > f; chmod 777 f")).await.unwrap();
    sandbox.pull("f", secret.path()).await.unwrap();
    assert_eq!(secret.path().metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn turning_the_network_off_drops_the_allowed_hosts() {
    let tools = ToolSet::builder(Policy::builder().allow_host("a.test").network(false).build().unwrap())
        .build()
        .unwrap();
    assert!(tools.instructions().contains("no network"));
}

#[tokio::test]
async fn a_secrets_value_is_neither_inside_nor_in_debug_output() {
    let builder = Policy::builder().secret("A@a.test").secret_value("A", "canary-value").secret("B@b.test");
    let policy = builder.secret_from("B=command:echo canary-value").build().unwrap();
    let sandbox = Sandbox::launch(&policy).await.unwrap();
    let output = sandbox.run(Command::shell("test ${A%_*}${B%_*} = tideyardtideyard")).await.unwrap();
    assert!(output.status.success());
    assert!(!format!("{policy:?}").contains("canary"));
}

#[tokio::test]
async fn a_sandbox_tells_which_level_confines_it() {
    for level in [IsolationLevel::Namespaces, IsolationLevel::Landlock] {
        let sandbox = Sandbox::launch(&Policy::builder().isolation(level).build().unwrap()).await.unwrap();
        assert_eq!((sandbox.isolation(), sandbox.isolation_level()), (Isolation::Process, Some(level)));
    }
}

#[test]
fn a_tool_set_is_refused_at_once_for_what_its_back_end_cannot_do() {
    let policy = Policy::builder().runtime("runsc").build().unwrap();
    let error = ToolSet::builder(policy).build().err().unwrap();
    assert!(error.code() == ErrorCode::Unsupported && error.to_string().contains("--runtime"), "{error}");
}

#[test]
fn choices_read_and_print_as_on_the_command_line() {
    assert_eq!("e2b".parse(), Ok(Backend::E2b));
    assert_eq!(Killed::MemoryLimit.to_string(), "memory_limit");
    assert!("vm".parse::<Backend>().unwrap_err().to_string().contains("native, docker"));
}
