//! Stops all of a sandbox's processes, until the host sends a byte or closes the request.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use super::processes::{fields, others};
use super::sys;

/// How long all processes together get to stop. One that waits for a disk stops when that has answered.
const TIMEOUT: Duration = Duration::from_secs(2);

/// A shell that saw its job stop would take the terminal back. So parents stop first, and go on last.
pub fn freeze(mut input: File, mut output: File) -> io::Result<()> {
    let runs =
        |pid| fields(pid, "stat").first().is_some_and(|state| !matches!(&**state, "T" | "t" | "Z" | "X"));
    let (mut stopped, deadline) = (Vec::new(), Instant::now() + TIMEOUT);
    loop {
        let known = stopped.len();
        for pid in others() {
            if stopped.contains(&pid) || !runs(pid) {
                continue;
            }
            sys::kill(pid, sys::SIGSTOP);
            stopped.push(pid);
            let given_up = deadline.min(Instant::now() + TIMEOUT / 20);
            while runs(pid) && Instant::now() < given_up {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        // Until a round finds none that was forked during the last.
        if stopped.len() == known {
            break;
        }
    }
    let waited = settle(&mut stopped, deadline + TIMEOUT)
        .and_then(|()| output.write_all(&[0]))
        .and_then(|()| input.read(&mut [0]));
    stopped.iter().rev().for_each(|pid| sys::kill(*pid, sys::SIGCONT));
    waited.map(drop)
}

/// Fails unless nothing can run until we continue it. Processes can continue each other, so all are stopped
/// again until no thread has run between two looks.
fn settle(stopped: &mut Vec<i32>, deadline: Instant) -> io::Result<()> {
    loop {
        let before = threads();
        for thread in before.iter().filter(|thread| !thread.state.starts_with(['T', 't', 'Z', 'X'])) {
            sys::kill(thread.process, sys::SIGSTOP);
            if !stopped.contains(&thread.process) {
                stopped.push(thread.process);
            }
        }
        // One in an uninterruptible wait stops before it returns from its call.
        if before.iter().all(|thread| !thread.state.starts_with(['R', 'S'])) && before == threads() {
            break;
        }
        if Instant::now() > deadline {
            return sys::refusal(sys::EBUSY);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    if others().into_iter().any(has_waking_timer) { sys::refusal(sys::EBUSY) } else { Ok(()) }
}

#[derive(PartialEq)]
struct Thread {
    process: i32,
    state: String,
    /// The kernel's counts of its context switches.
    switches: String,
}

fn threads() -> Vec<Thread> {
    let of = |process: i32| {
        let tasks = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
        tasks.map(move |task| {
            let status = fs::read(task.path().join("status")).unwrap_or_default();
            let status = String::from_utf8_lossy(&status);
            let state = status.lines().find_map(|line| line.strip_prefix("State:")).unwrap_or("R");
            let switches = status.lines().filter(|line| line.contains("ctxt_switches:")).collect();
            Thread { process, state: state.trim().into(), switches }
        })
    };
    others().into_iter().flat_map(of).collect()
}

/// A process that is killed can wake another, by the signal that its death sends.
fn has_waking_timer(pid: i32) -> bool {
    let timers = fs::read_to_string(format!("/proc/{pid}/timers")).unwrap_or_default();
    [sys::SIGCONT, sys::SIGKILL].iter().any(|signal| timers.contains(&format!("signal: {signal}/")))
}
