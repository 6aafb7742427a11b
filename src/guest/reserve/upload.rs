//! Holds the file operations that write to the same limits as commands. They fail, and are not killed.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::super::sys;
use super::pool::Volume;

/// How many bytes an operation may write to each device, and the error that it gets past that.
#[derive(Default)]
pub struct Allowance(pub Vec<(u64, u64, i32)>);

/// The input of an operation that writes to `path`.
pub struct Metered {
    input: File,
    left: u64,
    errno: i32,
}

impl Allowance {
    pub fn meter(&self, input: File, path: &Path) -> Metered {
        let device = path.ancestors().find_map(|it| Volume::open(it, false)).map(|it| it.device);
        let limits = self.0.iter().filter(|(of, ..)| Some(*of) == device);
        let (left, errno) =
            limits.map(|(_, bytes, errno)| (*bytes, *errno)).min().unwrap_or((u64::MAX, sys::ENOSPC));
        Metered { input, left, errno }
    }
}

impl Read for Metered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        self.left = self.left.checked_sub(length as u64).ok_or(io::Error::from_raw_os_error(self.errno))?;
        Ok(length)
    }
}
