//! The settings in the `TIDEYARD_*` variables.

use super::settings::{Keys, Settings};
use crate::error::{Error, Result};

const VARIABLE_PREFIX: &str = "TIDEYARD_";
/// Lists with an item on each line, since the items hold commas.
const HAVE_COMMAS: [&str; 3] = ["allow-request", "secret", "secret-from"];

/// `TIDEYARD_ALLOW_HOST=a,b` is `--allow-host a --allow-host b`.
pub(super) fn from_variables(variables: impl Iterator<Item = (String, String)>) -> Result<Settings> {
    let (mut keys, mut settings) = (Keys::new(), Settings::default());
    for (variable, value) in variables.filter(|(_, value)| !value.is_empty()) {
        let Some(name) = variable.strip_prefix(VARIABLE_PREFIX).map(|it| it.to_lowercase().replace('_', "-"))
        else {
            continue;
        };
        let failed = |cause| Error::invalid(format!("{variable}: {cause}"));
        let is_list = match keys.is_list(&name) {
            Ok(is_list) => is_list,
            Err(cause)
                if keys
                    .names()
                    .any(|known| strsim::damerau_levenshtein(known, &name) <= known.len() / 5 + 1) =>
            {
                return Err(failed(cause));
            }
            // Not a setting, and no slip for one: TIDEYARD_TOKEN, TIDEYARD_LOG, or the embedding program's own.
            Err(_) => continue,
        };
        let separator = if HAVE_COMMAS.contains(&name.as_str()) { '\n' } else { ',' };
        for item in value.trim().split(|it| is_list && it == separator).map(str::trim) {
            let item = match (
                item,
                keys.parse(&name, "true".as_ref()).is_ok() && keys.parse(&name, "1".as_ref()).is_err(),
            ) {
                ("1", true) => "true",
                ("0", true) => "false",
                _ => item,
            };
            settings = keys.parse(&name, item.as_ref()).map_err(failed)?.beside(settings);
        }
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(pairs: &[(&str, &str)]) -> Result<Settings> {
        from_variables(pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())))
    }

    #[test]
    fn variables_are_flags() {
        let settings = variables(&[
            ("TIDEYARD_ALLOW_HOST", "a.test, b.test:81"),
            ("TIDEYARD_MEMORY", "1G"),
            ("TIDEYARD_FRESH_HOME", "1"),
            ("TIDEYARD_TOKEN", "no setting"),
            ("TIDEYARD_LOG", "debug"),
        ])
        .unwrap();
        assert_eq!(settings.allow_host, ["a.test", "b.test:81"].map(|it| it.parse().unwrap()));
        assert_eq!((settings.memory, settings.fresh_home), (Some(1 << 30), Some(true)));
    }

    #[test]
    fn a_misspelled_or_malformed_variable_is_named() {
        let slip = variables(&[("TIDEYARD_MEMROY", "1G")]).unwrap_err().to_string();
        assert!(slip.contains("TIDEYARD_MEMROY") && slip.contains("`memory`"), "{slip}");
        assert!(
            variables(&[("TIDEYARD_GIT", "yes")])
                .unwrap_err()
                .to_string()
                .contains("protect, read-only, write")
        );
    }
}
