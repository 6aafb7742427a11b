//! The agent's `filesystem.Filesystem` service.

use std::path::Path;
use std::sync::Arc;

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use jiff::Timestamp;

use super::hosted::Hosted;
use super::reply::MAX_JSON_BYTES;
use super::rpc::{Answer, Call, unary, unknown};
use super::user::User;
use super::watch;
use crate::e2b_wire::Empty;
use crate::e2b_wire::connect::Code;
use crate::e2b_wire::filesystem::{AtPath, Entry, FileType, Move, OneEntry, Watcher};
use crate::error::ErrorCode;
use crate::guest::wire::Status;
use crate::sandbox::files::access::Files;

pub async fn serve(hosted: Arc<Hosted>, method: &str, call: Call) -> Answer {
    let user = User::of_call(&call.headers)?;
    let files = hosted.sandbox.files(user.is_root())?;
    let path = match method {
        "Stat" => user.resolve(&call.whole::<AtPath>().await?.path),
        "MakeDir" => {
            let path = user.resolve(&call.whole::<AtPath>().await?.path);
            match files.describe(&path).await.map(entry) {
                Ok(found) if found.r#type == Some(FileType::Directory) => {
                    return Err(Code::AlreadyExists.because(format!("the directory {} exists", found.path)));
                }
                Ok(found) => {
                    return Err(
                        Code::InvalidArgument.because(format!("{} exists, and is no directory", found.path))
                    );
                }
                Err(_) => files.make_directory(&path).await.map(|()| path)?,
            }
        }
        "Move" => {
            let Move { source, destination } = call.whole().await?;
            let destination = user.resolve(&destination);
            files.relocate(&user.resolve(&source), &destination).await.map(|()| destination)?
        }
        "Remove" => {
            return match files.remove(&user.resolve(&call.whole::<AtPath>().await?.path)).await {
                Err(error) if error.code() != ErrorCode::NotFound => Err(error.into()),
                _ => unary(Empty {}),
            };
        }
        "ListDir" => {
            let AtPath { path, depth } = call.whole().await?;
            return list(&files, &user.resolve(&path), depth).await;
        }
        "WatchDir" => return watch::stream(&files, user, call).await,
        "CreateWatcher" => return unary(hosted.watchers.create(&files, user, call.whole().await?).await?),
        "GetWatcherEvents" => return unary(hosted.watchers.poll(&call.whole::<Watcher>().await?).await?),
        "RemoveWatcher" => return hosted.watchers.remove(&call.whole().await?).and(unary(Empty {})),
        _ => return Err(unknown(method)),
    };
    unary(OneEntry { entry: entry(files.describe(&path).await?) })
}

/// The sandbox decides how many entries there are, so they are kept only as the bytes of the answer.
async fn list(files: &Files, path: &Path, depth: u32) -> Answer {
    let (mut records, mut body) = (files.walk(path, depth)?, br#"{"entries":["#.to_vec());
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

pub fn entry(status: Status) -> Entry {
    let followed = status.target.as_ref().map_or(Some(status.mode), |(_, mode)| *mode);
    let modified = Timestamp::new(status.modified.0 as i64, status.modified.1 as i32).ok();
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
        modified_time: modified.filter(|it| it.as_second() > -62_000_000_000).unwrap_or_default().to_string(),
        is_symlink: status.target.is_some(),
        symlink_target: status.target.map(|(path, _)| path.to_string_lossy().into()),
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
