//! Bun's own settings, whose registries it prefers to those of `.npmrc`.

use toml::{Table, Value};

use super::Finder;

const SWITCHES: &[&str] = &["exact", "linker", "minimumReleaseAge"];

impl Finder<'_> {
    pub(super) fn add_bun_settings(&mut self) {
        let directory = std::env::var_os("XDG_CONFIG_HOME").map(|_| self.config_home());
        let mut directories = directory.iter().map(|it| it.as_path()).chain([self.home]);
        let settings = directories.find_map(|it| self.read_toml(&it.join(".bunfig.toml")));
        let Some(Value::Table(install)) = settings.and_then(|mut it| it.remove("install")) else { return };
        // A registry is a URL, or a table that also has its login.
        let url = |it: &Value| Some(Value::from(self.registry_url(it.get("url").unwrap_or(it).as_str()?)?));
        let kept = |(key, value): (String, Value)| {
            let value = match key.as_str() {
                "registry" => url(&value)?,
                "scopes" => {
                    let scopes = value.as_table()?.iter();
                    Value::Table(scopes.filter_map(|(name, it)| Some((name.clone(), url(it)?))).collect())
                }
                key if self.is_own && SWITCHES.contains(&key) => value,
                _ => return None,
            };
            Some((key, value))
        };
        let install: Table = install.into_iter().filter_map(kept).collect();
        self.set(".bunfig.toml", Table::from_iter([("install".into(), Value::Table(install))]).to_string());
    }
}
