//! Tenants: their names, and the names under which a node stores their namespaces.

use serde::{Deserialize, Serialize};

pub const MAX_TENANT_NAME_BYTES: usize = 63;
/// The largest request on a tenant's socket.
pub const MAX_TENANT_REQUEST_BYTES: usize = 16 << 20;
/// A stored name is this, the tenant, a slash and the namespace. No client can spell it, since a
/// namespace has no control character.
const MARK: char = '\u{1}';

/// A budget that is not given stays as it is, or gets its default.
#[derive(Serialize, Deserialize)]
pub struct TenantRequest {
    pub name: String,
    pub socket: String,
    pub user: Option<u32>,
    pub group: Option<u32>,
    pub allow_other: bool,
    pub memory_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
}

pub fn is_tenant_name(name: &str) -> bool {
    name.len() <= MAX_TENANT_NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// The name under which a tenant's namespace is stored. With an empty one it stands for the tenant.
pub fn stored_name(tenant: &str, namespace: &str) -> String {
    format!("{MARK}{tenant}/{namespace}")
}

/// The tenant of a stored name, if it has one, and the name that its clients know.
pub fn split_stored_name(name: &str) -> (Option<&str>, &str) {
    let parts = name.strip_prefix(MARK).and_then(|rest| rest.split_once('/'));
    let parts = parts.filter(|(tenant, _)| is_tenant_name(tenant));
    parts.map_or((None, name), |(tenant, namespace)| (Some(tenant), namespace))
}
