//! The fields that the driver uses of CSI 1 and of the kubelet's plug-in registration. A message that
//! has none of them is `()`.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Message)]
pub struct RegistrationInfo {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub supported_versions: Vec<String>,
}

#[derive(Message)]
pub struct RegistrationStatus {
    #[prost(bool, tag = "1")]
    pub is_registered: bool,
    #[prost(string, tag = "2")]
    pub error: String,
}

#[derive(Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
}

#[derive(Message)]
pub struct ProbeAnswer {
    #[prost(message, optional, tag = "1")]
    pub is_ready: Option<bool>,
}

#[derive(Message)]
pub struct NodeInfo {
    #[prost(string, tag = "1")]
    pub node_id: String,
}

/// It is not `Debug`, since it holds credentials.
#[derive(Message)]
#[prost(skip_debug)]
pub struct PublishRequest {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(string, tag = "4")]
    pub target_path: String,
    #[prost(message, optional, tag = "5")]
    pub capability: Option<Capability>,
    #[prost(bool, tag = "6")]
    pub is_read_only: bool,
    #[prost(btree_map = "string, string", tag = "7")]
    pub secrets: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "8")]
    pub attributes: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct Capability {
    /// This is absent if a block device is asked for.
    #[prost(message, optional, tag = "2")]
    pub file_system: Option<MountVolume>,
    #[prost(message, optional, tag = "3")]
    pub access: Option<AccessMode>,
}

#[derive(Message)]
pub struct MountVolume {
    #[prost(string, repeated, tag = "2")]
    pub mount_options: Vec<String>,
}

#[derive(Message)]
pub struct AccessMode {
    #[prost(int32, tag = "1")]
    pub mode: i32,
}

impl AccessMode {
    const SINGLE_NODE_READER_ONLY: i32 = 2;
    const MULTI_NODE_READER_ONLY: i32 = 3;

    pub fn is_read_only(&self) -> bool {
        [Self::SINGLE_NODE_READER_ONLY, Self::MULTI_NODE_READER_ONLY].contains(&self.mode)
    }
}

#[derive(Message)]
pub struct UnpublishRequest {
    #[prost(string, tag = "1")]
    pub volume_id: String,
    #[prost(string, tag = "2")]
    pub target_path: String,
}
