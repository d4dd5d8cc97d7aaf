//! The functions of `tierio.h` for files and shared memory.

use std::ffi::c_int;
use std::sync::Arc;

use tierio_sdk::{File, SharedBuffer, Ticket};

use crate::arguments::{Array, Buffer, Handle, Owned, Part, Place, Text, check_flags};
use crate::calls::{Call, length};
use crate::queue::{Queue, submit};
use crate::status::{Failure, Outcome, report};

type Shared = Arc<File>;

fn read(
    file: Handle<Shared>,
    buffers: Array<Buffer>,
    offsets: Array<u64>,
    count: usize,
    lengths: Place<i64>,
) -> Outcome<Call> {
    let (file, mut buffers) = (file.get("file")?.clone(), buffers.copy(count)?);
    let offsets = offsets.read("offsets", count)?.to_vec();
    let lengths = lengths.require("lengths", count)?;
    Ok(Box::new(move || {
        let counts = file.read_many_into(&mut buffers, &offsets)?;
        lengths.write_all(counts.into_iter().map(Some).map(length));
        Ok(())
    }))
}

fn write(
    file: Handle<Shared>,
    buffers: Array<Buffer>,
    offsets: Array<u64>,
    count: usize,
) -> Outcome<Call> {
    let (file, buffers) = (file.get("file")?.clone(), buffers.copy(count)?);
    let offsets = offsets.read("offsets", count)?.to_vec();
    Ok(Box::new(move || Ok(file.write_many_from(&buffers, &offsets)?)))
}

fn end(file: Owned<Shared>, how: fn(File) -> tierio_sdk::Result<()>) -> c_int {
    report(|| Ok(file.into_inner().and_then(File::when_idle).map_or(Ok(()), how)?))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_file_open(path: Text, flags: u32, file: Place<Owned<Shared>>) -> c_int {
    const CREATE: u32 = 1;
    report(|| {
        check_flags(flags.into(), CREATE.into())?;
        let path = path.read().ok_or_else(|| Failure::null("path"))?;
        let open = || if flags == CREATE { File::create(path) } else { File::open(path) };
        file.fill("file", || Ok(Owned::new(open()?.into())))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tierio_file_size(file: Handle<Shared>) -> u64 {
    file.get("file").map_or(0, |file| file.size())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_file_read(
    file: Handle<Shared>,
    buffers: Array<Buffer>,
    offsets: Array<u64>,
    count: usize,
    lengths: Place<i64>,
) -> c_int {
    report(|| read(file, buffers, offsets, count, lengths)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_file_write(
    file: Handle<Shared>,
    buffers: Array<Buffer>,
    offsets: Array<u64>,
    count: usize,
) -> c_int {
    report(|| write(file, buffers, offsets, count)?())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_submit_read(
    queue: Handle<Queue>,
    file: Handle<Shared>,
    buffers: Array<Buffer>,
    offsets: Array<u64>,
    count: usize,
    lengths: Place<i64>,
    ticket: Place<Ticket>,
) -> c_int {
    submit(queue, ticket, || read(file, buffers, offsets, count, lengths))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_submit_write(
    queue: Handle<Queue>,
    file: Handle<Shared>,
    buffers: Array<Buffer>,
    offsets: Array<u64>,
    count: usize,
    ticket: Place<Ticket>,
) -> c_int {
    submit(queue, ticket, || write(file, buffers, offsets, count))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_file_sync(file: Handle<Shared>) -> c_int {
    report(|| Ok(file.get("file")?.sync()?))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_file_close(file: Owned<Shared>) -> c_int {
    end(file, File::close)
}

#[unsafe(no_mangle)]
extern "C" fn tierio_file_discard(file: Owned<Shared>) -> c_int {
    end(file, File::discard)
}

#[unsafe(no_mangle)]
extern "C" fn tierio_memory_allocate(len: usize, memory: Place<Owned<SharedBuffer>>) -> c_int {
    report(|| memory.fill("memory", || Ok(Owned::new(SharedBuffer::allocate(len)?))))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_memory_import(fd: c_int, memory: Place<Owned<SharedBuffer>>) -> c_int {
    report(|| memory.fill("memory", || Ok(Owned::new(SharedBuffer::import_number(fd)?))))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_memory_bytes(memory: Handle<SharedBuffer>) -> Part {
    let bytes = |memory: &SharedBuffer| Part { start: memory.as_raw(), len: memory.len() };
    memory.get("memory").map_or(Part { start: std::ptr::null_mut(), len: 0 }, bytes)
}

#[unsafe(no_mangle)]
extern "C" fn tierio_memory_free(_memory: Owned<SharedBuffer>) {}
