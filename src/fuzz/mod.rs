//! An entry point for each parser of bytes that a sandbox or a client controls.
//!
//! Each panics if the parser does, or breaks one of its promises. `scripts/fuzz` drives them with
//! libFuzzer, and the test below with seeded changes to their samples. A module whose parsers are private
//! has a `fuzz.rs` of its own.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a panic is how a target reports a finding")]

mod archive;
mod guest;
mod rpc;

pub use crate::fuzz_target::Target;

/// All that this build has.
pub fn targets() -> Vec<Target> {
    [
        guest::TARGETS,
        archive::TARGETS,
        rpc::TARGETS,
        crate::checkpoint::fuzz::TARGETS,
        crate::checkpoint::reftable_fuzz::TARGETS,
        crate::gateway::fuzz::TARGETS,
        crate::gateway::ssh_agent_fuzz::TARGETS,
        #[cfg(feature = "secrets")]
        crate::gateway::opened::fuzz::TARGETS,
        crate::session::interpreter::fuzz::TARGETS,
        crate::host::git::fuzz::TARGETS,
        #[cfg(feature = "images")]
        crate::image::fuzz::TARGETS,
        #[cfg(feature = "wrap")]
        crate::server::wrap::fuzz::TARGETS,
    ]
    .concat()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    /// Overwrites, inserts, removes or repeats a few bytes, or cuts the input short.
    fn change(mut input: Vec<u8>, changes: Vec<(u8, Index, Index, u8)>) -> Vec<u8> {
        for (kind, at, other, byte) in changes {
            let (at, other) = (at.index(input.len() + 1), other.index(input.len() + 1));
            let few = at..input.len().min(at + usize::from(byte % 16));
            match kind {
                0..=2 => input.get_mut(at).into_iter().for_each(|it| *it = byte),
                3 => input.insert(at, byte),
                4 => drop(input.drain(few)),
                5 | 6 => drop(input.splice(other..other, input[few].to_vec())),
                _ => input.truncate(at),
            }
        }
        input
    }

    #[test]
    fn every_parser_keeps_its_promises_on_damaged_samples() {
        for target in super::targets() {
            let byte = prop_oneof![any::<u8>(), select(b"\0\x01\xff\r\n \"\\/.:[{".to_vec())];
            let changes = prop::collection::vec((0..8u8, any::<Index>(), any::<Index>(), byte), 0..4);
            let inputs = (select((target.samples)()), changes).prop_map(|(it, changes)| change(it, changes));
            let config =
                Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(500) };
            let outcome = TestRunner::new(config).run(&inputs, |input| {
                (target.run)(&input);
                Ok(())
            });
            assert!(outcome.is_ok(), "{}: {outcome:?}", target.name);
        }
    }
}
