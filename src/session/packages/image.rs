//! Leaves packages to a back end that installs them in its image, next to where they are needed.

use super::{Order, check_requested, name_of};
use crate::backend::Backend;
use crate::error::Result;
use crate::policy::Config;
use crate::policy::image::PipInstall;

/// The same config, with its packages in its image if the back end can put them there. Those from the
/// user's own files or index stay out: the builder would get others of the same names.
pub(crate) fn into_image(config: &Config, backend: &dyn Backend) -> Result<Config> {
    let (own, requested) = (&config.policy.packages, &config.policy.requested_packages);
    if !backend.installs_packages() || (own.is_empty() && requested.is_empty()) {
        return Ok(config.clone());
    }
    check_requested(requested)?;
    // The operator's pins hold for a caller's packages too, but for those that the caller names.
    let names: Vec<_> = requested.iter().map(|it| name_of(it)).collect();
    let kept = own.iter().filter(|it| !requested.is_empty() && !names.contains(&name_of(it)));
    let added: Vec<_> = kept.chain(requested).cloned().collect();
    let mut installs = Vec::new();
    for (wanted, wheels_only) in [(own, false), (&added, true)].into_iter().filter(|it| !it.0.is_empty()) {
        let order = Order::new(wanted, &config.policy)?;
        let Some(requirements) = order.public_requirements() else { return Ok(config.clone()) };
        installs.push(PipInstall {
            requirements,
            wheels_only,
            generation: super::generation::of(&order.identity()),
        });
    }
    Ok(config.derive(|policy| policy.with_pip_installs(installs)))
}
