//! Serves the requests that make, remove and rename names, and those that set extended attributes.
//! Each runs to its end, and takes effect once even if it is sent again.

use std::ffi::OsStr;

use fuser::{INodeNo, ReplyEmpty, ReplyEntry, Request};
use rustix::fs::XattrFlags;
use tierio_writes::{Creation, Name, Shape};

use super::replies::entry;
use super::{WritableFs, xattrs};
use crate::serving::done;

impl WritableFs {
    pub(super) fn make(
        &self,
        request: &Request,
        (parent, name): Name<'_>,
        shape: Shape,
        creation: Creation,
        reply: ReplyEntry,
    ) {
        let name = name.to_owned();
        self.serve(request, |state, caller| async move {
            let (name, attempt) = ((parent, &*name), state.attempts.begin(caller.request_id()));
            let making = state.make(&attempt, name, shape, creation);
            state.finish_at(caller, name, making, entry(&state, reply)).await;
        });
    }

    pub(super) fn add_name(
        &self,
        request: &Request,
        inode: INodeNo,
        (parent, name): Name<'_>,
        reply: ReplyEntry,
    ) {
        let name = name.to_owned();
        self.serve(request, |state, caller| async move {
            let attempt = state.attempts.begin(caller.request_id());
            let linking = state.link(&attempt, inode, (parent, &name));
            state.finish(caller, inode, linking, entry(&state, reply)).await;
        });
    }

    pub(super) fn remove(
        &self,
        request: &Request,
        (parent, name): Name<'_>,
        is_directory: bool,
        reply: ReplyEmpty,
    ) {
        let name = name.to_owned();
        self.serve(request, |state, caller| async move {
            let (name, attempt) = ((parent, &*name), state.attempts.begin(caller.request_id()));
            let removing = state.remove(&attempt, name, is_directory);
            state.finish_at(caller, name, removing, done(reply)).await;
        });
    }

    pub(super) fn move_name(
        &self,
        request: &Request,
        [from, to]: [Name<'_>; 2],
        may_replace: bool,
        reply: ReplyEmpty,
    ) {
        let [from, to] = [from, to].map(|(parent, name)| (parent, name.to_owned()));
        self.serve(request, |state, caller| async move {
            let (from, attempt) = ((from.0, &*from.1), state.attempts.begin(caller.request_id()));
            let renaming = state.rename(&attempt, from, (to.0, &to.1), may_replace);
            state.finish_at(caller, from, renaming, done(reply)).await;
        });
    }

    pub(super) fn set_xattr(
        &self,
        request: &Request,
        inode: INodeNo,
        name: &OsStr,
        value: Option<&[u8]>,
        flags: XattrFlags,
        reply: ReplyEmpty,
    ) {
        let (name, value) = (name.to_owned(), value.map(Vec::from));
        self.serve(request, |state, caller| async move {
            let (store, attempt) = (&*state.store, state.attempts.begin(caller.request_id()));
            let setting = xattrs::set(store, inode.0, &name, value.as_deref(), flags, &attempt);
            state.finish(caller, inode, setting, done(reply)).await;
        });
    }
}
