//! Tests with a guest that lies, over a pipe: the host neither panics, hangs nor grows.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::{Session, launch};
use crate::audit::WarningKind;
use crate::backend::native::Native;
use crate::backend::{Backend, BoxFuture, Capabilities, Launch, Launched};
use crate::error::Result;
use crate::guest::wire::{
    self, Blob, CHUNK, CONTROL, MAX_HOST_FRAME, Outcome, Request, Stage, Stream, ToGuest, ToHost,
};
use crate::plan::{Plan, Workspace};
use crate::policy::Config;
use crate::sandbox::{Command, Killed, Sandbox};

/// Only a hang takes this long.
const HANG: Duration = Duration::from_secs(120);

/// What a guest answers to a message.
type Script = Arc<dyn Fn(&ToGuest) -> Vec<ToHost> + Send + Sync>;

/// A real launch, whose stream leads to a script.
struct Liar(Script, Workspace);

impl Backend for Liar {
    fn capabilities(&self) -> Capabilities {
        Capabilities { workspace: self.1, ..Native::new(Default::default()).capabilities() }
    }

    fn launch<'a>(&'a self, plan: &'a Arc<Plan>, launch: Launch) -> BoxFuture<'a, Result<Launched>> {
        let (ours, theirs) = tokio::io::duplex(CHUNK);
        tokio::spawn(play(self.0.clone(), theirs));
        let (reader, writer) = tokio::io::split(ours);
        Box::pin(async {
            let real = Native::new(Default::default()).launch(plan, launch).await?;
            Ok(Launched { reader: Box::new(reader), writer: Box::new(writer), ..real })
        })
    }
}

async fn play(script: Script, mut stream: DuplexStream) -> std::io::Result<()> {
    stream.write_all(&wire::GREETING).await?;
    stream.read_exact(&mut [0; wire::GREETING.len()]).await?;
    loop {
        let mut frame = vec![0; 4 + stream.read_u32_le().await? as usize];
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_le_bytes());
        stream.read_exact(&mut frame[4..]).await?;
        let (channel, message) = wire::take_frame(&mut &frame[..], MAX_HOST_FRAME).unwrap().unwrap();
        let is_setup = matches!(message, ToGuest::Setup { .. });
        let mut answer = Vec::new();
        match is_setup {
            true => wire::put_frame(CONTROL, &ToHost::Ready, &mut answer),
            false => script(&message).iter().for_each(|it| wire::put_frame(channel, it, &mut answer)),
        }
        stream.write_all(&answer).await?;
    }
}

async fn begin(liar: Liar, config: &Config) -> Session {
    let sandbox =
        Sandbox::begin(launch::start(&liar, config, None, Default::default()).await.unwrap()).await.unwrap();
    sandbox.proved().await.unwrap();
    Session::new(sandbox)
}

async fn launch(script: impl Fn(&ToGuest) -> Vec<ToHost> + Send + Sync + 'static) -> Session {
    let policy = Config::builder().build().unwrap();
    let sandbox = begin(Liar(Arc::new(script), Workspace::Mounted), &policy).await;
    sandbox.sandbox().link().set_silence_timeout(Duration::from_millis(100));
    sandbox
}

async fn in_time<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(HANG, work).await.expect("the host hangs")
}

fn started() -> ToHost {
    ToHost::Started { pid: 2, cwd: "/".into() }
}

fn data(bytes: Vec<u8>) -> ToHost {
    ToHost::Data { stream: Stream::Stdout, bytes: Blob(bytes) }
}

fn is_spawn(message: &ToGuest) -> bool {
    matches!(message, ToGuest::Open { request: Request::Spawn { .. } })
}

#[tokio::test]
async fn every_call_ends_although_the_guest_falls_silent() {
    let sandbox = launch(|message| is_spawn(message).then(started).into_iter().collect()).await;
    let (local, brief) = (tempfile::tempdir().unwrap(), Duration::from_millis(10));
    let job = sandbox.jobs().unwrap().add(
        "",
        sandbox.start(Command::script("").timeout(brief)).await.ok().unwrap(),
        true,
    );
    let (ran, (), read, written, pulled, pushed) = in_time(async {
        tokio::join!(
            sandbox.run(Command::shell("").timeout(brief)),
            job.finished(),
            sandbox.read_file("a"),
            sandbox.write_file("a", vec![0; 1 << 20]),
            sandbox.pull("a", local.path().join("a")),
            sandbox.push(local.path(), "a"),
        )
    })
    .await;
    assert_eq!(ran.unwrap().status.killed, Some(Killed::Timeout));
    assert_eq!(job.state().ending.as_ref().unwrap().killed, Some(Killed::Timeout));
    for error in [read.err(), written.err(), pulled.err(), pushed.err()] {
        assert!(error.unwrap().to_string().contains("did not answer"));
    }
    in_time(sandbox.close()).await.unwrap();
}

