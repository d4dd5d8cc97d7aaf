//! Object stores that others wrote, each in a network of the test's own.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use crate::support::*;

pub const SECRET: &str = "dummy/SECRET+1";
pub const AZURE_KEY: &str = "ZHVtbXktU0VDUkVULWtleQ==";
const ADDRESS: &str = "127.0.0.1:9000";

fn serve(command: &mut Command, address: &str) -> Process {
    await_listening(command.stdout(Stdio::null()).stderr(Stdio::null()), address)
}

pub fn await_listening(command: &mut Command, address: &str) -> Process {
    let mut server = Process::start(command);
    eventually("the server listens", || {
        assert!(server.is_running(), "{command:?} has ended");
        TcpStream::connect(address).is_ok()
    });
    server
}

fn curl() -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-fsS", "--noproxy", "*", "--insecure"]);
    curl
}

/// Has the bucket `bucket`, and the user `tester`.
pub struct S3Server {
    pub url: String,
    _processes: Vec<Process>,
}

impl S3Server {
    fn with_bucket(scheme: &str, _processes: Vec<Process>) -> Self {
        let server = Self { url: format!("{scheme}://{ADDRESS}"), _processes };
        eventually("the bucket is made", || server.put("").output().unwrap().status.success());
        server
    }

    /// With TLS if `certs/` has a certificate.
    pub fn minio(world: &World) -> Self {
        isolate_network();
        let mut minio = Command::new("minio");
        minio.args(["server", "--address", ADDRESS, "--certs-dir", "certs", "minio"]);
        minio.current_dir(&world.root).env("HOME", &world.root);
        minio.envs([("MINIO_ROOT_USER", "tester"), ("MINIO_ROOT_PASSWORD", SECRET)]);
        minio.envs(
            ["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|name| (name, "off")),
        );
        let scheme = if world.root.join("certs").exists() { "https" } else { "http" };
        Self::with_bucket(scheme, vec![serve(&mut minio, ADDRESS)])
    }

    pub fn seaweedfs(world: &World) -> Self {
        isolate_network();
        let mut weed = Command::new("weed");
        weed.current_dir(&world.root).env("HOME", &world.root);
        weed.args([
            "server",
            "-ip=127.0.0.1",
            "-dir=.",
            "-master.telemetry=false",
            "-s3",
            "-s3.port=9000",
        ]);
        weed.args([
            "-master.volumeSizeLimitMB=256",
            "-master.raftHashicorp",
            "-master.electionTimeout=1s",
        ]);
        weed.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        weed.envs([("AWS_ACCESS_KEY_ID", "tester"), ("AWS_SECRET_ACCESS_KEY", SECRET)]);
        Self::with_bucket("http", vec![serve(&mut weed, ADDRESS)])
    }

    /// Ceph's gateway, on one monitor and one store in memory.
    pub fn ceph(world: &World) -> Self {
        isolate_network();
        let (root, id) = (world.root.display(), "11111111-1111-4111-8111-111111111111");
        let settings = format!(
            "[global]\nfsid = {id}\nmon host = v2:127.0.0.1:3300\npublic addr = 127.0.0.1\n\
             auth cluster required = none\nauth service required = none\nauth client required = none\n\
             run dir = {root}\nlog file = {root}/$name.log\ncrash dir = {root}\n\
             mon cluster log file = {root}/cluster.log\nmon data avail crit = 0\n\
             mon data = {root}/mon\nosd data = {root}/osd\nrgw data = {root}\n\
             osd objectstore = memstore\nosd pool default size = 1\nosd pool default pg num = 4\n\
             osd crush chooseleaf type = 0\nms mon client mode = crc\n\
             rgw frontends = beast endpoint={ADDRESS}\n"
        );
        write(&world.root.join("ceph.conf"), settings.as_bytes());
        let shell = |line: &str| {
            let mut shell = world.command("sh");
            shell.args(["-ec", line]).env("CEPH_CONF", world.root.join("ceph.conf"));
            shell
        };
        succeed(&mut shell("mkdir mon osd; ceph-mon -i a --mkfs"));
        let monitor = serve(&mut shell("exec ceph-mon -i a -f"), "127.0.0.1:3300");
        succeed(&mut shell(&format!("ceph osd new {id}; ceph-osd -i 0 --mkfs --osd-uuid {id}")));
        let store = Process::start(shell("exec ceph-osd -i 0 -f").stderr(Stdio::null()));
        let user =
            "radosgw-admin user create --uid tester --display-name tester --access-key tester";
        succeed(&mut shell(&format!("{user} --secret '{SECRET}'")));
        let gateway = serve(&mut shell("exec radosgw -f"), ADDRESS);
        Self::with_bucket("http", vec![gateway, store, monitor])
    }

    /// `target` follows the bucket in the URL.
    pub fn put(&self, target: &str) -> Command {
        let mut curl = curl();
        curl.args([
            "-X",
            "PUT",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            &format!("tester:{SECRET}"),
        ]);
        curl.args([
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            &format!("{}/bucket{target}", self.url),
        ]);
        curl
    }

    /// As rclone names it.
    pub fn remote(&self, prefix: &str) -> String {
        let url = &self.url;
        format!(
            ":s3,provider=Other,endpoint='{url}',access_key_id=tester,secret_access_key='{SECRET}':bucket/{prefix}"
        )
    }
}

/// Has the account `tester`, and in it the container `container`.
pub struct Azurite {
    pub url: String,
    _process: Process,
}

impl Azurite {
    pub fn start(world: &World) -> Self {
        isolate_network();
        let mut azurite = Command::new("azurite-blob");
        azurite.args([
            "--silent",
            "--disableTelemetry",
            "--inMemoryPersistence",
            "--skipApiVersionCheck",
        ]);
        azurite.args(["--blobHost", "127.0.0.1", "--blobPort", "9000"]).current_dir(&world.root);
        let _process =
            serve(azurite.env("AZURITE_ACCOUNTS", format!("tester:{AZURE_KEY}")), ADDRESS);
        let azurite = Self { url: format!("http://{ADDRESS}/tester"), _process };
        succeed(rclone().args(["mkdir", &azurite.remote()]));
        azurite
    }

