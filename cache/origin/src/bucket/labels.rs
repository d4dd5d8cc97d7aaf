//! An object's mode, owner and time in its metadata, as s3fs keeps them. rclone's form is read too.

use chrono::{DateTime, Utc};
use http::HeaderName;
use reqwest::Response;
use tierio_types::attributes::Attributes;
use tierio_types::entry::Access;

use super::{Cloud, RequestHeader};
use crate::sink::ObjectMetadata;
use crate::web;

const FILE: u32 = 0o100_000;
const DIRECTORY: u32 = 0o040_000;
const SYMLINK: u32 = 0o120_777;
const FIELDS: [&str; 4] = ["mode", "uid", "gid", "mtime"];
const COPY_ID: &str = "tieriocopy";
/// A copy that replaces the metadata drops these unless it is given them again.
const KEPT_HEADERS: [&str; 9] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
    "x-amz-server-side-encryption",
    "x-amz-server-side-encryption-aws-kms-key-id",
    "x-amz-storage-class",
];

fn prefix(cloud: Cloud) -> &'static str {
    match cloud {
        Cloud::S3 => "x-amz-meta-",
        Cloud::Google => "x-goog-meta-",
        Cloud::Azure => "x-ms-meta-",
    }
}

pub fn headers(cloud: Cloud, labels: &ObjectMetadata, is_directory: bool) -> Vec<RequestHeader> {
    let mut headers = labels.headers.clone();
    let name = |field| HeaderName::try_from(format!("{}{field}", prefix(cloud))).ok();
    headers.extend(name(COPY_ID).zip(labels.copy_id.map(|id| id.to_string())));
    if let Some(Attributes { access: Access { mode, uid, gid }, modified, .. }) = labels.attributes
    {
        let mode = u32::from(mode) | if is_directory { DIRECTORY } else { FILE };
        let time = format!("{}.{:09}", modified.timestamp(), modified.timestamp_subsec_nanos());
        let values = [mode.to_string(), uid.to_string(), gid.to_string(), time];
        headers.extend(FIELDS.into_iter().filter_map(name).zip(values));
    }
    headers
}

/// The headers other than our attributes that a copy of the object should keep.
pub fn others(cloud: Cloud, response: &Response) -> ObjectMetadata {
    let is_kept = |name: &str| match name.strip_prefix(prefix(cloud)) {
        Some(field) => !FIELDS.contains(&field) && field != COPY_ID,
        None => KEPT_HEADERS.contains(&name) && cloud != Cloud::Azure,
    };
    let kept = response.headers().iter().filter(|(name, _)| is_kept(name.as_str()));
    let headers =
        kept.filter_map(|(name, value)| Some((name.clone(), value.to_str().ok()?.into())));
    let copy_id = web::header(response, format!("{}{COPY_ID}", prefix(cloud)));
    ObjectMetadata {
        attributes: None,
        copy_id: copy_id.and_then(|id| id.parse().ok()),
        headers: headers.collect(),
    }
}

pub fn attributes(cloud: Cloud, response: &Response) -> (Option<Access>, Option<DateTime<Utc>>) {
    let [mode, uid, gid, time] =
        FIELDS.map(|field| web::header(response, format!("{}{field}", prefix(cloud))));
    let access = mode.and_then(parse_mode).map(Access::own).map(|own| Access {
        uid: uid.and_then(|text| text.parse().ok()).unwrap_or(own.uid),
        gid: gid.and_then(|text| text.parse().ok()).unwrap_or(own.gid),
        ..own
    });
    (access, time.and_then(parse_time))
}

/// Parses a mode, which s3fs writes in decimal and rclone in octal. Only one reading has a valid
/// file type. s3fs leaves out the type of a directory.
fn parse_mode(text: &str) -> Option<u16> {
    // The decimal mode of an s3fs symlink would read in octal as a directory.
    if text == SYMLINK.to_string() {
        return None;
    }
    let readings = [10, 8].into_iter().filter_map(|radix| u32::from_str_radix(text, radix).ok());
    let typed = readings.into_iter().find(|mode| [FILE, DIRECTORY].contains(&(mode & !0o7777)));
    let mode = typed.or(text.parse().ok().filter(|mode| *mode <= 0o7777))?;
    Some((mode & 0o7777) as u16)
}

fn parse_time(text: &str) -> Option<DateTime<Utc>> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    DateTime::from_timestamp(seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_forms_of_s3fs_and_rclone_are_both_read() {
        let modes = ["33152", "100600", "16832", "40700", "448", "41471"].map(parse_mode);
        assert_eq!(modes, [Some(0o600), Some(0o600), Some(0o700), Some(0o700), Some(0o700), None]);
        let times = ["5", "5.25", "soon"].map(parse_time);
        assert_eq!(
            times,
            [DateTime::from_timestamp(5, 0), DateTime::from_timestamp(5, 250_000_000), None]
        );
    }
}
