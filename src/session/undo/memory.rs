//! Which of a sandbox's Python contexts go into a checkpoint, and what a restore does with each.

use super::{Scope, Undo};
use crate::checkpoint::{Memory, Record};
use crate::error::{ErrorCode, Result};
use crate::session::interpreter::{Context, Language};

/// Those that were parked, or brought back.
#[derive(Default)]
pub(crate) struct ContextReport {
    pub names: Vec<String>,
    pub warnings: Vec<String>,
}

/// Copies that were parked for a checkpoint. Unless that comes to exist, they end with this.
pub(super) struct Parking {
    contexts: Vec<Context>,
    unwanted: Option<String>,
    parked: ContextReport,
    missed: Vec<String>,
}

impl Parking {
    pub fn keep(mut self) -> ContextReport {
        self.unwanted = None;
        std::mem::take(&mut self.parked)
    }
}

impl Drop for Parking {
    fn drop(&mut self) {
        self.contexts.iter().for_each(|context| context.trim(self.unwanted.as_deref()));
    }
}

#[derive(Default)]
pub(super) struct Revival {
    /// Each with the tag of its copy, or with none if it had no variables then.
    steps: Vec<(Context, Option<String>)>,
    warnings: Vec<String>,
}

/// Gives the Python contexts, and a warning for each other one that has variables.
fn python_only(contexts: Vec<Context>, fate: &str) -> (Vec<Context>, Vec<String>) {
    let (python, others): (Vec<_>, Vec<_>) =
        contexts.into_iter().partition(|it| it.language == Language::Python);
    let warning = |Context { id, language, .. }: Context| {
        format!("the {language} context {id:?} {fate}: a checkpoint keeps only Python's variables")
    };
    (python, others.into_iter().filter(Context::has_variables).map(warning).collect())
}

impl Undo {
    pub(super) async fn park(&self, contexts: Vec<Context>, is_undo: bool) -> Result<(Parking, Memory)> {
        let tag = crate::host::random_hex(8)?;
        let (contexts, warnings) = python_only(contexts, "is not in the checkpoint");
        let mut parking = Parking {
            contexts,
            unwanted: Some(tag.clone()),
            parked: ContextReport { names: Vec::new(), warnings },
            missed: Vec::new(),
        };
        for context in &parking.contexts {
            let (name, ContextReport { names, warnings }) = (&context.id, &mut parking.parked);
            match context.park(&self.sandbox, &tag, is_undo).await {
                Ok(None) => {}
                Ok(Some(losses)) => {
                    names.push(name.clone());
                    warnings.extend((!losses.is_empty()).then(|| {
                        format!("the Python context {name:?} will come back without {}", losses.join(", "))
                    }));
                }
                Err(why) => {
                    parking.missed.push(name.clone());
                    warnings.push(format!("the Python context {name:?} is not in the checkpoint: {why}"));
                }
            }
        }
        let (parked, missed) = (parking.parked.names.clone(), parking.missed.clone());
        Ok((parking, Memory { sandbox: self.sandbox.id().into(), tag, parked, missed }))
    }

    pub(super) fn plan_revival(&self, record: &Record, scope: &Scope) -> Result<Revival> {
        let (mut plan, checkpoint) = (Revival::default(), &record.label.name);
        let own = record.memory.as_ref().filter(|memory| memory.sandbox == self.sandbox.id());
        let chosen = match scope {
            Scope::Everything => None,
            Scope::Only { contexts, .. } => Some(contexts),
        };
        if let Some(name) =
            chosen.into_iter().flatten().find(|it| !own.is_some_and(|own| own.parked.contains(it)))
        {
            return Err(ErrorCode::NotFound
                .because(format!("{checkpoint} holds no Python context {name:.128?} of this sandbox"))
                .advise("leave it out of `contexts`"));
        }
        let (contexts, unkept) = python_only(self.contexts.all(), "stays as it is");
        plan.warnings.extend(unkept.into_iter().filter(|_| chosen.is_none()));
        let Some(Memory { tag, parked, missed, .. }) = own else {
            if chosen.is_none() && record.memory.as_ref().is_some_and(|it| !it.parked.is_empty()) {
                plan.warnings.push("no variables came back: they were those of another sandbox".into());
            } else if chosen.is_none() && !contexts.is_empty() {
                plan.warnings
                    .push(format!("{checkpoint} holds files only, so Python's variables stay as they are"));
            }
            return Ok(plan);
        };
        for context in contexts.into_iter().filter(|it| chosen.is_none_or(|names| names.contains(&it.id))) {
            let name = &context.id;
            if missed.contains(name) {
                plan.warnings
                    .push(format!("the Python context {name:?} is not in {checkpoint}, and stays as it is"));
            } else if context.is_busy() {
                return Err(ErrorCode::LimitReached
                    .because(format!("the context {name:?} is still running a cell"))
                    .advise(
                        "nothing was changed; wait for it or interrupt it with run_code, or give `paths`",
                    ));
            } else {
                let tag = parked.contains(name).then(|| tag.clone());
                plan.steps.push((context, tag));
            }
        }
        Ok(plan)
    }

    /// `undo` has the variables that are given up.
    pub(super) async fn revive(&self, Revival { steps, warnings }: Revival, undo: &Parking) -> ContextReport {
        let mut revived = ContextReport { names: Vec::new(), warnings };
        for (context, tag) in steps {
            let name = &context.id;
            let outcome = match undo.missed.contains(name) {
                true => Err("its present variables could not be saved first; restart it with run_code, and restore again".into()),
                false => context.revive(&self.sandbox, tag.as_deref()).await,
            };
            let what = match outcome {
                Ok(None) => continue,
                Ok(Some(_)) if tag.is_none() => "is empty again, as it was at the checkpoint".into(),
                Ok(Some(losses)) => {
                    revived.names.push(name.clone());
                    if losses.is_empty() {
                        continue;
                    }
                    format!("is back without {}", losses.join(", "))
                }
                Err(why) => format!("has not got its variables back: {why}"),
            };
            revived.warnings.push(format!("the Python context {name:?} {what}"));
        }
        revived
    }
}
