//! Makes docs/cli-reference.md from the flags' own descriptions, and keeps it from drifting.

use clap::{Arg, Args, Command, CommandFactory};

use super::{Cli, help};
use crate::policy::Settings;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/cli-reference.md");
const REWRITE: &str = "REWRITE=1 cargo test reference";

#[test]
#[cfg_attr(
    not(all(feature = "wrap", feature = "serve")),
    ignore = "the page describes a build with the default features"
)]
fn the_reference_matches_the_flags() {
    let cli = help::described(Cli::command().disable_help_subcommand(true));
    let mut shared = Settings::augment_args(Command::new("shared").disable_help_flag(true));
    shared.build();

    let mut page = format!(
        "# Command reference\n\n\
         Every command takes `-h`, `--help` and `-v`. [Configuration](configuration.md) has the config file, the\n\
         variables and the exit codes. `{REWRITE}` makes this page.\n"
    );
    page.extend(cli.get_subcommands().map(|command| section(command, &shared)));
    page += "\n## Sandbox flags\n";
    let mut headings = Vec::new();
    for heading in shared.get_arguments().filter_map(Arg::get_help_heading) {
        if !headings.contains(&heading) {
            headings.push(heading);
            let flags = shared.get_arguments().filter(|it| it.get_help_heading() == Some(heading));
            page += &format!("\n### {heading}\n{}", table(flags));
        }
    }

    if std::env::var_os("REWRITE").is_some() {
        std::fs::write(PAGE, &page).unwrap();
    }
    assert!(std::fs::read_to_string(PAGE).unwrap() == page, "{PAGE} is out of date; run `{REWRITE}`");
}

fn section(command: &Command, shared: &Command) -> String {
    let is_shared = |flag: &&Arg| shared.get_arguments().any(|it| it.get_id() == flag.get_id());
    let takes_shared =
        shared.get_arguments().all(|flag| command.get_arguments().any(|it| it.get_id() == flag.get_id()));
    let (common, own): (Vec<_>, Vec<_>) = (command.get_arguments())
        .filter(|it| !it.is_global_set() && it.get_id() != "help")
        .partition(|it| takes_shared && is_shared(it));

    let usage = command.clone().render_usage().to_string().replace("Usage: ", "");
    let about = command.get_about().unwrap();
    let mut text = format!("\n## {}\n\n{about}.\n\n`{usage}`\n{}", command.get_name(), table(own));
    if takes_shared {
        let refused = common.iter().filter(|it| it.is_hide_set()).filter_map(|it| it.get_long());
        let refused = Vec::from_iter(refused.map(|name| format!("`--{name}`")));
        let except =
            if refused.is_empty() { String::new() } else { format!(", except {}", refused.join(", ")) };
        text += &format!("\nIt takes the [sandbox flags](#sandbox-flags){except}.\n");
    }
    text
}

fn table<'a>(flags: impl IntoIterator<Item = &'a Arg>) -> String {
    let rows = String::from_iter(flags.into_iter().filter(|it| !it.is_hide_set()).map(row));
    if rows.is_empty() { rows } else { format!("\n| argument | meaning |\n|---|---|\n{rows}") }
}

fn row(flag: &Arg) -> String {
    let mut meaning = flag.get_long_help().or(flag.get_help()).map(ToString::to_string).unwrap_or_default();
    let is_switch = flag.get_num_args().is_some_and(|it| it.min_values() == 0) && !flag.is_positional();
    if !is_switch {
        for default in flag.get_default_values() {
            meaning += &format!(" [default: {}]", default.display());
        }
        for value in flag.get_possible_values() {
            let help = value.get_help().map(|it| format!(": {it}")).unwrap_or_default();
            meaning += &format!("<br>`{}`{help}", value.get_name());
        }
    }
    let name = flag.to_string().replace("[=<BOOL>]", "");
    let cell = |text: &str| text.replace('|', "\\|").replace('\n', " ");
    format!("| `{}` | {} |\n", cell(&name), cell(&meaning).replace('*', "\\*"))
}
