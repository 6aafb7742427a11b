//! What an agent has changed and what it was denied, in a few lines.

use std::path::Path;

use crate::audit::journal::Kind;
use crate::checkpoint::report::{HOST_RUNS_IT, Hazards, counted, listed, spelled, summarise};
use crate::checkpoint::{Access, Checkpoints, History, Target};
use crate::cli::say;
use crate::error::Result;
use crate::policy::{Config, Policy};
use crate::session::Session;

const MAX_CHANGES: usize = 12;

/// It goes into the journal too, which is all that is left of a detached sandbox.
pub(super) fn report(agent: &str, config: &Config, session: &Session) {
    let checkpoint = config.first_checkpoint.as_ref().and_then(|it| it.get());
    let (mut lines, remedies) = match checkpoint.zip(config.policy.workspace.as_ref()) {
        Some(((name, _), workspace)) => changes(agent, &config.policy, &workspace.real, name)
            .unwrap_or_else(|error| (vec![format!("warning: the changes cannot be listed: {error}")], None)),
        None => Default::default(),
    };
    lines.extend(denials(session).into_iter().chain(remedies));
    for line in lines {
        say(&line);
        session.notices().journal().add(Kind::Control, line);
    }
}

/// The lines that list them, and the one that says what to do with them.
fn changes(agent: &str, policy: &Policy, root: &Path, name: &str) -> Result<(Vec<String>, Option<String>)> {
    let checkpoints = Checkpoints::for_user(History::open(root)?, Access::for_user(policy, root.into())?)?;
    let target = Target { record: checkpoints.history.find(Some(name))?, paths: Vec::new(), is_named: true };
    let (diff, hazards) = (checkpoints.diff(&target)?, Hazards::of(&checkpoints.workspace.access));
    let mut all =
        Vec::from_iter(summarise(&diff.changes, &hazards).iter().map(|it| (it.host_runs_it, it.line())));
    let (risky, others): (Vec<_>, Vec<_>) = diff.not_restorable.iter().partition(|it| hazards.include(it));
    all.extend(
        risky.iter().map(|path| (true, format!("changed  {} (not restorable){HOST_RUNS_IT}", spelled(path)))),
    );
    let lost = listed(others.iter()).map(|paths| format!("changed, and in no checkpoint: {paths}"));
    if all.is_empty() {
        return Ok((
            vec![lost.unwrap_or_else(|| format!("{agent} has ended, and no file has changed"))],
            None,
        ));
    }

    // What the host may run comes first, so that it is never among those that are cut.
    all.sort_by_key(|(host_runs_it, _)| !host_runs_it);
    let mut lines = vec![format!("{agent} has ended, with {} since {name}:", counted(all.len(), "change"))];
    lines.extend(all.iter().take(MAX_CHANGES).map(|(_, line)| format!("  {line}")));
    if let Some(rest) = all.get(MAX_CHANGES..).filter(|it| !it.is_empty()) {
        let risky = rest.iter().filter(|(host_runs_it, _)| *host_runs_it).count();
        let caution = if risky > 0 { format!(", of which the host may run {risky}") } else { String::new() };
        lines.push(format!("  and {} more{caution}", rest.len()));
    }
    lines.extend(lost);
    let place = match std::env::current_dir().is_ok_and(|it| it == root) {
        true => String::new(),
        false => format!(" --workspace '{}'", spelled(root).replace('\'', r"'\''")),
    };
    Ok((
        lines,
        Some(format!(
            "review with `tideyard diff {name}{place}`, undo with `tideyard restore {name}{place}`"
        )),
    ))
}

/// With those that the agent gave up on while the operator was asked, and without those that it calls at each start.
fn denials(session: &Session) -> Option<String> {
    let (sandbox, journal) = (session.sandbox(), session.notices().journal());
    let mut hosts = journal.denied_hosts();
    hosts.retain(|host| session.policy().network.unasked.iter().all(|it| it.to_string() != *host));
    for question in sandbox.gateway().open_questions() {
        let host = question.rule.to_string();
        hosts.extend((!hosts.contains(&host)).then_some(host));
    }
    let hosts = listed(hosts.iter().map(|it| sandbox.diagnostics().clean(it)))?;
    Some(format!("denied: {hosts}; --allow-host HOST allows one next time"))
}
