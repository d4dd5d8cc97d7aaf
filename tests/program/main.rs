//! The built program, as its users run it. `make test` provides the tools and the root for that.

mod accelerators;
mod devices;
mod direct;
mod kv;
mod mount;
mod origins;
mod pool;
mod restarts;
mod support;
mod tenants;
mod watch;
mod writes;
