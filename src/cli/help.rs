//! What `-h`, `--help` and the man pages add to the flags' own descriptions. None of it is set up unless help is asked for.

use std::path::Path;

use clap::{Arg, Command, CommandFactory};

use super::{Cli, misuse};
use crate::error::{Error, Result};

const FOR_RUNNING: [&str; 8] = ["ps", "exec", "logs", "allow", "deny", "attach", "snapshot", "stop"];

/// The help that this process's arguments ask for.
pub(super) fn requested() -> Option<clap::Error> {
    let advice = "Start with `tideyard agent claude` or `tideyard run`. Each has -h and --help.";
    let mut cli = Cli::command().after_help(advice);
    if !std::env::args_os().any(|word| word == "--help" || word == "help") {
        // To fit on a screen, `-h` gives these one line, and leaves out the options.
        cli = FOR_RUNNING.iter().fold(cli, |cli, name| cli.mut_subcommand(name, |it| it.hide(true)));
        cli = cli.help_template(format!(
            "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{{subcommands}}\n\nFor running sandboxes: {}\n{advice}",
            FOR_RUNNING.join(", ")
        ));
    }
    described(cli).mut_subcommands(with_short_page).try_get_matches().err()
}

pub(super) fn write_man_pages(directory: &Path) -> Result<()> {
    let cli = described(Cli::command().disable_help_subcommand(true));
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(cli, directory))
        .map_err(|error| Error::io(format!("write the man pages into {}", directory.display()), error))
}

/// With each command's examples, and without the flags that it refuses.
pub(super) fn described(mut cli: Command) -> Command {
    cli.build();
    cli.mut_subcommands(|command| {
        let Some(page) = Page::of(&command) else { return command };
        let is_refused = |flag: &Arg| page.refused.iter().any(|it| it.strip_prefix("--") == flag.get_long());
        command
            .mut_args(|flag| if is_refused(&flag) { flag.hide(true) } else { flag })
            .after_help(page.examples())
    })
}

/// A command with the sandbox flags has too many for a screen, so its `-h` has only the `common` ones.
struct Page {
    command: &'static str,
    common: &'static [(&'static str, &'static str)],
    examples: &'static [&'static str],
    refused: &'static [&'static str],
}

const WORKSPACE: (&str, &str) = ("--workspace DIR", "The project [default: an empty directory]");
const READABLE: (&str, &str) = ("--readable-root PATH", "Let commands read this too");
const WRITABLE: (&str, &str) = ("--writable-root PATH", "Let commands write this too");
const HOST: (&str, &str) = ("--allow-host HOST[:PORT]", "Let commands connect to this host");
const NETWORK: (&str, &str) = ("--network", "Let commands connect to any public address");
const ENV: (&str, &str) = ("--env KEY[=VALUE]", "Set a variable, or pass on yours");
const MEMORY: (&str, &str) = ("--memory SIZE", "The most memory, such as 2G");
const BACKEND: (&str, &str) = ("--backend NAME", "native, docker, podman, kubernetes, e2b or modal");
const PRINT_CONFIG: (&str, &str) = ("--print-config", "Print the JSON for an MCP client");

