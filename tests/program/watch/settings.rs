//! The file of settings, the completions and the manual page.

use std::process::Command;

use crate::support::*;

#[test]
fn a_file_works_as_editors_save_it_and_a_slip_is_pointed_out() {
    let world = World::new();
    let path = world.root.join("f.toml");
    write(
        &path,
        "\u{feff}memory = '40 mib'\r\n\r\ndisk = \"1.5gb\" # ours\r\nscrub = '2D'".as_bytes(),
    );
    world.serve(&["--config", "f.toml"]);
    let budgets = ["/memory/capacity_bytes", "/disk/capacity_bytes"].map(|name| world.stat(name));
    assert_eq!(budgets, [40 * MIB, 1_500_000_000]);

    let utf16 = Vec::from_iter("\u{feff}disk = 0".encode_utf16().flat_map(u16::to_le_bytes));
    for (text, words) in [
        (&b"memroy = '1G'"[..], "did you mean \"memory\"?"),
        (b"Cache_Dir = 'x'", "did you mean \"cache-dir\"?"),
        (b"bandwidth = 1", "--help"),
        (b"[node]\nmemory = '1G'", "section [node]"),
        (b"\r\nmemory = 1G", "line 2"),
        (&utf16, "UTF-8"),
    ] {
        write(&path, text);
        world.refused(&["stats", "--config", "f.toml"], &["f.toml", words]);
    }
}

#[test]
fn bash_completes_public_commands_and_options() {
    let world = World::new();
    write(&world.root.join("script"), world.run(&["completions", "bash"]).as_bytes());
    let complete = |words: &str| {
        let script = format!(
            "source ./script; COMP_WORDS=(tierio {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _tierio tierio \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo ${{COMPREPLY[@]}}"
        );
        succeed(world.command("bash").args(["-c", &script]))
    };
    assert_eq!(complete("st"), "stats\n");
    assert_eq!(complete("mount --met"), "--metrics --metrics-key-file\n");
    assert_eq!(complete("device dr"), "drain\n");
    for shell in ["zsh", "fish"] {
        let script = world.run(&["completions", shell]);
        assert!(script.contains("pool-key-file") && !script.contains("background-node"));
    }
}

#[test]
fn the_manual_page_renders_cleanly_and_has_every_option() {
    let world = World::new();
    let path = world.root.join("tierio.1");
    write(&path, world.run(&["manual"]).as_bytes());
    let mut groff = Command::new("groff");
    let output = groff.args(["-man", "-ww", "-Tascii", "-P-cbou", "-rHY=0"]).arg(path).output();
    let output = output.expect("groff is missing; use `make test`");
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let (page, help) = (String::from_utf8(output.stdout).unwrap(), world.run(&["mount", "--help"]));
    let options =
        help.split_whitespace().filter(|word| word.starts_with("--") && *word != "--help");
    for words in options.chain(["tierio kv put", "tierio device drain", "EXIT STATUS"]) {
        assert!(page.contains(words.trim_end_matches([']', ','])), "no {words} in {page}");
    }
    assert!(!page.contains("start-node"));
}
