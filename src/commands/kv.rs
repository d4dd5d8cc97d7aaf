//! `kv`: values on standard input and output.

use std::fmt::Write as _;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tierio_reports::text;
use tierio_sdk::{KeyInfo, Kv, MAX_VALUE_BYTES, NamespaceInfo, Node, Options, Put, PutOptions};

use crate::cli::{KeyArgs, KvCommand};
use crate::settings::values;

/// Exits 1 for a key that is not there, or for one that is where `put --if-absent` wants none.
/// Without a cache directory it acts for the tenant that the environment names.
pub fn run(
    cache_dir: Option<PathBuf>,
    config: Option<PathBuf>,
    command: KvCommand,
) -> Result<ExitCode> {
    let mut options = Options::default();
    (options.cache_dir, options.config) = (cache_dir, config);
    options.program = Some(std::env::current_exe()?);
    let connect = || Node::connect(options.clone());
    let open = |namespace: &str| anyhow::Ok(connect()?.kv(namespace)?);
    let is_success = match command {
        KvCommand::Put { key, ttl, if_absent } => {
            let mut how = PutOptions::default();
            how.ttl = ttl.map(|ttl| values::read("--ttl", &ttl, values::time)).transpose()?;
            how.if_absent = if_absent;
            let bytes = bytes_of(&key)?;
            put(&read_value()?, &open(&key.namespace)?, &bytes, &how)?
        }
        KvCommand::Get(key) => {
            let bytes = bytes_of(&key)?;
            // The value is copied out of the node's memory, since whoever reads our output may be
            // slow.
            let value = open(&key.namespace)?.get(bytes)?;
            value.as_deref().map(text::print_bytes).transpose()?.is_some()
        }
        KvCommand::Exists(key) => {
            let bytes = bytes_of(&key)?;
            open(&key.namespace)?.exists(bytes)?
        }
        KvCommand::Rm(key) => {
            let bytes = bytes_of(&key)?;
            open(&key.namespace)?.delete(bytes)?
        }
        KvCommand::Clear { namespace } => open(&namespace)?.clear().map(|()| true)?,
        KvCommand::Ls { namespace: None, format, .. } => {
            list_namespaces(&connect()?.namespaces()?, format.json).map(|()| true)?
        }
        KvCommand::Ls { namespace: Some(namespace), hex, format } => {
            list(&open(&namespace)?.list("")?, hex, format.json).map(|()| true)?
        }
        KvCommand::Quota { namespace, size } => {
            let quota_bytes = values::read("the quota", &size, values::quota)?;
            open(&namespace)?.set_quota(quota_bytes).map(|()| true)?
        }
        // A flush covers every namespace.
        KvCommand::Flush => open("any")?.flush().map(|()| true)?,
    };
    Ok(if is_success { ExitCode::SUCCESS } else { ExitCode::from(1) })
}

fn bytes_of(KeyArgs { key, hex, .. }: &KeyArgs) -> Result<Vec<u8>> {
    match hex {
        true => hex::decode(key.as_bytes()).with_context(|| format!("{key:?} is not hexadecimal")),
        false => Ok(key.as_bytes().into()),
    }
}

fn read_value() -> Result<Vec<u8>> {
    let mut value = Vec::new();
    let mut input = std::io::stdin().take(MAX_VALUE_BYTES as u64 + 1);
    input.read_to_end(&mut value).context("cannot read the value from standard input")?;
    let limit = text::size(MAX_VALUE_BYTES as u64);
    ensure!(value.len() <= MAX_VALUE_BYTES, "the value is larger than the limit of {limit}");
    Ok(value)
}

fn put(value: &[u8], kv: &Kv, key: &[u8], how: &PutOptions) -> Result<bool> {
    match kv.put_many(&[key], &[value], how)?[..] {
        [Put::Stored] => Ok(true),
        [Put::Present] => Ok(false),
        _ => bail!("there is no room for the value: what could make way is pinned or in use"),
    }
}

fn list(keys: &[KeyInfo], as_hex: bool, as_json: bool) -> Result<()> {
    if as_json {
        let describe = |KeyInfo { key, len, .. }: &KeyInfo| json!({ "key": str::from_utf8(key).ok(), "key_hex": hex::encode(key), "size_bytes": len });
        return text::print(&format!(
            "{:#}",
            keys.iter().map(describe).collect::<serde_json::Value>()
        ));
    }
    let spell = |key: &[u8]| if as_hex { hex::encode(key) } else { escaped(key) };
    let lines: String = keys.iter().map(|info| spell(&info.key) + "\n").collect();
    text::print_bytes(lines.as_bytes())
}

fn list_namespaces(namespaces: &[NamespaceInfo], as_json: bool) -> Result<()> {
    if as_json {
        let describe = |NamespaceInfo { name, keys, value_bytes, .. }: &NamespaceInfo| json!({ "name": name, "keys": keys, "value_bytes": value_bytes });
        return text::print(&format!(
            "{:#}",
            serde_json::Value::from_iter(namespaces.iter().map(describe))
        ));
    }
    let lines: String = namespaces.iter().map(|info| text::printable(&info.name) + "\n").collect();
    text::print_bytes(lines.as_bytes())
}

/// Formats a key as text, with `\xNN` for any other byte and `\\` for a backslash.
fn escaped(key: &[u8]) -> String {
    let mut spelt = String::new();
    let escape = |spelt: &mut String, bytes: &[u8]| {
        bytes.iter().for_each(|byte| _ = write!(spelt, "\\x{byte:02x}"));
    };
    for chunk in key.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\\' => spelt.push_str("\\\\"),
                _ if text::steers_terminal(character) => {
                    escape(&mut spelt, character.to_string().as_bytes())
                }
                _ => spelt.push(character),
            }
        }
        escape(&mut spelt, chunk.invalid());
    }
    spelt
}
