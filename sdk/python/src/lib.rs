//! `tierio._native`. Its types and their documentation are in `tierio/_native.pyi`.

mod arguments;
mod buffers;
mod calls;
mod device;
mod digest;
mod errors;
mod file;
mod kv;
mod node;
mod queue;
mod shared_buffer;
mod stopping;
mod watch;

use pyo3::prelude::*;

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use super::node::{Node, connect};

    #[pymodule_export]
    use super::{kv::Kv, queue::Completion, queue::Queue};

    #[pymodule_export]
    use super::file::{File, open};

    #[pymodule_export]
    use super::shared_buffer::{SharedBuffer, allocate, import_buffer};

    #[pymodule_export]
    use super::{digest::FileVersion, watch::Watch};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
