//! `tideyard wrap`

use crate::error::{ErrorCode, Result};

#[derive(clap::Args)]
pub(super) struct Args {}

pub(super) async fn run(_: Args) -> Result<u8> {
    Err(ErrorCode::Unsupported.because("`tideyard wrap` is not built yet"))
}
