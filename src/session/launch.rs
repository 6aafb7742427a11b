//! What must be done before a caller's sandbox starts.

use std::os::fd::OwnedFd;

use super::{Session, packages, undo};
use crate::backend::Backend;
use crate::error::Result;
use crate::policy::Config;
use crate::progress::Progress;
use crate::sandbox::{Sandbox, WarmSandbox};

/// [`Launch`](crate::backend::Launch) explains `lent` and `progress`.
pub(crate) async fn start(
    backend: &dyn Backend,
    config: &Config,
    lent: Option<[Option<OwnedFd>; 3]>,
    progress: Progress,
) -> Result<WarmSandbox> {
    undo::checkpoint_first(config).await?;
    #[cfg(feature = "images")]
    let (config, _image) = &super::build::resolve(config, &progress).await?;
    WarmSandbox::start(backend, packages::into_image(config, backend)?, lent, progress).await
}

/// Returns once it has proved its confinement, and has the workspace.
pub(crate) async fn finish(warm: WarmSandbox) -> Result<Session> {
    warm.recheck_isolation().await?;
    let session = Session::new(Sandbox::begin(warm).await?);
    let (proof, link) = (session.sandbox().proved().await, session.sandbox().link());
    proof.map_err(|error| if session.lifetime().has_expired() { link.not_running() } else { error })?;
    session.copy_in().await.map(|()| session)
}
