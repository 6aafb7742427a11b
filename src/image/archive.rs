//! Images in files: an OCI directory, or what `docker save` and `podman save` write.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use serde::Deserialize;
use tar::EntryType;

use super::Image;
use super::budget::{Budget, MAX_DOCUMENT_BYTES, MAX_HEADER_BYTES, past_limit};
use super::fetch::{Blob, Fetch, unusable};
use super::manifest::{Descriptor, Document, Manifest, parse};
use super::stream::{self, CHUNK_BYTES, Compression, MAGIC_BYTES};
use crate::error::{Error, ErrorCode, Result, describe};
use crate::policy::image::reference::{Archive, Name};
use crate::policy::paths::{self, Untrusted};

const OCI_INDEX: &str = "index.json";
const DOCKER_INDEX: &str = "manifest.json";
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
const MAX_MEMBERS: usize = 20_000;

/// Changes whenever the file does.
pub(super) fn stamp(archive: &Archive) -> io::Result<String> {
    let path = &archive.path;
    let it = if path.is_dir() { path.join(OCI_INDEX).metadata() } else { path.metadata() }?;
    Ok(format!("{}:{}:{}:{}.{}", it.dev(), it.ino(), it.size(), it.ctime(), it.ctime_nsec()))
}

/// Also returns the names that the archive has for the image.
pub(super) fn import(archive: &Archive, untrusted: &Untrusted, fetch: &Fetch) -> Result<(Image, Vec<Name>)> {
    let doing = format!("reading the image {archive}");
    let import = || {
        let stamp = stamp(archive).map_err(|error| unreadable(&archive.path, &error))?;
        fetch.progress.report(&doing);
        let files = Files::open(&archive.path, untrusted, fetch)?;
        // Newer Dockers write both. Their OCI index also lists platforms whose layers are not there.
        let is_dockers = files.member(DOCKER_INDEX).is_ok()
            && (archive.format != "oci-archive" || files.member(OCI_INDEX).is_err());
        let read = if is_dockers { Files::docker_image } else { Files::oci_image };
        let (manifest, names) = read(&files, archive.name.as_deref())?;
        let image = fetch
            .store(&doing, &manifest, |layer| files.member(&layer.blob).map(|it| Box::new(it) as Blob))?;
        fetch.images.set_name(&archive.to_string(), &image, Some(stamp))?;
        // A bare word is an OCI tag, and no name.
        Ok((
            image,
            names.iter().filter(|it| it.contains([':', '/'])).flat_map(|it| Name::parse(it)).collect(),
        ))
    };
    import().map_err(|error: Error| error.within(format!("cannot read the image {archive}")))
}

enum Files<'a> {
    Directory(&'a Path, &'a Untrusted),
    Tar(File, HashMap<PathBuf, Member>),
}

enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` stores a repeated layer so.
    Link(PathBuf),
}

/// A part of a file.
struct Section {
    file: File,
    offset: u64,
    left: u64,
}

impl Read for Section {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.left.min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        (self.offset, self.left) = (self.offset + length as u64, self.left - length as u64);
        Ok(length)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

impl<'a> Files<'a> {
    fn open(path: &'a Path, untrusted: &'a Untrusted, fetch: &Fetch) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Directory(path, untrusted));
        }
        let file = seekable(open_file(path, untrusted)?, fetch)?;
        let members = members(&file).map_err(|error| unusable(&error).within("it is no tar file"))?;
        Ok(Self::Tar(file, members))
    }

    fn member(&self, name: &str) -> Result<Section> {
        let failed = |error| unreadable(name.as_ref(), &error);
        let name = paths::normalize(&Path::new("/").join(name));
        match self {
            Self::Directory(top, untrusted) => {
                let file = open_file(&top.join(name.strip_prefix("/").unwrap_or(&name)), untrusted)?;
                Ok(Section { left: file.metadata().map_err(failed)?.len(), file, offset: 0 })
            }
            Self::Tar(file, members) => {
                let member = match members.get(&name) {
                    Some(Member::Link(target)) => members.get(target),
                    other => other,
                };
                let Some(&Member::File { offset, size }) = member else {
                    return Err(failed(rustix::io::Errno::NOENT.into()));
                };
                Ok(Section { file: file.try_clone().map_err(failed)?, offset, left: size })
            }
        }
    }

    fn document(&self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.member(name)?.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes);
        read.map(|_| bytes).map_err(|error| unreadable(name.as_ref(), &error))
    }

    fn docker_image(&self, wanted: Option<&str>) -> Result<(Manifest, Vec<String>)> {
        let images: Vec<DockerImage> = parse(DOCKER_INDEX, &self.document(DOCKER_INDEX)?)?;
        let names = |image: &DockerImage| image.repo_tags.clone().unwrap_or_default();
        let image = choose(images, wanted, names, |_| false)?.swap_remove(0);
        let sized = |name: &String| self.member(name).map(|it| (name.clone(), it.left));
        let layers = image.layers.iter().flatten().map(sized).collect::<Result<_>>()?;
        Ok((Manifest::new(&self.document(&image.config)?, layers)?, names(&image)))
    }

    fn oci_image(&self, wanted: Option<&str>) -> Result<(Manifest, Vec<String>)> {
        let index = self.document(OCI_INDEX).map_err(|error| {
            error.advise("name an OCI directory, or a file from `docker save` or `podman save`")
        })?;
        let mut index: Document = parse(OCI_INDEX, &index)?;
        let names = |entry: &Descriptor| -> Vec<String> {
            NAME_ANNOTATIONS.iter().filter_map(|key| entry.annotations.as_ref()?.get(*key).cloned()).collect()
        };
        // Entries of one name are one image's platforms.
        let is_one_image = |entries: &[Descriptor]| entries.iter().all(|it| names(it) == names(&entries[0]));
        let entries = choose(index.manifests.take().unwrap_or_default(), wanted, names, is_one_image)?;
        let names = names(&entries[0]);
        index.manifests = Some(entries);
        let path = |digest: &str| format!("blobs/{}", digest.replace(':', "/"));
        let read = |digest: &str| self.document(&path(digest));
        let mut manifest = index.resolve(read, read)?;
        manifest.layers.iter_mut().for_each(|layer| layer.blob = path(&layer.blob));
        Ok((manifest, names))
    }
}

/// The entries of the one image that is meant. There is at least one.
fn choose<T>(
    mut entries: Vec<T>,
    wanted: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
    is_one_image: impl Fn(&[T]) -> bool,
) -> Result<Vec<T>> {
    let all = format!("{:.400}", entries.iter().flat_map(&names).take(20).collect::<Vec<_>>().join(", "));
    let full = |name: &str| Name::parse(name).map_or(name.into(), |it| it.to_string());
    entries
        .retain(|entry| wanted.is_none_or(|wanted| names(entry).iter().any(|it| full(it) == full(wanted))));
    match entries.len() {
        0 => Err(ErrorCode::NotFound.because(format!("it holds no such image, only [{all}]"))),
        2.. if !is_one_image(&entries) => {
            Err(Error::invalid(format!("it holds several images, [{all}]"))
                .advise("add :NAME after its path"))
        }
        _ => Ok(entries),
    }
}

/// A sandbox may have put a pipe there, or a link to another of the user's files.
fn open_file(path: &Path, untrusted: &Untrusted) -> Result<File> {
    let failed = |error| unreadable(path, &error);
    let resolved = paths::resolve(path).map_err(failed)?;
    if let Some(link) = untrusted.planted_link(&resolved).filter(|_| !untrusted.contains(&resolved.real)) {
        return Err(ErrorCode::PermissionDenied
            .because(format!("{} is a link that a sandbox could have made", link.path.display()))
            .advise("name the real path"));
    }
    if !resolved.real.is_file() {
        return Err(Error::invalid(format!("{} is not a regular file", path.display())));
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = rustix::fs::openat2(CWD, &resolved.real, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    file.map(File::from).map_err(|errno| failed(errno.into()))
}

/// A compressed archive is first copied out, to a file that loses its name.
fn seekable(file: File, fetch: &Fetch) -> Result<File> {
    let mut start = [0; MAGIC_BYTES];
    let compression = file.read_at(&mut start, 0).and_then(|_| Compression::of(&start));
    if compression.map_err(|error| unusable(&error))? == Compression::None {
        return Ok(file);
    }
    let staged = fetch.images.stage()?;
    let copy = || {
        let budget = Budget::new(Some(file.metadata()?.len()), fetch.is_cancelled.clone());
        let copy = File::create_new(staged.path().join("archive"))?;
        let mut plain =
            stream::Counted(stream::decompressed(&file, &budget)?, |bytes| budget.add_written(&copy, bytes));
        let mut writer = io::BufWriter::with_capacity(CHUNK_BYTES, &copy);
        io::copy(&mut plain, &mut writer).and_then(|_| writer.flush())?;
        copy.try_clone().and_then(|mut copy| copy.rewind().map(|()| copy))
    };
    copy().map_err(|error| unusable(&error))
}

/// By their absolute paths.
fn members(file: &File) -> io::Result<HashMap<PathBuf, Member>> {
    let mut archive = tar::Archive::new(HeaderReader { file, left: MAX_HEADER_BYTES * 64 });
    let mut members = HashMap::new();
    for (count, entry) in archive.entries_with_seek()?.enumerate() {
        let entry = entry?;
        if count == MAX_MEMBERS {
            return Err(past_limit("it has more than the limit of 20,000 members"));
        }
        let path = paths::normalize(&Path::new("/").join(entry.path()?));
        let link = |from: &Path| {
            io::Result::Ok(paths::normalize(&from.join(entry.link_name()?.unwrap_or_default())))
        };
        let member = match entry.header().entry_type() {
            EntryType::Regular => Member::File { offset: entry.raw_file_position(), size: entry.size() },
            EntryType::Symlink => Member::Link(link(path.parent().unwrap_or(&path))?),
            EntryType::Link => Member::Link(link("/".as_ref())?),
            _ => continue,
        };
        members.insert(path, member);
    }
    Ok(members)
}

/// Limits what is read, and not what is passed over.
struct HeaderReader<'a> {
    file: &'a File,
    left: u64,
}

impl Read for HeaderReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        let left = self.left.checked_sub(length as u64);
        self.left = left.ok_or_else(|| past_limit("its headers are larger than the limit of 16 MiB"))?;
        Ok(length)
    }
}

impl Seek for HeaderReader<'_> {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    let code = if error.kind() == io::ErrorKind::NotFound { ErrorCode::NotFound } else { ErrorCode::Io };
    code.because(format!("{:.300}: {}", path.to_string_lossy(), describe(error)))
}
