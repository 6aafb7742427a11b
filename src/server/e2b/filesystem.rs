//! envd's `filesystem.Filesystem` service.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::MethodRouter;

use super::instance::Instance;
use super::reply::MAX_JSON_BYTES;
use super::rpc::{self, Call, RpcResult, unary, unknown};
use super::user::User;
use super::watch;
use crate::e2b_wire::Empty;
use crate::e2b_wire::connect::Code;
use crate::e2b_wire::filesystem::{AtPath, Entry, FileType, Move, OneEntry, Watcher};
use crate::error::ErrorCode;
use crate::sandbox::files::records::Metadata;
use crate::sandbox::files::streaming::FileApi;

pub fn routes() -> Router {
    Router::new()
        .route("/Stat", method(stat))
        .route("/MakeDir", method(make_directory))
        .route("/Move", method(rename))
        .route("/Remove", method(remove))
        .route("/ListDir", method(list))
        .route("/WatchDir", method(watch_directory))
        .route("/CreateWatcher", method(create_watcher))
        .route("/GetWatcherEvents", method(poll_watcher))
        .route("/RemoveWatcher", method(remove_watcher))
        .route("/{*method}", method(unknown))
}

/// A sandbox's files, as the user that a call names.
struct Filesystem {
    instance: Arc<Instance>,
    user: User,
    files: FileApi,
}

fn method<F: Future<Output = RpcResult> + Send + 'static>(handle: fn(Filesystem, Call) -> F) -> MethodRouter {
    rpc::method(move |instance, call| async move {
        let user = User::of_call(&instance, &call.headers).await?;
        let files = user.files(&instance)?;
        handle(Filesystem { instance, user, files }, call).await
    })
}

async fn read_path(user: &User, call: Call) -> RpcResult<PathBuf> {
    Ok(user.resolve(&call.message::<AtPath>().await?.path))
}

async fn describe(files: &FileApi, path: &Path) -> RpcResult {
    unary(OneEntry { entry: entry(files.describe(path).await?) })
}

async fn stat(fs: Filesystem, call: Call) -> RpcResult {
    describe(&fs.files, &read_path(&fs.user, call).await?).await
}

async fn make_directory(fs: Filesystem, call: Call) -> RpcResult {
    let path = read_path(&fs.user, call).await?;
    if let Ok(found) = fs.files.describe(&path).await.map(entry) {
        return Err(match found.r#type {
            Some(FileType::Directory) => {
                Code::AlreadyExists.because(format!("the directory {} exists", found.path))
            }
            _ => Code::InvalidArgument.because(format!("{} exists, and is no directory", found.path)),
        });
    }
    fs.files.make_directory(&path).await?;
    describe(&fs.files, &path).await
}

async fn rename(fs: Filesystem, call: Call) -> RpcResult {
    let Move { source, destination } = call.message().await?;
    let destination = fs.user.resolve(&destination);
    fs.files.relocate(&fs.user.resolve(&source), &destination).await?;
    describe(&fs.files, &destination).await
}

async fn remove(fs: Filesystem, call: Call) -> RpcResult {
    match fs.files.remove(&read_path(&fs.user, call).await?).await {
        Err(error) if error.code() != ErrorCode::NotFound => Err(error.into()),
        _ => unary(Empty {}),
    }
}

async fn watch_directory(fs: Filesystem, call: Call) -> RpcResult {
    watch::stream(&fs.files, &fs.user, call).await
}

async fn create_watcher(fs: Filesystem, call: Call) -> RpcResult {
    unary(fs.instance.watchers.create(&fs.files, &fs.user, call.message().await?).await?)
}

async fn poll_watcher(fs: Filesystem, call: Call) -> RpcResult {
    unary(fs.instance.watchers.poll(&call.message::<Watcher>().await?).await?)
}

async fn remove_watcher(fs: Filesystem, call: Call) -> RpcResult {
    fs.instance.watchers.remove(&call.message().await?).and(unary(Empty {}))
}

/// The sandbox decides how many entries there are, so they are kept only as the bytes of the answer.
async fn list(fs: Filesystem, call: Call) -> RpcResult {
    let AtPath { path, depth } = call.message().await?;
    let (mut records, mut body) =
        (fs.files.walk(&fs.user.resolve(&path), depth).await?, br#"{"entries":["#.to_vec());
    while let Some(status) = records.next().await? {
        body.extend((body.last() == Some(&b'}')).then_some(b','));
        let _ = serde_json::to_writer(&mut body, &entry(status));
        if body.len() > MAX_JSON_BYTES {
            return Err(Code::InvalidArgument.because("the list is longer than 64 MiB; ask for less depth"));
        }
    }
    body.extend(b"]}");
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into()
}

pub fn entry(status: Metadata) -> Entry {
    let followed = status.followed_mode;
    Entry {
        name: name_of(&status.path),
        r#type: Some(match followed {
            Some(mode) if mode & libc::S_IFMT == libc::S_IFDIR => FileType::Directory,
            Some(_) => FileType::File,
            None => FileType::Symlink,
        }),
        path: status.path.to_string_lossy().into(),
        size: status.size.min(i64::MAX as u64).to_string(),
        mode: followed.unwrap_or(status.mode) & 0o777,
        permissions: permissions(status.mode),
        owner: status.owner,
        group: status.group,
        // A client cannot read a time before the year 1, and would fail the whole list.
        modified_time: status
            .modified
            .filter(|it| it.as_second() > -62_000_000_000)
            .unwrap_or_default()
            .to_string(),
        is_symlink: status.link_target.is_some(),
        symlink_target: status.link_target.map(|path| path.to_string_lossy().into()),
        metadata: status.labels.into_iter().collect(),
    }
}

/// As Go prints a mode, which is not quite as `ls` does.
fn permissions(mode: u32) -> String {
    let kind = match mode & libc::S_IFMT {
        libc::S_IFDIR => "d",
        libc::S_IFLNK => "L",
        libc::S_IFIFO => "p",
        libc::S_IFSOCK => "S",
        libc::S_IFBLK => "D",
        libc::S_IFCHR => "Dc",
        _ => "",
    };
    let special = "ugt".chars().zip([0o4000, 0o2000, 0o1000]).filter(|(_, bit)| mode & bit != 0);
    let mut text = String::from_iter(kind.chars().chain(special.map(|(letter, _)| letter)));
    text.extend(text.is_empty().then_some('-'));
    text.extend(
        "rwxrwxrwx".char_indices().map(|(at, letter)| if mode & 0o400 >> at != 0 { letter } else { '-' }),
    );
    text
}
