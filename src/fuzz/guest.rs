//! What a guest sends: its frames, the link that takes them, and the session that carries them from another machine.

use std::path::PathBuf;

use tokio::io::AsyncWriteExt;

use crate::fuzz_target::{Target, block_on, in_pieces, streams};
use crate::guest::wire::listing::Stamp;
use crate::guest::wire::session::Session;
use crate::guest::wire::{
    self, Blob, Change, ChangeKind, Entry, EntryKind, MAX_GUEST_FRAME, Outcome, Request, Stage, Status,
    Stream, ToGuest, ToHost, Usage, WINDOW, Wire,
};
use crate::link::Link;
use crate::sandbox::Command;

pub(super) const TARGETS: &[Target] = &[
    Target { name: "wire", run: values, samples: encoded_values },
    Target { name: "link", run: link, samples: || streams([conversation()]) },
    Target { name: "session", run: session, samples: records },
];

/// Whatever decodes has just one encoding.
fn values(input: &[u8]) {
    fn check<T: Wire>(input: &[u8]) {
        let (mut rest, mut again) = (input, Vec::new());
        if let Some(value) = T::take(&mut rest) {
            value.put(&mut again);
            assert_eq!(again, input[..input.len() - rest.len()]);
        }
    }
    check::<ToHost>(input);
    check::<ToGuest>(input);
    check::<Entry>(input);
    check::<Status>(input);
    check::<Change>(input);
    check::<Usage>(input);
    check::<((Blob, Vec<PathBuf>), Vec<(PathBuf, Stamp)>)>(input);
}

fn encoded(value: impl Wire) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.put(&mut bytes);
    bytes
}

fn encoded_values() -> Vec<Vec<u8>> {
    let status = Status {
        path: "a".into(),
        mode: 0o120777,
        size: 1,
        modified: (2, 3),
        owner: "user".into(),
        group: "user".into(),
        target: Some(("b".into(), Some(0o644))),
        labels: vec![("k".into(), "v".into())],
    };
    let files = vec![(PathBuf::from("a/b"), Stamp { mode: 0o100644, size: 1, changed: 2 })];
    let others = [
        encoded(ToGuest::Open { request: command() }),
        encoded(Entry { path: "a".into(), kind: EntryKind::File, size: 1 }),
        encoded(Change::Seen { kind: ChangeKind::Written, name: "a".into(), status: Some(status.clone()) }),
        encoded(status),
        encoded(((Blob(vec![7]), vec![PathBuf::from("closed")]), files)),
    ];
    messages().into_iter().map(encoded).chain(others).collect()
}

fn command() -> Request {
    Request::Spawn { spawn: Command::script("true").into() }
}

fn messages() -> [ToHost; 11] {
    [
        ToHost::Refused { reason: "no".into() },
        ToHost::Started { pid: 2, cwd: "/w".into() },
        ToHost::Data { stream: Stream::Stderr, bytes: Blob(b"text".into()) },
        ToHost::Credit { bytes: 4 },
        ToHost::InputClosed,
        ToHost::OverMemory,
        ToHost::TimedOut,
        ToHost::Exhausted { shortage: wire::Shortage::Space { path: "/w".into() } },
        ToHost::Finished { outcome: Outcome::Failed { stage: Stage::Execute, errno: 2 } },
        ToHost::Closed,
        ToHost::Panicked { location: "a.rs:1:2".into(), message: "no".into() },
    ]
}

fn conversation() -> Vec<u8> {
    let mut frames = Vec::new();
    messages()
        .iter()
        .for_each(|message| (0..2).for_each(|channel| wire::put_frame(channel, message, &mut frames)));
    frames
}

/// The link ends with its stream, and hands on only what was sent, within the window.
fn link(input: &[u8]) {
    let (stream, pieces) = in_pieces(input);
    let (mut rest, mut sent) = (stream, Vec::new());
    while let Ok(Some(frame)) = wire::take_frame::<ToHost>(&mut rest, MAX_GUEST_FRAME) {
        sent.push(frame);
    }
    block_on(async {
        let (ours, mut theirs) = tokio::io::duplex(256);
        let (link, control) = Link::start(Box::new(ours), Box::new(tokio::io::sink()));
        let channels = [control, link.open(command()).unwrap(), link.open(command()).unwrap()];
        theirs.write_all(&wire::GREETING).await.unwrap();
        for piece in pieces {
            let _ = theirs.write_all(piece).await;
        }
        drop(theirs);
        link.ended().await;
        for (number, mut channel) in (0..).zip(channels) {
            let (mut own, mut data) = (sent.iter().filter(|(to, _)| *to == number), 0);
            while let Ok(message) = channel.next().await {
                assert!(own.any(|(_, it)| *it == message));
                data += if let ToHost::Data { bytes, .. } = message { bytes.0.len() } else { 0 };
            }
            assert!(data <= WINDOW as usize);
        }
    });
}

/// Each step is a byte that says what happens, a length, and that many bytes.
fn session(mut input: &[u8]) {
    let (mut end, mut data, mut pushed, mut received) = (Session::default(), Vec::new(), 0, 0);
    while let Some(&[step, length]) = input.split_off(..2) {
        let bytes = input.split_off(..usize::from(length)).unwrap_or_default();
        match step % 5 {
            0 => {
                received += bytes.len();
                if end.receive(bytes, &mut data).is_err() {
                    return;
                }
            }
            1 => {
                pushed += bytes.len();
                end.push(bytes);
            }
            2 => assert!(end.next_record().len() <= size_of::<u32>() + size_of::<u64>() + pushed),
            3 => end.new_connection(),
            _ => end.beat(),
        }
        assert!(data.len() <= received);
    }
}

fn records() -> Vec<Vec<u8>> {
    let arrives = |acknowledged: u64, data: &[u8]| {
        [&[0, 12 + data.len() as u8], &encoded((data.len() as u32, acknowledged))[..], data].concat()
    };
    let (push, send, reconnect) = (b"\x01\x04abcd".to_vec(), vec![2, 0], vec![3, 0]);
    let steps =
        [&push, &send, &arrives(0, b""), &send, &arrives(2, b"xy"), &reconnect, &send, &arrives(4, b"")];
    vec![steps.map(Vec::as_slice).concat()]
}
