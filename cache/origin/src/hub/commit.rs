//! Resolves a revision to a commit, and reads that commit's list of files.

use chrono::{DateTime, Utc};
use futures::future::try_join_all;
use reqwest::Url;
use serde::Deserialize;
use tierio_types::error::{Error, Result};

use super::tree::TreeItem;
use super::{DEFAULT_REVISION, HubClient};
use crate::address::Repository;
use crate::file_tree::FileTree;
use crate::web;

/// The Hub's own client trusts a description to name all files only up to this many.
const MAX_DESCRIBED_FILES: usize = 1000;
const FILES_ASKED_AT_ONCE: usize = 32;

pub struct HubCommit {
    client: HubClient,
    repository: Repository,
    description: Description,
    /// The folder that is mounted, which is empty for the whole repository.
    pub folder: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Description {
    sha: String,
    last_modified: Option<String>,
    /// `false`, or the way in which access is granted.
    #[serde(default)]
    gated: serde_json::Value,
    #[serde(default)]
    siblings: Vec<Sibling>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Sibling {
    rfilename: String,
    /// The size and blob id are given if blobs are asked for, but not by every mirror.
    size: Option<u64>,
    blob_id: Option<String>,
}

/// The list of files as far as it has been read, so that a retry goes on from there.
#[derive(Default)]
pub struct ListingProgress {
    pub tree: FileTree,
    next: ListingStep,
}

#[derive(Default)]
enum ListingStep {
    #[default]
    /// Lists only the mounted folder, which spares the other pages where the server supports it.
    Folder,
    FirstPage,
    Page(Url),
    /// For a mirror without the tree listing: the files of the description that are still to add.
    Described(Vec<Sibling>),
    Done,
}

fn api_url(client: &HubClient, repository: &Repository, path: &str) -> Result<Url> {
    client.url(&format!("api/{}/{}/{path}", repository.kind.plural(), repository.id))
}

impl HubCommit {
    /// `@a/b` is the folder `b` at the revision `a`, or else the branch `a/b`.
    pub async fn resolve(client: &HubClient, repository: &Repository) -> Result<Self> {
        let mut revision = repository.revision.as_deref().unwrap_or(DEFAULT_REVISION).to_owned();
        let (mut folder, mut first_error) = (repository.folder.as_str(), None);
        loop {
            let url = api_url(client, repository, &format!("revision/{}", web::encode(&revision)))?;
            match client.get_json(&url).await {
                Ok((description, _)) => {
                    let (client, repository) = (client.clone(), repository.clone());
                    return Ok(Self { client, repository, description, folder: folder.into() });
                }
                Err(error @ Error::NotFound(_))
                    if repository.revision.is_some() && !folder.is_empty() =>
                {
                    let (more, rest) = folder.split_once('/').unwrap_or((folder, ""));
                    (revision, folder) = (format!("{revision}/{more}"), rest);
                    first_error.get_or_insert(error);
                }
                Err(error @ Error::NotFound(_)) => return Err(first_error.unwrap_or(error)),
                Err(error) => return Err(error),
            }
        }
    }

    pub fn sha(&self) -> &str {
        &self.description.sha
    }

    /// `path` is relative to the repository.
    pub fn file_url(&self, path: &str) -> Result<Url> {
        let (repository, sha) = (&self.repository, self.sha());
        self.client.url(&format!("{repository}/resolve/{sha}/{}", web::encode_path(path)))
    }

    /// Picks a file that a gated repository lets only approved users read, to test access with.
    pub fn guarded_file(&self) -> Option<&str> {
        let is_public = |name: &str| {
            name.starts_with('.')
                || name.ends_with(".md")
                || name.to_lowercase().contains("license")
        };
        let Description { gated, siblings, .. } = &self.description;
        let names = siblings.iter().map(|file| file.rfilename.as_str());
        names.filter(|_| gated.is_string() || *gated == true).rfind(|name| !is_public(name))
    }

    /// Reads the next part of the list of files. Returns `false` once the list is whole.
    pub async fn read_more(&self, progress: &mut ListingProgress) -> Result<bool> {
        let (items, next) = match &mut progress.next {
            ListingStep::Folder if !self.folder.is_empty() => {
                let path = format!(
                    "tree/{}/{}?recursive=true",
                    self.sha(),
                    web::encode_path(&self.folder)
                );
                match self.page(&api_url(&self.client, &self.repository, &path)?).await {
                    Err(error) if !error.is_transient() => (Vec::new(), ListingStep::FirstPage),
                    page => page?,
                }
            }
            ListingStep::Folder | ListingStep::FirstPage => {
                let path = format!("tree/{}?recursive=true", self.sha());
                match self.page(&api_url(&self.client, &self.repository, &path)?).await {
                    Err(error @ (Error::NotFound(_) | Error::Denied(_) | Error::Invalid(_))) => {
                        (Vec::new(), ListingStep::Described(self.described_files(error).await?))
                    }
                    page => page?,
                }
            }
            ListingStep::Page(url) => self.page(url).await?,
            ListingStep::Described(files) if !files.is_empty() => {
                let rest = files.len().saturating_sub(FILES_ASKED_AT_ONCE);
                let items =
                    try_join_all(files[rest..].iter().map(|file| self.item_for(file))).await?;
                files.truncate(rest);
                (items, ListingStep::Described(std::mem::take(files)))
            }
            ListingStep::Described(_) | ListingStep::Done => return Ok(false),
        };
        let place = format!("{}/{}", web::shown(&self.client.server.endpoint), self.repository);
        items.into_iter().for_each(|item| item.add_to(&mut progress.tree, &place, self.modified()));
        progress.next = next;
        Ok(true)
    }

    fn modified(&self) -> Option<DateTime<Utc>> {
        self.description.last_modified.as_deref().and_then(web::parse_time)
    }

    async fn page(&self, url: &Url) -> Result<(Vec<TreeItem>, ListingStep)> {
        let (items, next) = self.client.get_json(url).await?;
        Ok((items, next.map_or(ListingStep::Done, ListingStep::Page)))
    }

    /// Takes the files from the commit's description, after the tree listing failed with `refusal`.
    async fn described_files(&self, refusal: Error) -> Result<Vec<Sibling>> {
        match self.description.siblings.len() {
            0 => return Err(refusal),
            1..=MAX_DESCRIBED_FILES => {}
            _ => {
                return Err(Error::Invalid(format!(
                    "{refusal}, and nothing else names all of more than {MAX_DESCRIBED_FILES} files; set HF_ENDPOINT to a server with tree listings"
                )));
            }
        }
        let path = format!("revision/{}?blobs=true", self.sha());
        let url = api_url(&self.client, &self.repository, &path)?;
        match self.client.get_json::<Description>(&url).await {
            Ok((with_blobs, _)) if with_blobs.sha == self.sha() => Ok(with_blobs.siblings),
            Err(error) if error.is_transient() => Err(error),
            _ => Ok(self.description.siblings.clone()),
        }
    }

    async fn item_for(&self, file: &Sibling) -> Result<TreeItem> {
        let path = file.rfilename.clone();
        if let (Some(size), Some(blob)) = (file.size, &file.blob_id) {
            return Ok(TreeItem::file(path, size, blob.clone()));
        }
        let response = self.client.server.head(&self.file_url(&path)?).await?;
        // The plain headers of a redirect describe the redirect.
        let told = |linked, plain| {
            let plain = web::header(&response, plain).filter(|_| response.status().is_success());
            web::header(&response, linked).or(plain)
        };
        let size = told("x-linked-size", "content-length").and_then(|text| text.parse().ok());
        let size = size.ok_or_else(|| {
            Error::Invalid(format!("{} was given no size", web::label_of(&response)))
        })?;
        // Without an ETag the commit serves as the version, though it changes with every commit.
        let tag = told("x-linked-etag", "etag").unwrap_or(self.sha());
        Ok(TreeItem::file(path, size, tag.trim_start_matches("W/").trim_matches('"').into()))
    }
}
