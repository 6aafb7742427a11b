//! What a template's id or name stands for: one of the operator's, or one that a caller has made.

use std::sync::Arc;

use axum::http::StatusCode;

use super::super::Server;
use super::super::record::Record;
use super::super::reply::{Refusal, Reply};
use super::catalog::{Build, DEFAULT_TAG, Origin, Product, Reference, Status, Template, checked_name};
use crate::e2b_wire::control::NewSandbox;
use crate::error::suggestion;
use crate::host::as_uuid;
use crate::policy::Request;
use crate::policy::built_in::CODE_INTERPRETER;

/// The server's own settings, unless the config file has a template of that name.
pub const BASE: &str = "base";

impl Server {
    /// The operator's templates, as the config file has them now. While that cannot be read, it is the error too,
    /// with those that it had at the start.
    fn operators_names(&self) -> (Vec<String>, Option<crate::error::Error>) {
        let (current, at_start) = (self.fleet.config().with_current_templates(), self.fleet.config());
        (current.as_ref().unwrap_or(at_start).templates().map(String::from).collect(), current.err())
    }

    /// The part of a request that applies an operator's template.
    pub(in super::super) fn settings_of(&self, id: &str) -> Reply<Request> {
        let name = id.strip_suffix(":latest").or(id.strip_suffix(":default")).unwrap_or(id);
        let name = name.strip_prefix("e2b/").unwrap_or(name);
        let (names, failure) = self.operators_names();
        let (is_in_file, rereads_templates) = (names.iter().any(|it| it == name), failure.is_none());
        let plain = super::super::create::plain_request(&self.state);
        match (name, failure) {
            ("", _) => Err(Refusal::invalid("`templateID` is required; `base` is the plain one")),
            (BASE, _) if !is_in_file => Ok(plain),
            (_, Some(error)) if is_in_file || name != CODE_INTERPRETER => {
                // It may quote the file, which is not for callers.
                crate::operator::warn(error);
                let message = "the operator's config file cannot be read now; the server's output says why";
                Err(Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, message))
            }
            _ if is_in_file || name == CODE_INTERPRETER => {
                Ok(Request { template: Some(name.into()), rereads_templates, ..plain })
            }
            _ => Err(self.unknown_template(id)),
        }
    }

    fn unknown_template(&self, id: &str) -> Refusal {
        let (operators, built) = (self.operators_templates(), self.templates.catalog.all());
        let known = || operators.iter().chain(&built).filter_map(|it| it.name.as_deref());
        let id = format!("{id:.100}");
        let message = format!(
            "template '{id}' not found (the operator's are: {}); Template.build makes one{}",
            Vec::from_iter(known().take(operators.len())).join(", "),
            suggestion(&id, known())
        );
        Refusal::new(StatusCode::NOT_FOUND, message)
    }

    /// Each as if it had one build.
    pub(super) fn operators_templates(&self) -> Vec<Arc<Template>> {
        let (mut names, _) = self.operators_names();
        names.extend([BASE, CODE_INTERPRETER].map(String::from));
        names.sort();
        names.dedup();
        let describe = |name: String| {
            let (id, created) = (as_uuid(&blake3::hash(name.as_bytes()).to_hex()), self.templates.started);
            let origin = Origin { settings: name.clone(), ..Origin::default() };
            let build = Build {
                id: id.clone(),
                status: Status::Ready,
                created,
                finished: Some(created),
                product: Some(Product { origin, ..Product::default() }),
                ..Build::default()
            };
            let mut template = Template {
                id: name.clone(),
                name: Some(name),
                created,
                updated: created,
                builds: vec![build],
                is_operators: true,
                ..Template::default()
            };
            template.assign(&id, &[DEFAULT_TAG.into(), "latest".into()]);
            Arc::new(template)
        };
        names.into_iter().map(describe).collect()
    }

    /// The operator's come first.
    pub(super) fn template(&self, reference: &Reference) -> Reply<Arc<Template>> {
        let operators = self.operators_templates().into_iter().find(|it| it.id == reference.name);
        operators.or_else(|| self.templates.catalog.find(&reference.name)).ok_or_else(|| reference.missing())
    }

    /// One that callers may change.
    pub(super) fn callers_template(&self, reference: &Reference) -> Reply<Arc<Template>> {
        let template = self.template(reference)?;
        if template.is_operators {
            let message = format!("the template '{}' is the operator's; choose another name", template.id);
            return Err(Refusal::new(StatusCode::FORBIDDEN, message));
        }
        Ok(template)
    }

    /// For a new template or snapshot, or a new build of one.
    pub(in super::super) fn free_name(&self, reference: &Reference) -> Reply<String> {
        let name = checked_name(&reference.name)?;
        match self.callers_template(&Reference::parse(&name)) {
            Err(refusal) if refusal.status != StatusCode::NOT_FOUND => Err(refusal),
            _ => Ok(name),
        }
    }

    /// A new sandbox's record, with what its template gives it. If it has an id, its files have been made.
    pub(in super::super) async fn record_for(&self, mut requested: NewSandbox) -> Reply<Record> {
        let reference = Reference::parse(&requested.template_id);
        let built = self.templates.catalog.find(&reference.name).and_then(|_| self.template(&reference).ok());
        let Some(template) = built.filter(|it| !it.is_operators) else { return Ok(Record::new(requested)?) };
        let (build, product) = template.ready(reference.tag.as_deref())?;
        requested.cpu_count = requested.cpu_count.or(build.sizes.cpu_count);
        requested.memory_mb = requested.memory_mb.or(build.sizes.memory_mb);
        requested.env_vars = product.env_vars.clone().into_iter().chain(requested.env_vars).collect();
        let origin = Origin {
            template_id: template.id.clone(),
            name: template.name.clone(),
            ..product.origin.clone()
        };
        let mut record =
            Record { image: product.image.clone(), origin: Some(origin), ..Record::new(requested)? };
        if product.has_files {
            let _kept = self.templates.deleting.read().await;
            record.id = self.copy_as_new_sandbox(self.state.snapshots().join(&build.id)).await?;
        }
        self.templates.catalog.count_spawn(&template.id);
        Ok(record)
    }
}
