//! Tells the host of a panic. Nothing else would, since the guest's stderr is /dev/null.

use super::sys;
use super::wire::ToHost;

/// Keeps the report within one frame, and within one atomic write to a pipe.
const MAX_MESSAGE_CHARS: usize = 800;
const EXIT_CODE: i32 = 101;

/// From now on, a panic in any thread is passed to `report`, and then ends the process.
///
/// A fork inherits the hook without its descriptors, so it must call this again.
pub fn report_with(report: impl Fn(&ToHost) + Send + Sync + 'static) {
    std::panic::set_hook(Box::new(move |panic| {
        report(&ToHost::Panicked {
            location: panic.location().map(ToString::to_string).unwrap_or_default(),
            message: panic.payload_as_str().unwrap_or_default().chars().take(MAX_MESSAGE_CHARS).collect(),
        });
        // `abort` would raise a signal, which the kernel does not deliver to PID 1.
        sys::exit(EXIT_CODE)
    }));
}
