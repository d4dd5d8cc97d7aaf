//! Parses and prints the address of an origin, such as `s3://bucket/prefix`.

use std::ffi::OsStr;
use std::fmt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use reqwest::Url;
use tierio_types::entry::is_file_name;
use tierio_types::error::{Error, Result};

use crate::Artifact;

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Directory(PathBuf),
    /// `prefix` is empty or ends in a slash.
    Bucket {
        cloud: Cloud,
        bucket: String,
        prefix: String,
    },
    Http(Url),
    Hub(Repository),
    /// `id` is `OWNER/NAME`, and `prefix` is as for other buckets.
    HubBucket {
        id: String,
        prefix: String,
    },
    /// All repositories, laid out as the cache of `huggingface_hub`.
    HubCache,
    /// `id` is `OWNER/NAME`.
    ModelScope {
        id: String,
        revision: Option<String>,
    },
    Oci(Artifact),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cloud {
    S3,
    Google,
    Azure,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Repository {
    pub kind: RepositoryKind,
    /// The repository's name, as `OWNER/NAME`.
    pub id: String,
    pub revision: Option<String>,
    /// The folder to mount, without a slash at either end. It is empty for the whole repository.
    pub folder: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RepositoryKind {
    Model,
    Dataset,
    Space,
    Kernel,
}

impl RepositoryKind {
    pub(super) fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::Dataset => "datasets",
            Self::Space => "spaces",
            Self::Kernel => "kernels",
        }
    }

    fn named(plural: &str) -> Option<Self> {
        let all = [Self::Model, Self::Dataset, Self::Space, Self::Kernel];
        all.into_iter().find(|kind| kind.plural() == plural)
    }
}

impl Cloud {
    pub fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Google => "gs",
            Self::Azure => "az",
        }
    }
}

impl Repository {
    /// Parses a cache folder's name, `models--OWNER--NAME`. The oldest models have no owner.
    pub(super) fn in_folder(name: &str) -> Option<Self> {
        let (kind, id) = name.split_once("--")?;
        let parts: Vec<_> = id.split("--").collect();
        let kind = RepositoryKind::named(kind)?;
        let is_valid = parts.len() <= 2 && parts.iter().all(|part| is_plain_name(part));
        is_valid.then(|| Self { kind, id: parts.join("/"), revision: None, folder: String::new() })
    }

    pub(super) fn at(self, revision: &str) -> Self {
        Self { revision: Some(revision.into()), ..self }
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            RepositoryKind::Model => f.write_str(&self.id),
            kind => write!(f, "{}/{}", kind.plural(), self.id),
        }
    }
}

/// Prints the address without passwords or signatures.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(path) => path.display().fmt(f),
            Self::Bucket { cloud, bucket, prefix } => {
                format!("{}://{bucket}/{prefix}", cloud.scheme()).trim_end_matches('/').fmt(f)
            }
            Self::Http(url) => super::web::shown(url).fmt(f),
            Self::ModelScope { id, revision: Some(name) } => write!(f, "modelscope://{id}@{name}"),
            Self::ModelScope { id, revision: None } => write!(f, "modelscope://{id}"),
            Self::Oci(artifact) => artifact.fmt(f),
            Self::HubCache => f.write_str("hf://"),
            Self::HubBucket { id, prefix } => {
                format!("hf://buckets/{id}/{prefix}").trim_end_matches('/').fmt(f)
            }
            Self::Hub(repository) => {
                let revision = repository.revision.as_ref().map(|name| format!("@{name}"));
                let (revision, folder) = (revision.unwrap_or_default(), &repository.folder);
                format!("hf://{repository}{revision}/{folder}").trim_end_matches('/').fmt(f)
            }
        }
    }
}

impl Address {
    /// Pins the address to `COMMIT[/FOLDER]`. The folder is given again because only the Hub knows
    /// where a branch's name ends.
    pub fn at_commit(&self, commit: &str) -> Self {
        let (commit, folder) = commit.split_once('/').unwrap_or((commit, ""));
        match self.clone() {
            Self::Hub(repository) => {
                Self::Hub(Repository { folder: folder.into(), ..repository.at(commit) })
            }
            Self::ModelScope { id, .. } => Self::ModelScope { id, revision: Some(commit.into()) },
            Self::Oci(artifact) => Self::Oci(Artifact { version: commit.into(), ..artifact }),
            other => other,
        }
    }

