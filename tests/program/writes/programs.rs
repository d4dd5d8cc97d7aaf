//! The programs that people write into a mount with.

use std::process::Command;

use super::{Kind, Mounted, on_each_kind};
use crate::support::*;

on_each_kind!(cp_and_rsync_copy_a_tree, torch_transformers_and_hf_save_models);

fn shell(mounted: &Mounted, script: &str) -> String {
    succeed(mounted.world.command("sh").args(["-ec", script]))
}

/// Leaves only what the namespace or the origin has kept.
fn remount(mounted: &Mounted) {
    mounted.world.unmount();
    if mounted.kind != Kind::Kv {
        std::fs::remove_dir_all(&mounted.world.cache).unwrap();
    }
    mounted.mount(&[]);
}

fn cp_and_rsync_copy_a_tree(mounted: &Mounted) {
    let tree = mounted.world.root.join("tree");
    for (name, len) in [("a", 0), ("d/b c", 5000), ("d/e/模型", 9 * MIB + 1)] {
        write(&tree.join(name), &random_bytes(1, len));
    }
    shell(mounted, "chmod 751 tree/a; chown 5:6 tree/a; truncate -s 20M tree/sparse");
    if mounted.is_directory() {
        shell(
            mounted,
            "ln -s ../a tree/d/link; ln tree/a tree/twin; mkfifo tree/pipe; mkdir tree/hollow",
        );
    }
    shell(
        mounted,
        "touch -d 2001-02-03 tree/a tree/d tree/d/e; cp -a tree mnt/cp; rsync -aH tree/ mnt/rsync",
    );
    shell(
        mounted,
        "echo more >> 'tree/d/b c'; cp -a 'tree/d/b c' mnt/cp/d/; rsync -aH --no-whole-file tree/ mnt/rsync",
    );
    mounted.await_uploads();
    let differences = |copy: &str, flags: &str| {
        shell(mounted, &format!("rsync -nic {flags} --delete tree/ {copy}"))
    };
    assert_eq!(differences("mnt/rsync", "-aH") + &differences("mnt/cp", "-aHO"), "");

    remount(mounted);
    let kept = match mounted.kind {
        Kind::Kv | Kind::DirectoryThrough | Kind::DirectoryBack => "-aHO",
        _ => "-r",
    };
    assert_eq!(differences("mnt/rsync", kept) + &differences("mnt/cp", kept), "");
    shell(
        mounted,
        "mv mnt/cp mnt/moved; cmp tree/sparse mnt/moved/sparse; rm -r mnt/moved mnt/rsync",
    );
    remount(mounted);
    assert_eq!(names_in(&mounted.world.mnt), [] as [String; 0]);
}

fn torch_transformers_and_hf_save_models(mounted: &Mounted) {
    let run = |command: &mut Command| {
        let quiet =
            ["HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "OMP_NUM_THREADS"].map(|name| (name, "1"));
        succeed(
            command
                .envs(quiet)
                .env("HF_HOME", mounted.world.root.join("hf"))
                .current_dir(&mounted.world.mnt),
        )
    };
    let model = "import torch, transformers as t\n\
        torch.manual_seed(0); model = t.GPT2LMHeadModel(t.GPT2Config(n_layer=2, n_embd=64, n_head=2))\n";
    run(&mut python(&format!(
        "{model}torch.save(model.state_dict(), 'model.pt'); model.save_pretrained('saved', max_shard_size='1MB')"
    )));
    let files = ["config.json", "model.safetensors", "1_Pooling/config.json"];
    run(Command::new("hf")
        .args(["download", "sentence-transformers/all-MiniLM-L6-v2"])
        .args(files)
        .args(["--local-dir", "hub"]));

    remount(mounted);
    run(&mut python(&format!(
        "{model}import hashlib\n\
        for loaded in torch.load('model.pt', mmap=True), t.AutoModelForCausalLM.from_pretrained('saved').state_dict():\n    \
            assert all(torch.equal(loaded[name], tensor) for name, tensor in model.state_dict().items())\n\
        etag = open('hub/.cache/huggingface/download/model.safetensors.metadata').read().split()[1]\n\
        assert hashlib.sha256(open('hub/model.safetensors', 'rb').read()).hexdigest() == etag\n\
        t.AutoModel.from_pretrained('hub')"
    )));
}
