//! The SDK's errors as the exceptions of `tierio/_errors.py`.

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use tierio_sdk::ErrorKind;

pyo3::import_exception!(tierio._errors, Error);
pyo3::import_exception!(tierio._errors, InvalidArgument);
pyo3::import_exception!(tierio._errors, TooLarge);
pyo3::import_exception!(tierio._errors, BufferTooSmall);
pyo3::import_exception!(tierio._errors, Unavailable);
pyo3::import_exception!(tierio._errors, DiskError);
pyo3::import_exception!(tierio._errors, DeviceError);

pub fn exception(error: tierio_sdk::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Invalid => InvalidArgument::new_err(message),
        ErrorKind::TooLarge => TooLarge::new_err(message),
        ErrorKind::BufferTooSmall => BufferTooSmall::new_err(message),
        ErrorKind::Unavailable => Unavailable::new_err(message),
        ErrorKind::Disk => DiskError::new_err(message),
        ErrorKind::Device => DeviceError::new_err(message),
        // Python makes it the subclass for that number, as `open` would raise.
        ErrorKind::File => PyOSError::new_err((error.os_error(), message)),
        _ => Error::new_err(message),
    }
}
