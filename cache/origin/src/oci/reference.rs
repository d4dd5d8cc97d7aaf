//! The address of an artifact, `REGISTRY/NAME[:TAG|@DIGEST]`.

use std::fmt;
use std::net::IpAddr;

use reqwest::Url;
use tierio_types::error::{Error, Result};

use crate::Environment;
use crate::digest::Digest;

pub const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Debug, PartialEq)]
pub struct Artifact {
    /// The host, with its port if it has one.
    pub registry: String,
    pub name: String,
    /// A tag or a digest.
    pub version: String,
}

/// Docker Hub goes by several names.
pub fn usual_name(registry: &str) -> &str {
    match registry {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB,
        other => other,
    }
}

impl Artifact {
    pub fn parse(text: &str) -> Result<Self> {
        let malformed = |rule: &str| {
            Error::Invalid(format!("write the origin as oci://REGISTRY/NAME[:TAG|@DIGEST]{rule}"))
        };
        let (registry, rest) =
            text.trim_end_matches('/').split_once('/').ok_or_else(|| malformed(""))?;
        let is_host = (registry.contains(['.', ':']) || registry == "localhost")
            && registry.chars().all(|c| c.is_ascii_alphanumeric() || ".:-[]".contains(c))
            && Url::parse(&format!("https://{registry}")).is_ok();
        if !is_host {
            return Err(malformed(", with a host such as docker.io and no password"));
        }
        let (rest, digest) = rest.split_once('@').map_or((rest, None), |(a, b)| (a, Some(b)));
        let (name, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        if !name.split('/').all(is_word) || !is_word(tag) {
            return Err(malformed(
                ", where names and tags have only letters, digits and ._-; choose files with --include",
            ));
        }
        let version = match digest {
            Some(digest) => Digest::try_from(digest.to_owned())?.to_string(),
            None => tag.into(),
        };
        let registry = usual_name(&registry.to_ascii_lowercase()).to_owned();
        let is_official = registry == DOCKER_HUB && !name.contains('/');
        let name = if is_official { format!("library/{name}") } else { name.into() };
        Ok(Self { registry, name, version })
    }

    /// The digest, if the address gives one instead of a tag.
    pub fn digest(&self) -> Option<Digest> {
        self.version.clone().try_into().ok()
    }

    /// As for `oras`, a registry on this machine is taken to have no TLS.
    pub fn endpoint(&self, environment: &Environment) -> Result<Url> {
        let host =
            if self.registry == DOCKER_HUB { "registry-1.docker.io" } else { &self.registry };
        let url = |scheme| crate::web::endpoint("the registry", &format!("{scheme}://{host}"));
        let is_plain = match environment.get("OCI_PLAIN_HTTP") {
            Some(_) => environment.is_true("OCI_PLAIN_HTTP"),
            None => url("https")?.host_str().is_some_and(|host| {
                let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
                host == "localhost" || address.is_ok_and(|it| it.is_loopback())
            }),
        };
        url(if is_plain { "http" } else { "https" })
    }
}

impl fmt::Display for Artifact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.digest().is_some() { '@' } else { ':' };
        write!(f, "oci://{}/{}{mark}{}", self.registry, self.name, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_read_as_docker_reads_them() {
        let digest = Digest::of(b"");
        let (both, pinned) = (format!("r.io/a:v1@{digest}"), format!("oci://r.io/a@{digest}"));
        for (text, shown, endpoint) in [
            (
                "index.docker.io/a",
                "oci://docker.io/library/a:latest",
                "https://registry-1.docker.io/",
            ),
            ("localhost:5000/a/b:V_1", "oci://localhost:5000/a/b:V_1", "http://localhost:5000/"),
            ("[::1]:5000/a/", "oci://[::1]:5000/a:latest", "http://[::1]:5000/"),
            (&both, &pinned, "https://r.io/"),
        ] {
            let artifact = Artifact::parse(text).unwrap();
            assert_eq!(artifact.to_string(), shown);
            assert_eq!(artifact.endpoint(&Environment::default()).unwrap().as_str(), endpoint);
        }
        for text in ["r.io", "ai/a", "u:SECRET@r.io/a", "r.io/../a", "r.io/a:", "r.io/a@sha256:0"] {
            assert!(!Artifact::parse(text).unwrap_err().to_string().contains("SECRET"));
        }
    }
}
