//! What `close` says of a workspace that is a copy, on the `e2b` back end against `tideyard serve`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use tempfile::TempDir;
use tideyard::{Backend, Command, Policy, Result, Sandbox, WarningKind};

const KEY: &str = "e2b_0123456789abcdef0123456789abcdef01234567";

struct Server {
    process: Child,
    url: String,
    _home: TempDir,
}

impl Server {
    fn start() -> Self {
        let home = tempfile::tempdir().unwrap();
        let mut process = std::process::Command::new(env!("CARGO_BIN_EXE_tideyard"))
            .args(["serve", "--listen", "127.0.0.1:0"])
            .env_clear()
            .envs([("PATH", "/usr/bin:/bin"), ("TIDEYARD_TOKEN", KEY)])
            .env("HOME", home.path())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines().map_while(|line| line.ok());
        let url = lines.find_map(|line| Some(line.split_once("listening on ")?.1.to_owned())).unwrap();
        std::thread::spawn(|| lines.for_each(drop));
        Self { process, url, _home: home }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// Runs a script in a workspace whose config file is protected, and whose `ignored` stays in the sandbox.
async fn close_after(server: &Server, script: &str) -> (Result<()>, Vec<WarningKind>) {
    let workspace = tempfile::tempdir().unwrap();
    for (name, text) in [("tideyard.toml", "# kept\n"), (".gitignore", "ignored\n"), ("plain", "old\n")] {
        std::fs::write(workspace.path().join(name), text).unwrap();
    }
    let config = workspace.path().join("tideyard.toml");
    let policy = (Policy::builder().backend(Backend::E2b).workspace(workspace.path()).config(&config))
        .credential("E2B_API_URL", &server.url)
        .credential("E2B_SANDBOX_URL", &server.url)
        .credential("E2B_API_KEY", KEY);
    let sandbox = Sandbox::launch(&policy.build().unwrap()).await.unwrap();
    assert!(sandbox.run(Command::shell(script)).await.unwrap().status.success());
    let outcome = sandbox.close().await;
    assert_eq!(std::fs::read_to_string(config).unwrap(), "# kept\n");
    (outcome, sandbox.take_warnings().await.iter().map(|warning| warning.kind()).collect())
}

#[tokio::test]
async fn close_fails_for_each_change_that_the_host_did_not_get() {
    let server = Server::start();
    for (script, words) in [
        ("echo new > tideyard.toml", "tideyard.toml was not copied back"),
        ("rm tideyard.toml", "tideyard.toml was not deleted"),
    ] {
        let (outcome, kinds) = close_after(&server, script).await;
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        assert_eq!(kinds, [WarningKind::LostChanges]);
    }
    for (script, expected) in [("rm plain; touch new", &[][..]), ("touch ignored", &[WarningKind::Files])] {
        let (outcome, kinds) = close_after(&server, script).await;
        outcome.unwrap();
        assert_eq!(kinds, expected);
    }
}
