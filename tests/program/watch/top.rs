//! `top`, in a real terminal.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;

use crate::kv::{self, fill};
use crate::support::*;

struct Terminal(PathBuf);

impl Terminal {
    fn running(world: &World, script: &str) -> Self {
        let terminal = Self(world.root.join("tmux.sock"));
        let mut tmux = world.command("tmux");
        tmux.env("LANG", "C.UTF-8").env("TIERIO", &world.program).arg("-S").arg(&terminal.0);
        succeed(tmux.args([
            "-f",
            "/dev/null",
            "new-session",
            "-d",
            "-x",
            "140",
            "-y",
            "30",
            script,
        ]));
        terminal
    }

    fn tmux(&self, words: &str) -> String {
        succeed(Command::new("tmux").args(["-u", "-S"]).arg(&self.0).args(words.split(' ')))
    }

    #[track_caller]
    fn shows(&self, wanted: &[&str], unwanted: &[&str]) {
        eventually(&format!("it shows {wanted:?} without {unwanted:?}"), || {
            let screen = self.tmux("capture-pane -p");
            wanted.iter().all(|words| screen.contains(words))
                && !unwanted.iter().any(|words| screen.contains(words))
        });
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.tmux("capture-pane -p"));
        }
        let _ = Command::new("tmux").arg("-S").arg(&self.0).arg("kill-server").output();
    }
}

#[test]
fn it_follows_the_node_at_any_size_and_gives_the_terminal_back() {
    let (world, bucket) = World::with_bucket();
    let name = "a-directory-with-a-long-name/模型\x1b[2J-00001-of-00004.safetensors";
    let bytes = bucket.put(name, 8 * MIB);
    world.refused(&["top"], &["needs a terminal"]);
    world.serve(&[]);
    world.mount("s3://b", &[]);
    let script = "echo before; $TIERIO top --interval 250ms; echo status $?; stty -a; sleep 300";
    let terminal = Terminal::running(&world, script);
    terminal.shows(&["TIER", "MEDIAN", "BUSIEST FILES", "mnt from s3://b"], &["█", "before"]);

    assert_holds(&world.mnt.join(name), &bytes);
    fill(&kv::open(&world), 0..4, MIB);
    terminal.shows(&["█", "s3://b/a-directory", "模型\\u{1b}[2J", "8.0 MiB", "kv put"], &[]);
    for (columns, rows) in [(1, 1), (3, 40), (200, 2), (44, 16)] {
        terminal.tmux(&format!("resize-window -x {columns} -y {rows}"));
        terminal.shows(&["t"], &[]);
    }
    terminal.shows(&["TIER", "NOW", "…", "00004.safetensors"], &["MEDIAN", "a-directory"]);

    terminal.tmux("resize-window -x 100 -y 30");
    world.send_node(Signal::STOP);
    terminal.shows(&["! no answer for"], &[]);
    world.send_node(Signal::CONT);
    world.signal_node(Signal::TERM);
    terminal.shows(&["! no node is running"], &[]);
    world.serve(&[]);
    terminal.shows(&["0 mounts"], &["no node"]);
    terminal.tmux("send-keys q");
    terminal.shows(&["before\nstatus 0", " icanon"], &["TIER"]);
}
