//! `manual` and `completions`, both made from the definition of the command line.

use anyhow::Result;
use clap::{Arg, Command, CommandFactory};
use clap_complete::Shell;
use roff::{Inline, Roff, bold, italic, roman};
use tierio_reports::text::print_bytes;

use crate::cli::Cli;

const DESCRIPTION: &str = "tierio shows slow storage as a directory, and caches what is read in \
    memory, on local disks and on other machines. It also keeps the KV cache of inference engines. \
    One process, the node, owns a cache directory and serves all mounts and clients that name it.";
const LAST_SECTIONS: [(&str, &str); 4] = [
    (
        "ENVIRONMENT",
        "Each option of mount and serve is also a variable and a key in the TOML file that \
         --config or TIERIO_CONFIG names, in that order of strength: --cache-dir, \
         TIERIO_CACHE_DIR, cache-dir. Root reads /etc/tierio/tierio.toml unless a file or a cache \
         directory is named. Origins take their credentials from the usual AWS_*, \
         GOOGLE_*, AZURE_* and HF_* variables of the mount command.",
    ),
    (
        "SIZES AND TIMES",
        "K, M, G and T, and KiB to TiB, are powers of 1024. KB to TB are powers of 1000. Times are \
         written as 500ms, 90s, 5m or 7d.",
    ),
    (
        "EXIT STATUS",
        "0 for success, 1 for a miss of kv or a failed check of doctor, and 2 for an error.",
    ),
    (
        "SIGNALS",
        "On SIGTERM a node detaches its mounts, uploads what it owes, writes its cache and exits. \
         A second signal skips the waiting.",
    ),
];

/// The command line without its hidden commands, which the generators would otherwise list.
fn public_commands() -> Command {
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let about = all.get_about().cloned().unwrap_or_default();
    let bare = Command::new("tierio").version(env!("CARGO_PKG_VERSION")).about(about);
    bare.args(all.get_arguments().cloned()).subcommands(shown)
}

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_commands(), "tierio", &mut script);
    print_bytes(&script)
}

pub fn manual() -> Result<()> {
    let (mut root, mut page) = (public_commands().disable_help_subcommand(true), Roff::new());
    root.build();
    let source = concat!("tierio ", env!("CARGO_PKG_VERSION"));
    page.control("TH", ["TIERIO", "1", "\"\"", source, "User Commands"]);
    page.control("SH", ["NAME"]).text([roman("tierio - an I/O cache for model serving")]);
    page.control("SH", ["SYNOPSIS"]).text([
        bold("tierio "),
        italic("COMMAND"),
        roman(" [OPTIONS]"),
    ]);
    page.control("SH", ["DESCRIPTION"]).text([roman(DESCRIPTION)]).control("SH", ["COMMANDS"]);
    // Several commands share the options that have a heading, so those come once, afterwards.
    let mut shared = Vec::new();
    root.get_subcommands().for_each(|command| add_command(&mut page, command, &mut shared));
    for group in shared.chunk_by(|a, b| a.get_help_heading() == b.get_help_heading()) {
        page.control("SH", [&*group[0].get_help_heading().unwrap_or_default().to_uppercase()]);
        group.iter().for_each(|option| add_option(&mut page, option));
    }
    for (title, text) in LAST_SECTIONS {
        page.control("SH", [title]).text([roman(text)]);
    }
    print_bytes(page.render().as_bytes())
}

fn add_command<'a>(page: &mut Roff, command: &'a Command, shared: &mut Vec<&'a Arg>) {
    if command.has_subcommands() {
        return command.get_subcommands().for_each(|inner| add_command(page, inner, shared));
    }
    let usage = command.clone().render_usage().to_string();
    page.control("SS", [usage.trim_start_matches("Usage: ")]);
    page.text([roman(command.get_about().map(ToString::to_string).unwrap_or_default() + ".")]);
    let options = || command.get_arguments().filter(|option| option.get_id() != "help");
    let (own, headed): (Vec<_>, Vec<_>) =
        options().partition(|one| one.get_help_heading().is_none());
    if headed.iter().any(|option| !option.is_global_set()) {
        page.text([roman("It takes the node, device, pool and lane options below.")]);
    }
    own.iter().for_each(|option| add_option(page, option));
    for option in headed {
        if !shared.iter().any(|known| known.get_id() == option.get_id()) {
            shared.push(option);
        }
    }
}

fn add_option(page: &mut Roff, option: &Arg) {
    let mut name: Vec<Inline> =
        option.get_long().map(|long| bold(format!("--{long} "))).into_iter().collect();
    if option.get_action().takes_values() {
        name.extend(option.get_value_names().into_iter().flatten().map(|value| italic(&**value)));
    }
    let help = option.get_help().map(ToString::to_string).unwrap_or_default();
    page.control("TP", []).text(name).text([roman(help)]);
}