const PAGES: &[Page] = &[
    Page {
        command: "agent",
        common: &[
            ("NAME", "claude, codex, gemini, opencode, aider, or your own"),
            READABLE,
            WRITABLE,
            HOST,
            ("--secret NAME@HOST", "Let it use your variable NAME at this host, unseen"),
            ("--publish PORT", "Make its dev server reachable on your loopback"),
            ("--detach", "Go on without this terminal"),
        ],
        examples: &[
            "claude",
            "claude --allow-host example.com -- --continue",
            "codex -- exec 'fix the tests'",
        ],
        refused: misuse::NOT_FOR_RUN,
    },
    Page {
        command: "run",
        common: &[
            ("--workspace DIR", "The project [default: the current directory]"),
            READABLE,
            WRITABLE,
            HOST,
            NETWORK,
            ENV,
            MEMORY,
            ("--timeout SECS", "Kill the command after this long"),
            ("--checkpoint", "Save the workspace first, for `tideyard restore`"),
            BACKEND,
        ],
        examples: &[
            "-- make test",
            "--allow-host api.example.com --env API_KEY -- python3 sync.py",
            "--checkpoint --memory 2G -- ./agent.sh",
        ],
        refused: misuse::NOT_FOR_RUN,
    },
    Page {
        command: "explain",
        common: &[
            ("--path PATH", "Could a command read or write this?"),
            ("--host HOST[:PORT]", "Could a command connect to this?"),
            ("--json", "Print JSON"),
            READABLE,
            WRITABLE,
            HOST,
            ("--template NAME", "A named set of flags from the config file"),
            BACKEND,
        ],
        examples: &[
            "--template data-science",
            "--path ~/.ssh --path .git/hooks/pre-commit",
            "--allow-host '*.example.com' --host api.example.com:8443",
        ],
        refused: misuse::NOT_FOR_RUN,
    },
    Page {
        command: "mcp",
        common: &[
            WORKSPACE,
            READABLE,
            WRITABLE,
            HOST,
            ENV,
            MEMORY,
            ("--tools GROUP,...", "The groups of tools to offer [default: all]"),
            PRINT_CONFIG,
            BACKEND,
        ],
        examples: &["--workspace . --print-config", "--workspace . --template data-science"],
        refused: &[],
    },
    Page {
        command: "wrap",
        common: &[
            WORKSPACE,
            READABLE,
            HOST,
            ENV,
            ("--deny-tool GLOB", "Hide the tools that match"),
            ("--mcp-config FILE", "Take the servers from a client's JSON file"),
            ("--listen ADDR", "Serve HTTP in place of stdio"),
            PRINT_CONFIG,
        ],
        examples: &["-- npx -y @modelcontextprotocol/server-memory", "--mcp-config .mcp.json --print-config"],
        refused: misuse::NOT_FOR_WRAP,
    },
    Page {
        command: "serve",
        common: &[
            ("--listen ADDR", "Where to listen [default: 49980]"),
            READABLE,
            HOST,
            NETWORK,
            MEMORY,
            ("--max-sandboxes N", "The most sandboxes at once"),
            ("--warm N", "How many of those to keep started ahead"),
            BACKEND,
        ],
        examples: &["--network --template data-science", "--listen 8080 --backend podman --warm 2"],
        refused: &["--allow-install", "--checkpoint", "--max-gpus", "--publish", "--workspace"],
    },
    Page { command: "exec", common: &[], examples: &["web", "web -- ps ax"], refused: &[] },
    Page {
        command: "allow",
        common: &[],
        examples: &["web example.com --save", "sb4f localhost:5432"],
        refused: &[],
    },
    Page { command: "checkpoint", common: &[], examples: &["before-upgrade", "--list"], refused: &[] },
    Page {
        command: "diff",
        common: &[],
        examples: &["--summary", "before-upgrade --path src"],
        refused: &[],
    },
    Page { command: "restore", common: &[], examples: &["before-upgrade --path src"], refused: &[] },
    Page { command: "images", common: &[], examples: &["--json", "--remove debian:12"], refused: &[] },
    Page { command: "pull", common: &[], examples: &["debian:12", "docker-archive:app.tar"], refused: &[] },
    Page { command: "clean", common: &[], examples: &["--homes --older-than 30d"], refused: &[] },
];

impl Page {
    fn of(command: &Command) -> Option<&'static Self> {
        PAGES.iter().find(|it| it.command == command.get_name())
    }

    fn examples(&self) -> String {
        let lines = self.examples.iter().map(|it| format!("\n  tideyard {} {it}", self.command));
        format!("Examples:{}", String::from_iter(lines))
    }
}

fn with_short_page(command: Command) -> Command {
    let Some(page) = Page::of(&command).filter(|it| !it.common.is_empty()) else { return command };
    let examples = page.examples();
    let common = String::from_iter(page.common.iter().map(|(flag, text)| format!("  {flag:26}{text}\n")));
    let pointer = format!("`tideyard {} --help` lists all the flags.", page.command);
    command
        .mut_args(|flag| flag.hide_short_help(true))
        .after_help(format!("Common options:\n{common}\n{examples}\n\n{pointer}"))
        .after_long_help(examples)
}