    pub fn connection_string(&self) -> String {
        format!("AccountName=tester;AccountKey={AZURE_KEY};BlobEndpoint={}", self.url)
    }

    /// A shared access signature for the container, which ends in the secret part.
    pub fn signature(&self, permissions: &str) -> String {
        let sign = "import base64, hmac, sys, urllib.parse as u\n\
            text = sys.argv[2] + '\\n\\n2099-01-01T00:00:00Z\\n/blob/tester/container\\n\\n\\n\\n2015-04-05\\n\\n\\n\\n\\n'\n\
            print(u.quote(base64.b64encode(hmac.digest(base64.b64decode(sys.argv[1]), text.encode(), 'sha256')), safe=''))";
        let signature = succeed(python(sign).args([AZURE_KEY, permissions]));
        format!(
            "sv=2015-04-05&sr=c&sp={permissions}&se=2099-01-01T00%3A00%3A00Z&sig={}",
            signature.trim()
        )
    }

    pub fn put(&self, blob: &str, query: &str) -> Command {
        let mut curl = curl();
        let url = format!("{}/container/{blob}?{query}{}", self.url, self.signature("racwdl"));
        curl.args(["-X", "PUT", "-H", "x-ms-blob-type: BlockBlob", &url]);
        curl
    }

    pub fn remote(&self) -> String {
        format!(":azureblob,account=tester,key='{AZURE_KEY}',endpoint='{}':container", self.url)
    }
}

pub fn rclone() -> Command {
    let mut rclone = Command::new("rclone");
    rclone.arg("--config=").env_remove("AWS_CA_BUNDLE").env("AWS_EC2_METADATA_DISABLED", "true");
    rclone
}
