//! `tideyard serve`

use crate::error::{ErrorCode, Result};

#[derive(clap::Args)]
pub(super) struct Args {}

pub(super) async fn run(_: Args) -> Result<u8> {
    Err(ErrorCode::Unsupported.because("`tideyard serve` is not built yet"))
}
