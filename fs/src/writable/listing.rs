//! Listing a directory a page at a time.

use std::collections::HashMap;
use std::ffi::OsString;

use fuser::{Errno, INodeNo, ReplyDirectory};
use tierio_writes::{Names, Shape};
use tokio::sync::Mutex;

use super::WritableState;
use crate::attributes::file_type;
use crate::callers::Caller;
use crate::served_names::ServedNames;

pub struct DirectoryHandle {
    number: INodeNo,
    progress: Mutex<(Option<PageCursor>, ServedNames)>,
}

struct PageCursor {
    page: Names,
    /// The offset in the directory at which `page` starts.
    start: usize,
}

/// Puts the names that have been served at their offsets, and all others after them.
fn served_first(served: Vec<OsString>, all: Vec<(OsString, Shape)>) -> Vec<(OsString, Shape)> {
    let places: HashMap<_, _> = served.iter().cloned().zip(0..).collect();
    let mut names: Vec<_> = served.into_iter().map(|name| (name, Shape::File)).collect();
    for (name, shape) in all {
        match places.get(&name) {
            Some(&place) => names[place] = (name, shape),
            None => names.push((name, shape)),
        }
    }
    names
}

impl DirectoryHandle {
    pub fn new(number: INodeNo, served: ServedNames) -> Self {
        Self { number, progress: Mutex::new((None, served)) }
    }

    pub async fn list(
        &self,
        state: &WritableState,
        caller: Caller,
        offset: u64,
        reply: &mut ReplyDirectory,
    ) -> Result<(), Errno> {
        let offset = tierio_io::to_usize(offset);
        let (position, served) = &mut *self.progress.lock().await;
        let page = |from| state.ask(caller, self.number, state.store.list(self.number.0, from));
        let position = match position
            .take()
            .filter(|position| offset > 0 && offset >= position.start)
        {
            Some(ongoing) => position.insert(ongoing),
            None => {
                let mut first = page(None).await?;
                first.names.splice(0..0, [".", ".."].map(|name| (name.into(), Shape::Directory)));
                if offset > 0 {
                    while let Some(cursor) = first.next.take() {
                        let more = page(Some(cursor)).await?;
                        first.names.extend(more.names);
                        first.next = more.next;
                    }
                    first.names = served_first(served.all(), first.names);
                }
                position.insert(PageCursor { page: first, start: 0 })
            }
        };
        while offset >= position.start + position.page.names.len() && position.page.next.is_some() {
            let next = page(position.page.next.clone()).await?;
            position.start += std::mem::replace(&mut position.page, next).names.len();
        }
        let names = position.page.names.get(offset - position.start..).unwrap_or_default();
        let mut added = Vec::new();
        for (next, (name, shape)) in (offset as u64 + 1..).zip(names) {
            let number = if name == "." {
                self.number.0
            } else {
                state.store.number_of((self.number.0, name))
            };
            if reply.add(INodeNo(number), next, file_type(shape), name) {
                break;
            }
            added.push(name.clone());
        }
        served.note(offset, added);
        Ok(())
    }
}
