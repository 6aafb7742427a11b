//! A layer's bytes, as they arrive. A download that breaks off, or that crawls, goes on in a new request.

use std::io::{self, BufRead, Read};
use std::time::{Duration, Instant};

use reqwest::{Response, StatusCode};
use sha2::{Digest, Sha256};

use super::repository::{REPLY_TIMEOUT, Repository};
use crate::error::{ErrorCode, Result, root_cause};
use crate::image::budget::past_limit;
use crate::image::manifest::{Layer, spelled};

/// How often one layer's download may break off.
const MAX_RESUMES: u32 = 5;
/// Of the size that a manifest may claim for a layer.
const MAX_LAYER_BYTES: u64 = 200 << 30;
/// What must arrive within each [`REPLY_TIMEOUT`] of waiting.
const MIN_PROGRESS_BYTES: usize = 64 << 10;

pub(super) struct Download<'a> {
    repository: &'a Repository,
    digest: String,
    size: u64,
    /// `None` once all has arrived, and matches the digest.
    response: Option<Response>,
    chunk: io::Cursor<Vec<u8>>,
    hash: Sha256,
    received: u64,
    /// How much is still to be passed over, of a reply that has begun again.
    repeated: u64,
    resumes: u32,
    pace: Pace,
}

/// Counts only the time spent waiting for the registry, since unpacking may be the slower side.
#[derive(Default)]
struct Pace {
    waited: Duration,
    bytes: usize,
}

impl Pace {
    fn time_left(&self) -> Duration {
        REPLY_TIMEOUT.saturating_sub(self.waited)
    }

    fn count(&mut self, waited: Duration, bytes: usize) {
        *self = match self.bytes + bytes {
            MIN_PROGRESS_BYTES.. => Self::default(),
            bytes => Self { waited: self.waited + waited, bytes },
        };
    }
}

impl<'a> Download<'a> {
    pub fn start(repository: &'a Repository, layer: &Layer) -> Result<Self> {
        if layer.size > MAX_LAYER_BYTES {
            return Err(ErrorCode::TooLarge
                .because(format!("a layer is larger than the limit of {} GiB", MAX_LAYER_BYTES >> 30))
                .advise("leave large data out of the image, and mount it"));
        }
        Ok(Self {
            repository,
            digest: layer.blob.clone(),
            size: layer.size,
            response: Some(repository.start_layer(&layer.blob)?),
            chunk: io::Cursor::default(),
            hash: Sha256::new(),
            received: 0,
            repeated: 0,
            resumes: 0,
            pace: Pace::default(),
        })
    }

    fn accept(&mut self, bytes: &[u8]) -> io::Result<()> {
        let (known, new) = bytes.split_at(self.repeated.min(bytes.len() as u64) as usize);
        self.repeated -= known.len() as u64;
        self.received += new.len() as u64;
        if self.received > self.size {
            return Err(past_limit(&format!(
                "it is larger than the {} bytes that its manifest says",
                self.size
            )));
        }
        self.hash.update(new);
        self.chunk = io::Cursor::new(new.to_vec());
        Ok(())
    }

    fn finish(&mut self) -> io::Result<()> {
        if spelled(self.hash.clone()) != self.digest {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "its contents do not match its digest"));
        }
        self.response = None;
        Ok(())
    }

    fn resume(&mut self, cause: &str) -> io::Result<()> {
        while self.resumes < MAX_RESUMES {
            std::thread::sleep(Duration::from_millis(100 << self.resumes));
            self.resumes += 1;
            if let Ok(response) = self.repository.in_time(self.repository.blob(&self.digest, self.received)) {
                self.repeated =
                    if response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { self.received };
                (self.response, self.pace) = (Some(response), Pace::default());
                return Ok(());
            }
        }
        let cause = format!("the download broke off: {cause}; try again");
        Err(io::Error::new(io::ErrorKind::ConnectionAborted, cause))
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.fill_buf()?.is_empty() {
            let Some(response) = &mut self.response else { break };
            let (began, time_left) = (Instant::now(), self.pace.time_left());
            let next = async { tokio::time::timeout(time_left, response.chunk()).await };
            let next = self.repository.runtime.block_on(next);
            match next {
                Ok(Ok(Some(bytes))) => {
                    self.pace.count(began.elapsed(), bytes.len());
                    self.accept(&bytes)?;
                }
                Ok(Ok(None)) => self.finish()?,
                Ok(Err(error)) => self.resume(&root_cause(&error.without_url()).to_string())?,
                Err(_) => {
                    let (least, seconds) = (MIN_PROGRESS_BYTES >> 10, REPLY_TIMEOUT.as_secs());
                    self.resume(&format!("it is slower than the limit of {least} KiB in {seconds} s"))?;
                }
            }
        }
        self.chunk.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trickle_runs_out_of_time_and_a_slow_line_does_not() {
        let time_left = |bytes_per_second| {
            let mut pace = Pace::default();
            (0..600).for_each(|_| pace.count(Duration::from_secs(1), bytes_per_second));
            pace.time_left()
        };
        assert_eq!(time_left(1), Duration::ZERO);
        assert!(time_left(4096) > REPLY_TIMEOUT / 2);
    }
}
