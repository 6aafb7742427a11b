//! Tells a model what its Python can do, from the policy and from the environment itself.

use std::time::Duration;

use crate::error::Result;
use crate::policy::Policy;
use crate::session::Session;
use crate::session::packages::{Python, name_of};

/// Those that a model most needs to know of. They are named after the operator's own.
const WELL_KNOWN: &str = "numpy pandas polars pyarrow duckdb scipy matplotlib seaborn plotly pillow scikit-learn \
                          statsmodels sympy torch tensorflow jax transformers xgboost lightgbm networkx pydantic \
                          requests httpx beautifulsoup4 sqlalchemy openpyxl pyyaml pytest django flask fastapi";
const NAMED: usize = 25;
/// Where there are no more than this, all are named.
const ALL_NAMED: usize = 10;
/// How long a list of the tools waits for an install, and for a Python that is slow to start.
const INSTALL_TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn of_tool(policy: &Policy, yields: bool, is_stateless: bool) -> String {
    let state = match is_stateless {
        true => {
            "Each call gets a new sandbox, so no variable lasts, nor any file outside a workspace that the user named."
        }
        false => "Variables and imports last between calls, as in a notebook.",
    };
    let waiting = match yields {
        true => {
            " A long cell returns `running: true` and goes on; call again without code to wait for the rest."
        }
        false => "",
    };
    let packages = if policy.allow_install { "" } else { " `packages` is switched off." };
    format!(
        "Run Python in the sandbox's workspace. {state} Returns stdout, stderr, the last expression's value, and \
         matplotlib figures and PIL images as pictures. Top-level await, !commands and the usual magics work; \
         input() does not. `language` picks another: JavaScript and TypeScript run on Node, with import, \
         require and top-level await.{waiting}{packages} \
         Example: {{\"code\": \"import statistics\\nreadings = [61.2, 64.8]\\nstatistics.mean(readings)\"}}."
    )
}

pub(super) fn getting_packages(policy: &Policy) -> &'static str {
    match (policy.allow_install, policy.network.is_on()) {
        (true, _) => "to get a missing package, name it in `packages`",
        (false, true) => "to get a missing package, run `!pip install NAME` in a cell",
        (false, false) => {
            "no package can be installed from here; the user can start Tideyard with --package NAME, \
             --template data-science or --allow-install"
        }
    }
}

/// What follows the description. It does not wait for a long install.
pub(in crate::tools) async fn environment(session: Result<Option<Session>>) -> String {
    let Ok(Some(session)) = session else { return String::new() };
    let survey = async {
        session.python().installed(false).await?;
        session.python().survey().await
    };
    let installing = async {
        session.python().progress.under_way().await;
        tokio::time::sleep(INSTALL_TIMEOUT).await;
    };
    tokio::select! {
        python = survey => match python {
            Ok(python) => installed(&python, session.policy()),
            Err(error) => format!(" For now it does not work: {:.500}.", error.to_string()),
        },
        () = installing => {
            let mut names: Vec<_> = session.policy().packages.iter().map(|it| name_of(it)).collect();
            names.dedup();
            format!(" Still being installed, which the first call waits for: {:.500}.", names.join(", "))
        }
        () = tokio::time::sleep(TIMEOUT) => String::new(),
    }
}

fn installed(python: &Python, policy: &Policy) -> String {
    let mut others = python.packages.clone();
    let wanted =
        policy.packages.iter().map(|it| name_of(it)).chain(WELL_KNOWN.split_whitespace().map(String::from));
    let mut named: Vec<_> = wanted.filter_map(|name| others.remove_entry(&name)).collect();
    if named.len() + others.len() <= ALL_NAMED {
        named.extend(others);
    }
    let list: Vec<_> = named.iter().take(NAMED).map(|(name, version)| format!("{name} {version}")).collect();
    let more = match python.packages.len() - list.len() {
        0 => String::new(),
        count => format!(", and {count} more packages (see the resource {})", crate::tools::PACKAGES_URI),
    };
    let list = if list.is_empty() { "the standard library".into() } else { list.join(", ") };
    format!(" It is Python {}, with {list}{more}.", python.version)
}
