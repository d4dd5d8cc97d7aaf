//! Listing a directory a page at a time, with the files that are still being written.

use std::ffi::OsString;

use fuser::{Errno, FileHandle, INodeNo, ReplyDirectory};
use tierio_cache::{Names, Shape};
use tokio::sync::Mutex;

use super::Shared;
use crate::attributes::{file_type, number_for};
use crate::callers::Caller;

pub struct OpenDirectory {
    number: INodeNo,
    position: Mutex<Option<Position>>,
}

struct Position {
    page: Names,
    /// How many names came before the page.
    start: usize,
    /// Sorted. They are in the first page, and left out of the others.
    drafts: Vec<OsString>,
}

impl Shared {
    pub fn open_directory(&self, number: INodeNo) -> FileHandle {
        self.directories.insert(OpenDirectory { number, position: Mutex::new(None) })
    }

    pub async fn list(
        &self,
        caller: Caller,
        handle: FileHandle,
        offset: u64,
        reply: &mut ReplyDirectory,
    ) -> Result<(), Errno> {
        let (directory, offset) =
            (self.directories.get(handle)?, tierio_transports::to_usize(offset));
        let mut position = directory.position.lock().await;
        let path = self.tree.lock().path(directory.number)?;
        let position =
            match position.take().filter(|position| offset > 0 && offset >= position.start) {
                Some(ongoing) => position.insert(ongoing),
                None => {
                    let drafts = {
                        let tree = self.tree.lock();
                        tree.drafts_in(tree.inode(directory.number)?.node)
                    };
                    let mut page = self.ask(caller, &path, self.store.list(&path, None)).await?;
                    page.names.retain(|(name, _)| drafts.binary_search(name).is_err());
                    let dots = [".", ".."].map(|name| (name.into(), Shape::Directory));
                    let files = drafts.iter().map(|name| (name.clone(), Shape::File));
                    page.names.splice(0..0, dots.into_iter().chain(files));
                    position.insert(Position { page, start: 0, drafts })
                }
            };
        while offset >= position.start + position.page.names.len() && position.page.next.is_some() {
            let mut page =
                self.ask(caller, &path, self.store.list(&path, position.page.next.clone())).await?;
            page.names.retain(|(name, _)| position.drafts.binary_search(name).is_err());
            position.start += std::mem::replace(&mut position.page, page).names.len();
        }
        let names = position.page.names.get(offset - position.start..).unwrap_or_default();
        for (next, (name, shape)) in (offset as u64 + 1..).zip(names) {
            if reply.add(number_for(path.join(name)), next, file_type(shape), name) {
                break;
            }
        }
        Ok(())
    }
}
