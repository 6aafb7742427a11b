//! What the fuzz entry points of all modules share.

/// One parser.
#[derive(Clone, Copy)]
pub struct Target {
    /// As `scripts/fuzz` takes it.
    pub name: &'static str,
    /// Tries one input.
    pub run: fn(&[u8]),
    /// Valid inputs to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}

/// For a parser of streams: the first byte says in pieces of what size the rest arrives.
pub(crate) fn in_pieces(input: &[u8]) -> (&[u8], std::slice::Chunks<'_, u8>) {
    let (size, stream) = input.split_first().unwrap_or((&0, &[]));
    (stream, stream.chunks(usize::from(*size) + 1))
}

/// Samples for [`in_pieces`].
pub(crate) fn streams<T: AsRef<[u8]>>(samples: impl IntoIterator<Item = T>) -> Vec<Vec<u8>> {
    samples.into_iter().map(|sample| [&[2], sample.as_ref()].concat()).collect()
}

#[allow(clippy::unwrap_used, reason = "a panic is how a target reports a finding")]
pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}
