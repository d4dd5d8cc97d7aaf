//! Docker's own registry, in a network of the test's own, and `oras` to fill it.

use std::fs::File;
use std::process::Command;

use serde_json::{Value, json};

use super::servers::await_listening;
use crate::support::*;

pub const HOST: &str = "127.0.0.1:5000";
pub const USER: &str = "tester";
pub const PASSWORD: &str = "dummy:SECRET";
/// `USER:PASSWORD` in base64, and as `htpasswd -B` writes it.
pub const AUTH: &str = "dGVzdGVyOmR1bW15OlNFQ1JFVA==";
pub const HTPASSWD: &str = "tester:$2y$04$aaaaaaaaaaaaaaaaaaaaaePR4faIlKECfz8s/JNYnH4456ZKdNGTq";

pub struct Registry<'a> {
    world: &'a World,
    _process: Process,
}

impl<'a> Registry<'a> {
    /// `auth` is that section of its settings. It keeps its blobs from one start to the next.
    pub fn start(world: &'a World, auth: Value) -> Self {
        let storage = json!({"filesystem": {"rootdirectory": world.root.join("registry")}});
        let mut settings = json!({"version": "0.1", "storage": storage, "http": {"addr": HOST}});
        if !auth.is_null() {
            settings["auth"] = auth;
        }
        write(&world.root.join("registry.yml"), settings.to_string().as_bytes());
        let mut registry = world.command("docker-registry");
        registry.env("PATH", std::env::var("PATH").unwrap());
        registry.args(["serve", "registry.yml"]).stderr(std::process::Stdio::null());
        registry.stdout(File::create(world.root.join("access.log")).unwrap());
        Self { world, _process: await_listening(&mut registry, HOST) }
    }

    /// Runs in the directory `files`.
    pub fn shell(&self, script: &str) -> String {
        let mut shell: Command = self.world.command("bash");
        std::fs::create_dir_all(self.world.root.join("files")).unwrap();
        shell
            .current_dir(self.world.root.join("files"))
            .env("HOST", HOST)
            .env("PATH", std::env::var("PATH").unwrap());
        succeed(shell.args(["-euc", script]))
    }

    /// Each layer is a file, its media type and its annotations, and nothing is added to those.
    pub fn push_layers(&self, name: &str, layers: &[(&str, &str, Value)]) {
        let describe = |(file, kind, annotations): &(&str, &str, Value)| {
            let push = format!("oras blob push --plain-http --descriptor $HOST/{name} {file}");
            let mut layer: Value = serde_json::from_str(&self.shell(&push)).unwrap();
            (layer["mediaType"], layer["annotations"]) = (json!(kind), annotations.clone());
            layer
        };
        self.shell("printf {} >empty");
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": describe(&("empty", "application/vnd.cncf.model.config.v1+json", json!({}))),
            "layers": Vec::from_iter(layers.iter().map(describe)),
        });
        write(&self.world.root.join("files/manifest"), manifest.to_string().as_bytes());
        self.shell(&format!("oras manifest push --plain-http $HOST/{name}:latest manifest"));
    }

    /// The bytes of layers that its access log says it has sent.
    pub fn sent_bytes(&self) -> usize {
        let log = std::fs::read_to_string(self.world.root.join("access.log")).unwrap();
        // The last line may be in the middle of being written.
        let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let reads = lines.filter(|line| line.contains("\"GET ") && line.contains("/blobs/"));
        reads.map(|line| line.split(' ').nth(9).unwrap().parse::<usize>().unwrap()).sum()
    }

    /// Changes the byte at `offset` in the stored layer that was pushed from `file`.
    pub fn damage(&self, file: &str, offset: usize) {
        let digest = &self.shell(&format!("sha256sum {file}"))[..64];
        let blobs = self.world.root.join("registry/docker/registry/v2/blobs/sha256");
        let path = blobs.join(&digest[..2]).join(digest).join("data");
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[offset] ^= 1;
        write(&path, &bytes);
    }
}
