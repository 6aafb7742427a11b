//! Has the links that carry bulk take turns, so that however many do, a quiet one waits for about one slice.
//!
//! Only a link's own reading and writing wait here. All that makes or consumes its bytes is held back with it, by
//! the channels' credit.

use tokio::sync::Mutex;
use tokio::task::yield_now;

use crate::guest::wire::CHUNK;
use crate::workers;

/// Counts what one direction of a link has moved since its last turn.
#[derive(Default)]
pub(super) struct Turns(usize);

impl Turns {
    /// Once a slice has been moved, waits until the runtime has looked for other work, and done it.
    ///
    /// The future must be polled or dropped, since the other links wait for it.
    pub async fn moved(&mut self, bytes: usize) {
        /// First come, first served, and one for each round of the runtime.
        static QUEUE: Mutex<()> = Mutex::const_new(());
        self.0 += bytes;
        if self.0 >= CHUNK {
            self.0 = 0;
            // A program that embeds us may have several runtimes, and leave one standing.
            let _turn = if workers::is_enabled() { Some(QUEUE.lock().await) } else { None };
            yield_now().await;
        }
    }
}
