//! The functions of `tierio.h` that submit and poll.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use tierio_sdk::{Kv, Ticket};

use crate::arguments::{Array, Buffer, Handle, Key, Owned, Place, PutFields, Versioned};
use crate::calls::{self, Call};
use crate::status::{OK, Outcome, guard, report};

const ERROR_BYTES: usize = 500;

pub type Queue = tierio_sdk::Queue<Outcome>;

#[repr(C)]
struct Completion {
    ticket: Ticket,
    status: c_int,
    error: [u8; ERROR_BYTES],
}

impl Completion {
    fn new((ticket, outcome): (Ticket, Outcome)) -> Self {
        let mut completion = Self { ticket, status: OK, error: [0; ERROR_BYTES] };
        if let Err(failure) = outcome {
            let len = failure.message.floor_char_boundary(ERROR_BYTES - 1);
            completion.error[..len].copy_from_slice(&failure.message.as_bytes()[..len]);
            completion.status = failure.status;
        }
        completion
    }
}

pub fn submit(
    queue: Handle<Queue>,
    ticket: Place<Ticket>,
    prepare: impl FnOnce() -> Outcome<Call>,
) -> c_int {
    report(|| {
        let call = prepare()?;
        ticket.fill("ticket", || Ok(queue.get("queue")?.submit(|| guard(call))?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tierio_queue_open(threads: usize, queue: Place<Owned<Queue>>) -> c_int {
    report(|| queue.fill("queue", || Ok(Owned::new(Queue::new(threads)?))))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_queue_close(_queue: Owned<Queue>) {}

#[unsafe(no_mangle)]
extern "C" fn tierio_queue_fd(queue: Handle<Queue>) -> c_int {
    queue.get("queue").map_or(-1, |queue| queue.as_fd().as_raw_fd())
}

#[unsafe(no_mangle)]
extern "C" fn tierio_queue_poll(
    queue: Handle<Queue>,
    completions: Place<Completion>,
    most: usize,
    timeout_ms: c_int,
    count: Place<usize>,
) -> c_int {
    report(|| {
        let completions = completions.require("completions", most)?;
        let timeout = u64::try_from(timeout_ms).ok().map(Duration::from_millis);
        count.fill("count", || {
            let finished = queue.get("queue")?.poll(most, timeout)?;
            let count = finished.len();
            completions.write_all(finished.into_iter().map(Completion::new));
            Ok(count)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tierio_submit_put(
    queue: Handle<Queue>,
    kv: Handle<Kv>,
    keys: Array<Key>,
    values: Array<Buffer>,
    count: usize,
    options: Versioned<PutFields>,
    results: Place<i64>,
    ticket: Place<Ticket>,
) -> c_int {
    submit(queue, ticket, || calls::put(kv, keys, values, count, options, results))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_submit_get(
    queue: Handle<Queue>,
    kv: Handle<Kv>,
    keys: Array<Key>,
    buffers: Array<Buffer>,
    offsets: Array<usize>,
    count: usize,
    lengths: Place<i64>,
    ticket: Place<Ticket>,
) -> c_int {
    submit(queue, ticket, || calls::get(kv, keys, buffers, offsets, count, lengths, false))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_submit_get_direct(
    queue: Handle<Queue>,
    kv: Handle<Kv>,
    keys: Array<Key>,
    buffers: Array<Buffer>,
    offsets: Array<usize>,
    count: usize,
    lengths: Place<i64>,
    ticket: Place<Ticket>,
) -> c_int {
    submit(queue, ticket, || calls::get(kv, keys, buffers, offsets, count, lengths, true))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_submit_lookup(
    queue: Handle<Queue>,
    kv: Handle<Kv>,
    keys: Array<Key>,
    count: usize,
    lengths: Place<i64>,
    ticket: Place<Ticket>,
) -> c_int {
    submit(queue, ticket, || calls::lookup(kv, keys, count, lengths))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_submit_longest_prefix(
    queue: Handle<Queue>,
    kv: Handle<Kv>,
    keys: Array<Key>,
    count: usize,
    found: Place<usize>,
    ticket: Place<Ticket>,
) -> c_int {
    submit(queue, ticket, || calls::longest_prefix(kv, keys, count, found))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_submit_delete(
    queue: Handle<Queue>,
    kv: Handle<Kv>,
    keys: Array<Key>,
    count: usize,
    results: Place<i64>,
    ticket: Place<Ticket>,
) -> c_int {
    submit(queue, ticket, || calls::flags(kv, keys, count, results, Kv::delete_many))
}

#[unsafe(no_mangle)]
extern "C" fn tierio_submit_flush(
    queue: Handle<Queue>,
    kv: Handle<Kv>,
    ticket: Place<Ticket>,
) -> c_int {
    report(|| {
        let call = calls::flush(kv)?;
        ticket.fill("ticket", || Ok(queue.get("queue")?.submit_after_all(|| guard(call))?))
    })
}
