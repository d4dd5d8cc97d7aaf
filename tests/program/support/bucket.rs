//! The bucket `b` on a [`Server`]. Unlike a bucket made of files, it can hold any key.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::random_bytes;
use super::server::{Request, Response, Server};

pub type Bytes = Arc<Vec<u8>>;
type Objects = BTreeMap<String, (Bytes, u64)>;

pub struct Bucket {
    pub server: Server,
    objects: Arc<Mutex<Objects>>,
    versions: Mutex<u64>,
}

impl Bucket {
    pub fn start() -> Self {
        let objects: Arc<Mutex<Objects>> = Arc::default();
        let served = objects.clone();
        let server = Server::start(move |request| answer(&served.lock(), request));
        Self { server, objects, versions: Mutex::new(0) }
    }

    /// Stores `len` bytes unlike any others, and returns them.
    pub fn put(&self, key: &str, len: usize) -> Bytes {
        let mut version = self.versions.lock();
        *version += 1;
        let bytes = Arc::new(random_bytes(*version, len));
        self.objects.lock().insert(key.into(), (bytes.clone(), *version));
        bytes
    }

    pub fn put_shards(&self, count: usize, len: usize) -> Vec<(String, Bytes)> {
        let names = (1..=count).map(|n| format!("model-{n:05}-of-{count:05}.safetensors"));
        names.map(|name| (name.clone(), self.put(&name, len))).collect()
    }

    pub fn delete(&self, key: &str) {
        self.objects.lock().remove(key);
    }
}

fn answer(objects: &Objects, request: &Request) -> Response {
    if request.path == "/b" {
        return list(objects, request);
    }
    let Some(key) = request.path.strip_prefix("/b/") else {
        return Response::new(404, "<Error><Code>NoSuchBucket</Code></Error>");
    };
    let Some((bytes, version)) = objects.get(key) else { return Response::new(404, "") };
    // `If-Match` is ignored, as by some servers, so the client's own check is what is tested.
    Response::part_of(bytes, request)
        .with("ETag", format!("\"{version}\""))
        .with("Last-Modified", "Tue, 01 Sep 2026 12:00:00 GMT")
}

fn list(objects: &Objects, request: &Request) -> Response {
    let parameter = |name: &str| request.query.get(name).map_or("", String::as_str);
    let (prefix, limit) = (parameter("prefix"), parameter("max-keys").parse().unwrap());
    let mut rows = BTreeMap::new();
    for (key, (bytes, version)) in objects.iter().filter(|(key, _)| key.starts_with(prefix)) {
        let end = key[prefix.len()..].find('/').map(|slash| prefix.len() + slash + 1);
        let name = &key[..end.unwrap_or(key.len())];
        let encoded = utf8_percent_encode(name, NON_ALPHANUMERIC).to_string().replace("%20", "+");
        rows.insert(name, match end {
            Some(_) => format!("<CommonPrefixes><Prefix>{encoded}</Prefix></CommonPrefixes>"),
            None => format!(
                "<Contents><Key>{encoded}</Key><Size>{}</Size><ETag>&quot;{version}&quot;</ETag>\
                 <LastModified>2026-09-01T12:00:00.123Z</LastModified></Contents>",
                bytes.len()
            ),
        });
    }
    let start: usize = parameter("continuation-token").parse().unwrap_or(0);
    let more = rows.len() > start + limit;
    let page: String = rows.into_values().skip(start).take(limit).collect();
    Response::new(
        200,
        format!(
            "<ListBucketResult><EncodingType>url</EncodingType><IsTruncated>{more}</IsTruncated>\
         <NextContinuationToken>{}</NextContinuationToken>{page}</ListBucketResult>",
            start + limit
        ),
    )
}
