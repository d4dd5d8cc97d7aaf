//! The options for connecting to a node.

use std::path::PathBuf;
use std::time::Duration;

/// How to reach a node. Start from `Options::default()`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Names the node. By default it is the one that the `tierio` command would use.
    pub cache_dir: Option<PathBuf>,
    /// A tenant's socket, in place of `cache_dir` and `config`. If none of the three is given, it is
    /// `TIERIO_SOCKET` if that is set. A tenant starts no node.
    pub socket: Option<PathBuf>,
    /// A file of settings, as for `--config`.
    pub config: Option<PathBuf>,
    /// Whether to start a node if none is there. On by default.
    pub start: bool,
    /// The `tierio` program. By default it is looked for on `PATH`.
    pub program: Option<PathBuf>,
    /// How long a silent node is waited for. 60 s by default.
    pub timeout: Duration,
    /// Asked, on the calling thread, when a signal interrupts a wait and while a flush goes on.
    /// `true` ends the call with [`crate::ErrorKind::Interrupted`].
    pub should_stop: Option<fn() -> bool>,
    /// For a node that this client starts. It is for tierio's own libraries, and may change.
    #[doc(hidden)]
    pub node_flags: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        let timeout = Duration::from_secs(60);
        Self {
            cache_dir: None,
            socket: None,
            config: None,
            start: true,
            program: None,
            timeout,
            should_stop: None,
            node_flags: Vec::new(),
        }
    }
}
