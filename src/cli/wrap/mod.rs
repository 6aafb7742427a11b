//! `tideyard wrap`

mod entry;
mod environment;
mod file;
mod listen;
mod print;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{load_config, misuse, stop_signal};
use crate::error::{Error, Result};
use crate::policy::{Settings, check_variable, paths, units};
use crate::server::rpc::stdio::{stdin, stdout};
use crate::server::wrap::Server;
use crate::server::wrap::launcher::Launcher;
use crate::server::wrap::session::{Source, serve_streams};
use environment::Variables;
use file::File;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Take the servers from a client's JSON file (`mcpServers`, or VS Code's `servers`)
    #[arg(long, value_name = "FILE", conflicts_with_all = ["command", "name"])]
    mcp_config: Option<PathBuf>,

    /// Use only this server of that file
    #[arg(long, value_name = "NAME", requires = "mcp_config", conflicts_with = "command")]
    server: Option<String>,

    /// Print the client's JSON with each server routed through Tideyard, and run nothing
    #[arg(long)]
    print_config: bool,

    /// With --listen, end a server that no client has used for this long [default: 30m]
    #[arg(long, value_name = "SECS", requires = "listen", value_parser = units::time_limit)]
    idle_timeout: Option<Duration>,

    #[command(flatten)]
    own: ServerFlags,

    #[command(flatten)]
    http: crate::server::http::Options,

    #[command(flatten)]
    settings: Settings,

    /// The server's command
    #[arg(value_name = "CMD", required_unless_present = "mcp_config", trailing_var_arg = true, help_heading = None::<&str>)]
    command: Vec<OsString>,
}

#[derive(clap::Args, Clone, Default)]
struct ServerFlags {
    /// What logs call the server. Servers with different names have different homes
    #[arg(long, value_name = "NAME")]
    name: Option<String>,

    /// Offer only the tools that match (repeatable)
    #[arg(long, value_name = "GLOB")]
    allow_tool: Vec<String>,

    /// Hide the tools that match, and refuse calls to them (repeatable)
    #[arg(long, value_name = "GLOB")]
    deny_tool: Vec<String>,

    /// How long the server may take over its first answer [default: 30]
    #[arg(long, value_name = "SECS", value_parser = units::time_limit)]
    ready_timeout: Option<Duration>,

    /// Fetch the package that npx or uvx names again, although it is cached
    #[arg(long)]
    refresh: bool,

    /// Where the server starts, if that is granted, and where its program is looked for
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,

    /// Give the server the variables in this file of KEY=VALUE lines (repeatable)
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
}

impl ServerFlags {
    /// These flags, with `lower` filling the gaps. Lists add up.
    fn over(self, lower: Self) -> Self {
        Self {
            name: self.name.or(lower.name),
            allow_tool: [lower.allow_tool, self.allow_tool].concat(),
            deny_tool: [lower.deny_tool, self.deny_tool].concat(),
            ready_timeout: self.ready_timeout.or(lower.ready_timeout),
            refresh: self.refresh || lower.refresh,
            cwd: self.cwd.or(lower.cwd),
            env_file: [lower.env_file, self.env_file].concat(),
        }
    }
}

/// One server, from the command line or from an entry of a file.
#[derive(Default)]
struct Plan {
    command: Vec<OsString>,
    own: ServerFlags,
    settings: Settings,
    env: Variables,
    /// The variables that are secrets' values, even if `--no-network` has dropped those secrets.
    secrets: Vec<String>,
}

impl Plan {
    fn under(self, args: &Args) -> Self {
        Self {
            secrets: self
                .settings
                .secret
                .iter()
                .chain(&args.settings.secret)
                .map(|it| it.name.clone())
                .collect(),
            own: args.own.clone().over(self.own),
            settings: args.settings.clone().over(self.settings),
            ..self
        }
    }

    /// `hidden` are files with other servers' secrets.
    fn into_server(mut self, hidden: &[PathBuf]) -> Result<Server> {
        misuse::refuse_unusable(
            &self.settings,
            misuse::NOT_FOR_WRAP,
            "those of `wrap` cannot; --package installs a package, and --writable-root keeps files",
        )?;
        self.secrets.extend(self.settings.secret.iter().map(|it| it.name.clone()));
        let from_files =
            self.own.env_file.iter().map(|file| environment::read(file)).collect::<Result<Vec<_>>>()?;
        for (name, value) in from_files.into_iter().flatten().chain(self.env) {
            check_variable(&name, &value)?;
            match self.secrets.iter().find(|it| name == it.as_str()) {
                Some(secret) => self.settings.give_secret(secret, &value)?,
                None => self.settings.env.push([name, value].join("=".as_ref())),
            }
        }
        let hidden =
            Vec::from_iter(hidden.iter().cloned().chain(self.own.env_file.iter().map(|it| absolute(it))));
        let config =
            load_config(self.settings, Settings::default())?.derive(|it| it.with_hidden_files(&hidden));
        let Some((program, arguments)) = self.command.split_first().filter(|(it, _)| !it.is_empty()) else {
            return Err(Error::invalid("the server's command is empty; name its program"));
        };
        let mut server = Server::new(config, crate::sandbox::Command::new(program).args(arguments))
            .refresh(self.own.refresh);
        server = self.own.name.into_iter().fold(server, Server::name);
        server = self.own.ready_timeout.into_iter().fold(server, Server::ready_timeout);
        server = self.own.allow_tool.into_iter().fold(server, Server::allow_tool);
        server = self.own.deny_tool.into_iter().fold(server, Server::deny_tool);
        server.directory = self.own.cwd.as_deref().map(absolute);
        if let Some(directory) = server.directory.as_ref().filter(|it| !it.is_dir()) {
            return Err(Error::invalid(format!(
                "--cwd {}: name a directory that exists",
                directory.display()
            )));
        }
        server.check().map(|()| server)
    }
}

fn absolute(path: &Path) -> PathBuf {
    let path = paths::expand_home(path);
    std::path::absolute(&path).unwrap_or(path)
}

pub(super) async fn run(args: Args) -> Result<u8> {
    misuse::refuse_stray(&args.command)?;
    let file = args.mcp_config.as_deref().map(|path| File::read(&absolute(path))).transpose()?;
    if args.print_config {
        return super::print(&format!("{:#}\n", print::config(&args, file)?)).map(|()| 0);
    }
    let mut servers = match &file {
        Some(file) => file.servers(&args)?,
        None => {
            let plan =
                Plan { command: args.command.clone(), env: environment::handed_over(), ..Plan::default() };
            vec![plan.under(&args).into_server(&[])?]
        }
    };
    let stop = stop_signal()?;
    if let Some(address) = args.http.listen {
        return listen::serve(address, &args, &servers, stop).await.map(|()| 0);
    }
    let (Some(server), true) = (servers.pop(), servers.is_empty()) else {
        return Err(Error::invalid("stdio carries one server; pick one with --server"));
    };
    let mut launcher = None;
    let serve = async {
        let source =
            async { Source::started(launcher.insert(Launcher::prepare(&server).await?).clone()).await };
        match source.await {
            // The log has the cause already.
            Ok(source) => Ok(serve_streams(source, stdin(), stdout()).await?.map_or(1, |()| 0)),
            Err(error) => {
                if !std::io::stdin().is_terminal() {
                    let _ = serve_streams(Source::failed(error.clone()), stdin(), stdout()).await;
                }
                Err(error)
            }
        }
    };
    let outcome = tokio::select! {
        outcome = serve => outcome,
        () = stop => Ok(0),
    };
    if let Some(launcher) = launcher {
        launcher.stop().await;
    }
    outcome
}
