//! The one place where the cache's errors become error numbers.

use fuser::Errno;
use tierio_types::error::Error;

pub fn errno(error: &Error) -> Errno {
    match error {
        Error::NotFound(_) => Errno::ENOENT,
        Error::Denied(_) | Error::Rotating { .. } => Errno::EACCES,
        Error::Changed => Errno::ESTALE,
        Error::Refused { errno, .. } => Errno::from_i32(errno.raw_os_error()),
        Error::TooLarge => Errno::EFBIG,
        Error::Unavailable { .. } | Error::Stalled(_) | Error::Preparing | Error::Invalid(_) => {
            Errno::EIO
        }
    }
}