#[tokio::test]
async fn an_endless_answer_is_cut_off_at_its_limit() {
    let sent = Arc::new(AtomicU64::new(0));
    let counter = sent.clone();
    let sandbox = launch(move |message| {
        let more = matches!(message, ToGuest::Open { .. } | ToGuest::Credit { .. });
        counter.fetch_add(CHUNK as u64 * u64::from(more), Ordering::Relaxed);
        more.then(|| data(vec![0; CHUNK])).into_iter().collect()
    })
    .await;
    sandbox.sandbox().link().set_silence_timeout(HANG);
    assert!(in_time(sandbox.files().read_part("a".as_ref(), 0, 1 << 20)).await.is_err());
    assert!(in_time(sandbox.files().list("a".as_ref(), 1, 100)).await.is_err());
    assert!(sent.load(Ordering::Relaxed) < 3 << 20);
}

#[tokio::test]
async fn every_call_ends_whatever_the_guest_answers() {
    let local = tempfile::tempdir().unwrap();
    for seed in 0..12 {
        let random = std::sync::Mutex::new(TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]));
        let sandbox = launch(move |message| {
            let mut random = random.lock().unwrap();
            let mut number = || random.next_u64().checked_shr(random.next_u32() % 72).unwrap_or(u64::MAX);
            let mut lie = || match number().count_ones() % 8 {
                0 => ToHost::Started { pid: number() as u32, cwd: "\n\u{1b}[2J/../..".into() },
                1 => data(number().to_le_bytes().repeat(3)),
                2 => ToHost::Credit { bytes: number() as u32 },
                3 => ToHost::Finished { outcome: Outcome::Done { size: number() } },
                4 => ToHost::Finished { outcome: Outcome::Signaled { signal: number() as u8 } },
                5 => ToHost::Finished {
                    outcome: Outcome::Failed { stage: Stage::Execute, errno: number() as i32 },
                },
                6 => ToHost::OverMemory,
                _ => ToHost::Ready,
            };
            let is_request = matches!(message, ToGuest::Open { .. });
            if is_request { vec![lie(), data(vec![0xff]), ToHost::Closed] } else { Vec::new() }
        })
        .await;
        in_time(async {
            for _ in 0..8 {
                let ran = sandbox.run(Command::shell("")).await;
                assert!(ran.ok().is_none_or(|output| output.stdout.len() <= 1));
                assert!(sandbox.read_file("a").await.ok().is_none_or(|bytes| bytes.is_empty()));
                assert!(
                    sandbox
                        .files()
                        .list("a".as_ref(), 1, 9)
                        .await
                        .ok()
                        .is_none_or(|entries| entries.is_empty())
                );
                assert!(sandbox.pull("a", local.path().join("a")).await.is_err());
            }
            assert!(sandbox.is_running());
            sandbox.close_or_warn().await;
        })
        .await;
    }
    assert_eq!(crate::host::children(local.path()).count(), 0);
}

#[tokio::test]
async fn closing_fails_if_the_last_changes_do_not_come_back() {
    let refuse = |_: &ToGuest| {
        let outcome = Outcome::Failed { stage: Stage::Prepare, errno: libc::EIO };
        vec![ToHost::Finished { outcome }, ToHost::Closed]
    };
    let workspace = tempfile::tempdir().unwrap();
    let policy = Config::builder().workspace(workspace.path()).build().unwrap();
    let sandbox = begin(Liar(Arc::new(refuse), Workspace::Copied), &policy).await;
    assert_eq!(in_time(sandbox.take_warnings()).await.last().unwrap().kind(), WarningKind::LostChanges);
    // There is no copy left to try, and the earlier failure must not be forgotten.
    sandbox.sandbox().link().end("it has died");
    let error = in_time(sandbox.close()).await.unwrap_err();
    assert!(error.to_string().contains("were not copied back") && !sandbox.is_running(), "{error}");
}
