//! Buckets, hubs, registries and web servers: real ones where they can be had, and else mocks of what they do.

mod credentials;
mod hub;
mod hub_places;
mod hub_server;
mod hub_writes;
mod markers;
mod modelscope;
mod oci;
mod quirks;
mod real_servers;
mod registry;
mod servers;
mod web;