    /// The address of the folder above and the last name, for an address that may name a file.
    pub fn split_last(&self) -> Option<(Self, PathBuf)> {
        let mut above = self.clone();
        let name = match &mut above {
            Self::Directory(path) => {
                let name = path.file_name()?.into();
                path.pop();
                name
            }
            Self::Bucket { prefix, .. } | Self::HubBucket { prefix, .. } => {
                let start = prefix.strip_suffix('/')?.rfind('/').map_or(0, |slash| slash + 1);
                prefix.split_off(start).trim_end_matches('/').into()
            }
            Self::Hub(Repository { folder, .. }) if !folder.is_empty() => {
                let last = folder.split_off(folder.rfind('/').unwrap_or(0));
                last.trim_start_matches('/').into()
            }
            _ => return None,
        };
        Some((above, name))
    }

    /// Whether a later mount may show other files, because the address names a branch or a tag.
    pub fn follows_branch(&self) -> bool {
        let is_commit =
            |name: &str| name.len() == 40 && name.bytes().all(|it| it.is_ascii_hexdigit());
        match self {
            Self::Hub(Repository { revision, .. }) | Self::ModelScope { revision, .. } => {
                !revision.as_deref().is_some_and(is_commit)
            }
            Self::Oci(artifact) => artifact.digest().is_none(),
            _ => false,
        }
    }

    /// Returns the namespace of `kv://NAMESPACE`, which is mounted like an origin but is the cache
    /// itself.
    pub fn namespace_in(text: &OsStr) -> Option<&str> {
        let (scheme, rest) = split_scheme(text.to_str()?)?;
        Some(
            rest.strip_prefix('/')
                .filter(|_| scheme.eq_ignore_ascii_case("kv"))?
                .trim_end_matches('/'),
        )
    }

    /// Errors do not repeat `text`, which may hold a password or a signature.
    pub fn parse(text: &OsStr) -> Result<Self> {
        if text.is_empty() {
            return Err(Error::Invalid("the origin is empty; give a directory or a URL".into()));
        }
        let Some((scheme, rest)) = text.to_str().and_then(split_scheme) else {
            return Ok(Self::Directory(text.into()));
        };
        let Some(rest) = rest.strip_prefix('/') else {
            return Err(Error::Invalid(format!(
                "write the origin as {scheme}://, with two slashes"
            )));
        };
        match scheme.to_ascii_lowercase().as_str() {
            "s3" => bucket(Cloud::S3, rest),
            "gs" => bucket(Cloud::Google, rest),
            "az" => bucket(Cloud::Azure, rest),
            "hf" if rest.is_empty() => Ok(Self::HubCache),
            "hf" => on_the_hub(rest),
            "modelscope" => on_modelscope(rest),
            "oci" => Artifact::parse(rest).map(Self::Oci),
            "http" | "https" => file_url(&format!("{scheme}://{rest}")).map(Self::Http),
            _ => Err(Error::Invalid(format!(
                "{scheme}:// is no kind of origin; use a directory, s3://, gs://, az://, https://, hf://, modelscope://, oci:// or kv://"
            ))),
        }
    }
}

fn split_scheme(text: &str) -> Option<(&str, &str)> {
    text.split_once(":/")
        .filter(|(scheme, _)| !scheme.is_empty() && scheme.chars().all(char::is_alphanumeric))
}

fn file_url(text: &str) -> Result<Url> {
    let url = Url::parse(text)
        .map_err(|error| Error::Invalid(format!("the origin is not a URL: {error}")))?;
    if matches!(url.host_str(), Some("huggingface.co" | "hf.co"))
        && !url.path().contains("/resolve/")
    {
        return Err(Error::Invalid(
            "that is a web page; write the origin as hf://OWNER/NAME".into(),
        ));
    }
    Ok(url)
}

fn is_plain_name(name: &str) -> bool {
    is_file_name(name) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._$".contains(c))
}

/// Checks a folder's path, and returns it with a final slash unless it is empty.
fn folder_prefix(text: &str) -> Result<String> {
    match text.trim_end_matches('/') {
        "" => Ok(String::new()),
        text if text.split('/').all(is_file_name) => Ok(format!("{text}/")),
        _ => Err(Error::Invalid(
            "the origin's prefix cannot be a path; remove any //, /./ or /../".into(),
        )),
    }
}

fn bucket(cloud: Cloud, rest: &str) -> Result<Address> {
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let prefix = folder_prefix(prefix)?;
    if !is_plain_name(bucket) {
        return Err(Error::Invalid(format!(
            "write the origin as {}://BUCKET[/PREFIX], and give credentials in the environment",
            cloud.scheme()
        )));
    }
    Ok(Address::Bucket { cloud, bucket: bucket.into(), prefix })
}

