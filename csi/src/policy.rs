//! What a pod may have.
//!
//! A persistent volume is the administrator's word, since making one already allows a `hostPath`. An
//! inline volume and every Secret are the word of whoever runs pods in that namespace.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use tierio_local::wire::MountRequest;
use tierio_local::wire::tenant::is_tenant_name;
use tierio_origin::{Address, Environment};

use crate::{AllowedServers, LocalNode, Strings};

/// The kubelet sets the attributes that begin with this, over any that the pod has given.
const KUBELET_PREFIX: &str = "csi.storage.k8s.io/";
const ANY_TENANT: &str = "*";
const ASK_FOR_PERSISTENT: &str = "ask the administrator for a persistent volume";

#[derive(Clone, Copy)]
pub struct TenantBudget {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

pub struct VolumePolicy {
    pub servers: AllowedServers,
    /// The tenants that there may be, by name, where `*` stands for all others.
    pub tenants: BTreeMap<String, TenantBudget>,
    /// The variables that lead to the node's own credentials.
    pub node_variables: Strings,
}

pub enum PodVolume {
    Origin(Box<OriginVolume>),
    Tenant { name: String, budget: TenantBudget },
}

pub struct OriginVolume {
    pub namespace: String,
    /// Its mountpoint is left empty.
    pub request: MountRequest,
    /// A mount stays on the commit that it found first, so a later pod must not share it.
    pub follows_branch: bool,
}

impl VolumePolicy {
    pub fn admit(
        &self,
        node: &dyn LocalNode,
        attributes: &Strings,
        secrets: &Strings,
    ) -> Result<PodVolume> {
        let of_kubelet = |name| attributes.get(&format!("{KUBELET_PREFIX}{name}"));
        let namespace = of_kubelet("pod.namespace").filter(|name| is_tenant_name(name));
        let namespace = namespace
            .context("the pod's namespace is missing; set podInfoOnMount in the CSIDriver")?;
        let is_persistent = of_kubelet("ephemeral").is_some_and(|answer| answer == "false");
        let mut settings = attributes.clone();
        settings.retain(|name, _| !name.starts_with(KUBELET_PREFIX));
        let Some(origin) = settings.remove("origin") else {
            ensure!(secrets.is_empty(), "the volume has a Secret but no origin");
            return self.admit_tenant(namespace, settings, is_persistent);
        };

        let origin = origin.trim();
        let is_kv = Address::namespace_in(origin.as_ref()).is_some();
        let address = (!is_kv).then(|| Address::parse(origin.as_ref())).transpose()?;
        match &address {
            Some(Address::Directory(path)) if is_persistent => {
                ensure!(path.is_absolute(), "the origin is neither a URL nor an absolute path");
            }
            _ if is_persistent => {}
            None => bail!("a pod may not mount the node's own KV; {ASK_FOR_PERSISTENT}"),
            Some(Address::Directory(_)) => {
                bail!(
                    "the origin is no URL, and a pod may not name a directory; {ASK_FOR_PERSISTENT}"
                )
            }
            Some(Address::Http(url)) => self.servers.require(url.as_str())?,
            Some(_) => {}
        }
        let environment = self.take_variables(&mut settings, secrets, is_persistent)?;
        // A Secret that turns TLS off names another server, which could get the node's login.
        let is_pods_server = !is_persistent || secrets.contains_key("OCI_PLAIN_HTTP");
        if let Some(Address::Oci(artifact)) = address.as_ref().filter(|_| is_pods_server) {
            self.servers.require(artifact.endpoint(&Environment(environment.clone()))?.as_str())?;
        }
        // Nothing would bound what pods keep in the node's cache directory.
        let request =
            MountRequest { keeps_own_files: false, ..node.mount_request(origin, &settings)? };
        Ok(PodVolume::Origin(Box::new(OriginVolume {
            namespace: namespace.clone(),
            request: MountRequest { environment, scope: Some(namespace.clone()), ..request },
            follows_branch: address.is_some_and(|it| it.follows_branch()),
        })))
    }

    fn admit_tenant(
        &self,
        namespace: &str,
        mut settings: Strings,
        is_persistent: bool,
    ) -> Result<PodVolume> {
        let name = settings.remove("tenant").unwrap_or(namespace.into());
        if let Some(other) = settings.keys().next() {
            bail!("the volume has the attribute {other:?} but no origin");
        }
        ensure!(is_tenant_name(&name), "{name:?} is no tenant's name");
        ensure!(
            is_persistent || name == namespace,
            "a pod in {namespace} may not use the tenant {name}; {ASK_FOR_PERSISTENT}"
        );
        let budget = self.tenants.get(&name).or(self.tenants.get(ANY_TENANT));
        let unlisted = || format!("{name} has no budget; the administrator can add it to tenants");
        Ok(PodVolume::Tenant { budget: *budget.with_context(unlisted)?, name })
    }

    /// Takes the attributes that concern credentials out of `settings`, and gives the mount's
    /// environment. That has no home directory, in which the node would look for credentials.
    fn take_variables(
        &self,
        settings: &mut Strings,
        secrets: &Strings,
        is_persistent: bool,
    ) -> Result<Strings> {
        let mut all = match settings.remove("credentials").as_deref() {
            None => Strings::from([("AWS_EC2_METADATA_DISABLED".into(), "true".into())]),
            Some("node") if is_persistent => self.node_variables.clone(),
            Some("node") => bail!("a pod may not use the node's credentials; {ASK_FOR_PERSISTENT}"),
            Some(_) => {
                bail!("credentials can only be `node`; name a Secret in nodePublishSecretRef")
            }
        };
        let of_secret = self.servers.check_variables(secrets).context("cannot use the Secret")?;
        ensure!(
            secrets.is_empty() || !of_secret.is_empty(),
            "the Secret has no credentials; name its keys like variables, such as AWS_ACCESS_KEY_ID or HF_TOKEN"
        );
        let own = Strings::from_iter(
            settings.extract_if(.., |name, _| Environment::configures_origins(name)),
        );
        all.extend(of_secret);
        all.extend(if is_persistent { own } else { self.servers.check_variables(&own)? });
        Ok(all)
    }
}
