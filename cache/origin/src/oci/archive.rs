//! Reads which members a tar archive has, and where their bytes are. Every call here blocks.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, Read, Seek, SeekFrom};

use serde::{Deserialize, Serialize};
use tar::{Archive, EntryType};

const MAX_MEMBERS: usize = 1_000_000;
const MAX_NAMES_BYTES: usize = 256 << 20;
/// The library reads a long name or an extended header whole, whatever size it claims.
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// Its name is as the archive has it, and so may lead anywhere.
#[derive(Clone, Serialize, Deserialize)]
pub struct ArchiveMember {
    pub name: OsString,
    pub kind: MemberKind,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum MemberKind {
    Directory,
    File { offset: u64, size: u64 },
    Symlink(OsString),
    HardLink(OsString),
}

/// Bounds the memory that the members of an archive, or of a whole artifact, may take.
#[derive(Default)]
pub struct Allowance {
    members: usize,
    names_bytes: usize,
}

impl Allowance {
    pub fn count(&mut self, ArchiveMember { name, kind }: &ArchiveMember) -> io::Result<()> {
        self.members += 1;
        self.names_bytes += name.len();
        if let MemberKind::Symlink(target) | MemberKind::HardLink(target) = kind {
            self.names_bytes += target.len();
        }
        match self.members <= MAX_MEMBERS && self.names_bytes <= MAX_NAMES_BYTES {
            true => Ok(()),
            false => Err(io::Error::other(format!(
                "it has more than {MAX_MEMBERS} files, or 256 MiB of names"
            ))),
        }
    }
}

/// Fails once more is read than `left`. What is skipped does not count.
struct HeaderReader<'a, R> {
    archive: R,
    left: &'a Cell<u64>,
}

impl<R: Read> Read for HeaderReader<'_, R> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let count = self.archive.read(room)?;
        let left = self.left.get().checked_sub(count as u64);
        self.left.set(left.ok_or_else(|| io::Error::other("a header is over 1 MiB long"))?);
        Ok(count)
    }
}

impl<R: Seek> Seek for HeaderReader<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.archive.seek(to)
    }
}

/// Gives `None` for what a mount does not show, such as a device.
fn describe(mut entry: tar::Entry<'_, impl Read>) -> io::Result<Option<ArchiveMember>> {
    let (name, kind) = (entry.path()?.into_owned().into_os_string(), entry.header().entry_type());
    let is_map = |it: tar::PaxExtension<'_>| it.key_bytes().starts_with(b"GNU.sparse.");
    if kind.is_gnu_sparse() || entry.pax_extensions()?.is_some_and(|all| all.flatten().any(is_map))
    {
        return Err(io::Error::other(format!(
            "{name:?} is stored sparse; pack it without --sparse"
        )));
    }
    let target = entry.link_name()?.unwrap_or_default().into_owned().into_os_string();
    let kind = match kind {
        EntryType::Directory => MemberKind::Directory,
        EntryType::Regular | EntryType::Continuous => {
            MemberKind::File { offset: entry.raw_file_position(), size: entry.size() }
        }
        EntryType::Symlink => MemberKind::Symlink(target),
        EntryType::Link => MemberKind::HardLink(target),
        _ => return Ok(None),
    };
    Ok(Some(ArchiveMember { name, kind }))
}

/// Reads only the headers of an archive of `archive_bytes`.
pub fn members(archive: impl Read + Seek, archive_bytes: u64) -> io::Result<Vec<ArchiveMember>> {
    let (mut members, mut allowance) = (Vec::new(), Allowance::default());
    let left = &Cell::new(MAX_HEADER_BYTES);
    for entry in Archive::new(HeaderReader { archive, left }).entries_with_seek()? {
        let entry = entry?;
        if entry.size() > archive_bytes.saturating_sub(entry.raw_file_position()) {
            return Err(io::Error::other("the archive is cut short"));
        }
        if let Some(member) = describe(entry)? {
            allowance.count(&member)?;
            members.push(member);
        }
        left.set(MAX_HEADER_BYTES);
    }
    Ok(members)
}

/// The first member that is no directory, from the start of an archive.
pub fn first_file(start: impl Read) -> Option<ArchiveMember> {
    let mut archive = Archive::new(start.take(MAX_HEADER_BYTES));
    let mut members =
        archive.entries().ok()?.map_while(|entry| describe(entry.ok()?).ok()).flatten();
    members.find(|member| !matches!(member.kind, MemberKind::Directory))
}
