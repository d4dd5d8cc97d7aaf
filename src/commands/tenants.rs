//! `tenant add`, `rm` and `ls`, and a tenant's own `stats`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use tierio_local::location::expand;
use tierio_local::report::TenantStats;
use tierio_local::socket::{Client, Waiting};
use tierio_local::wire::tenant::TenantRequest;
use tierio_local::wire::{Request, Response};
use tierio_reports::stats::{describe_tenant, lines};
use tierio_reports::text::{print, printable, size};

use super::{ANSWER_WITHIN, OTHER_VERSION, connect, receive, send, stats, unexpected};
use crate::cli::{TenantArgs, TenantCommand};
use crate::settings::values;

pub fn run(cache_dir: &Path, command: TenantCommand) -> Result<()> {
    match command {
        TenantCommand::Add(args) => add(cache_dir, args),
        TenantCommand::Rm { name } => change(cache_dir, &Request::RemoveTenant { name }),
        TenantCommand::Ls(format) => list(cache_dir, format.json),
    }
}

fn read<T>(flag: &str, text: Option<String>, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
    text.map(|text| values::read(flag, &text, parse)).transpose()
}

fn add(
    cache_dir: &Path,
    TenantArgs { name, socket, user, group, allow_other, memory, disk }: TenantArgs,
) -> Result<()> {
    let is_directory = socket.as_os_str().as_encoded_bytes().ends_with(b"/");
    ensure!(
        !is_directory,
        "--socket is a directory; add the socket's own name, such as tierio.sock"
    );
    let socket = expand(&socket, Path::new("")).context("cannot use --socket")?;
    let request = TenantRequest {
        name: name.clone(),
        socket: socket.to_str().context("--socket is not UTF-8; choose another path")?.into(),
        user: read("--user", user, values::user_or_group)?,
        group: read("--group", group, values::user_or_group)?,
        allow_other,
        memory_bytes: read("--memory", memory, values::memory)?,
        disk_bytes: read("--disk", disk, values::disk)?,
    };
    change(cache_dir, &Request::AddTenant(request))?;
    let added = stats::fetch(cache_dir)?.tenants.into_iter().find(|tenant| tenant.name == name);
    let added = added.context("the tenant has been removed meanwhile")?;
    let [memory, disk] = [added.memory_capacity_bytes, added.disk_capacity_bytes].map(size);
    let socket = printable(&added.socket);
    let user = added.user.map_or("the node's user".into(), |id| format!("the user {id}"));
    let group = added.group.map(|id| format!(" and the group {id}")).unwrap_or_default();
    let who = if added.allow_other { "everyone".into() } else { user + &group };
    print(&format!(
        "{name} has {memory} of memory and {disk} of disk, for {who}, at TIERIO_SOCKET={socket}"
    ))
}

pub fn change(cache_dir: &Path, request: &Request) -> Result<()> {
    let mut client = connect(cache_dir)?;
    send(&mut client, request)?;
    match receive(&mut client)? {
        Response::Done => Ok(()),
        other => Err(unexpected(&other)),
    }
}

fn list(cache_dir: &Path, json: bool) -> Result<()> {
    let tenants = stats::fetch(cache_dir)?.tenants;
    if json {
        return print(&serde_json::to_string_pretty(&tenants)?);
    }
    let width = tenants.iter().map(|tenant| tenant.name.len()).fold(4, usize::max);
    let row = |name: &str, [user, group, memory, disk, used]: [String; 5], socket: &str| {
        print(&format!(
            "{name:width$}  {user:>6}  {group:>6}  {memory:>10}  {disk:>10}  {used:>10}  {socket}"
        ))
    };
    row("NAME", ["USER", "GROUP", "MEMORY", "DISK", "VALUES"].map(String::from), "SOCKET")?;
    for tenant in tenants {
        let [user, group] =
            [tenant.user, tenant.group].map(|id| id.map_or("-".into(), |id| id.to_string()));
        let user = if tenant.allow_other { "any".into() } else { user };
        let [memory, disk, used] =
            [tenant.memory_capacity_bytes, tenant.disk_capacity_bytes, tenant.value_bytes]
                .map(size);
        let cause = tenant.error.map(|error| format!(" ({error})")).unwrap_or_default();
        row(
            &tenant.name,
            [user, group, memory, disk, used],
            &printable(&(tenant.socket + &cause)),
        )?;
    }
    Ok(())
}

pub fn own_stats(socket: &Path, json: bool) -> Result<()> {
    let (waiting, place) =
        (Waiting { timeout: Some(ANSWER_WITHIN), should_stop: None }, socket.display());
    let client = Client::connect_as_tenant(socket, waiting);
    let client = client.with_context(|| format!("cannot use the node at {place}"))?;
    let mut client =
        client.with_context(|| format!("no node listens at {place}; check TIERIO_SOCKET"))?;
    send(&mut client, &Request::Stats)?;
    let tenant: TenantStats = match receive(&mut client)? {
        Response::Stats(text) => serde_json::from_str(&text).context(OTHER_VERSION)?,
        other => return Err(unexpected(&other)),
    };
    match json {
        true => print(&serde_json::to_string_pretty(&tenant)?),
        false => print(&lines(&describe_tenant(&tenant))),
    }
}
