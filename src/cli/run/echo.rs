//! Keeps a typed line from showing twice, when both the user's terminal and the command's echo it.

use std::collections::VecDeque;

/// A command that reads nothing echoes no more than its terminal holds.
const MAX_EXPECTED_BYTES: usize = 64 << 10;

/// The echo that is still to come from the command's terminal.
#[derive(Default)]
pub(super) struct Echo(VecDeque<u8>);

impl Echo {
    /// Takes input that the user has already seen.
    pub fn expect(&mut self, typed: &[u8]) {
        for &byte in typed {
            match byte {
                b'\t' | b'\n' | b' '.. => self.0.push_back(byte),
                control => self.0.extend([b'^', control + b'@']),
            }
        }
        self.0.truncate(MAX_EXPECTED_BYTES);
    }

    /// Returns the rest of the terminal's output.
    pub fn remove_from(&mut self, mut output: Vec<u8>) -> Vec<u8> {
        output.retain(|byte| self.0.pop_front_if(|expected| expected == byte).is_none());
        output
    }
}