fn on_modelscope(text: &str) -> Result<Address> {
    let text = text.trim_end_matches('/');
    let (id, revision) = text.split_once('@').map_or((text, None), |(id, it)| (id, Some(it)));
    // Many names there are in Chinese.
    let is_name = |name: &str| {
        is_file_name(name) && name.chars().all(|c| c.is_alphanumeric() || "-._".contains(c))
    };
    match id.split_once('/') {
        Some((owner, name)) if is_name(owner) && is_name(name) && revision != Some("") => {
            Ok(Address::ModelScope { id: id.into(), revision: revision.map(String::from) })
        }
        _ => Err(Error::Invalid("write the origin as modelscope://OWNER/NAME[@REVISION]".into())),
    }
}

/// Parses `[KIND/]OWNER/NAME[@REVISION][/FOLDER]` as `huggingface_hub` does.
fn on_the_hub(text: &str) -> Result<Address> {
    let malformed = || {
        Error::Invalid(
            "write the origin as hf://OWNER/NAME[@REVISION][/FOLDER], with datasets/, spaces/, kernels/ or buckets/ before the owner if it is no model"
                .into(),
        )
    };
    let (first, after) = text.split_once('/').ok_or_else(malformed)?;
    let kind = RepositoryKind::named(first);
    let text = if kind.is_some() || first == "buckets" { after } else { text };
    let (owner, rest) = text.split_once('/').ok_or_else(malformed)?;
    let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
    let (revision, folder) = match rest.strip_prefix('@').map(split_revision) {
        Some((revision, folder)) => {
            (Some(percent_decode_str(revision).decode_utf8_lossy()), folder)
        }
        None => (None, rest.strip_prefix('/').unwrap_or(rest)),
    };
    if !is_plain_name(owner) || !is_plain_name(name) || revision.as_deref() == Some("") {
        return Err(malformed());
    }
    let (id, prefix) = (format!("{owner}/{name}"), folder_prefix(folder)?);
    match (first, revision) {
        ("buckets", None) => Ok(Address::HubBucket { id, prefix }),
        ("buckets", Some(_)) => Err(Error::Invalid("a bucket has no revisions".into())),
        (_, revision) => Ok(Address::Hub(Repository {
            kind: kind.unwrap_or(RepositoryKind::Model),
            id,
            revision: revision.map(String::from),
            folder: prefix.trim_end_matches('/').into(),
        })),
    }
}

/// Splits `REVISION[/FOLDER]`. Pull requests and conversions have revisions of three segments.
fn split_revision(text: &str) -> (&str, &str) {
    let is_special = text.starts_with("refs/pr/") || text.starts_with("refs/convert/");
    match text.match_indices('/').nth(if is_special { 2 } else { 0 }) {
        Some((end, _)) => (&text[..end], &text[end + 1..]),
        None => (text, ""),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Address> {
        Address::parse(text.as_ref())
    }

    #[test]
    fn origins_are_read_as_written() {
        let bucket =
            Address::Bucket { cloud: Cloud::S3, bucket: "b".into(), prefix: "50% a#b/c/".into() };
        assert_eq!(parse("S3://b/50% a#b/c/").unwrap(), bucket);
        assert_eq!(parse("./s3://b").unwrap(), Address::Directory("./s3://b".into()));
    }

    #[test]
    fn places_on_the_hub_are_read_as_its_own_client_reads_them() {
        use RepositoryKind::*;
        for (text, kind, revision, folder) in [
            ("o/n/", Model, None, ""),
            ("models/o/n/a@b/c", Model, None, "a@b/c"),
            ("datasets/o/n@refs/pr/1", Dataset, Some("refs/pr/1"), ""),
            ("datasets/o/n@refs%2Fpr%2F1/a", Dataset, Some("refs/pr/1"), "a"),
            ("datasets/o/n@refs/convert/parquet/a/b", Dataset, Some("refs/convert/parquet"), "a/b"),
            ("spaces/o/n@v1/a/", Space, Some("v1"), "a"),
            ("kernels/o/n", Kernel, None, ""),
        ] {
            let (revision, folder) = (revision.map(String::from), folder.into());
            let expected = Address::Hub(Repository { kind, id: "o/n".into(), revision, folder });
            assert_eq!(parse(&format!("hf://{text}")).unwrap(), expected);
        }
        let bucket = Address::HubBucket { id: "o/n".into(), prefix: "a b/".into() };
        assert_eq!(parse("hf://buckets/o/n/a b").unwrap(), bucket);
    }

    #[test]
    fn mistyped_origins_are_refused_without_being_repeated() {
        for text in [
            "s3:/b",
            "s4://b",
            "s3://",
            "s3://id:SECRET@b",
            "s3://b/a//c",
            "hf://gpt2",
            "hf://buckets/o/n@main",
            "hf://o/n@/a",
            "hf://o/n/a/../b",
            "",
            "https://huggingface.co/o/n",
        ] {
            let message = parse(text).unwrap_err().to_string();
            assert!(!message.contains("SECRET"), "{message}");
        }
    }
}
