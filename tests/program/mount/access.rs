//! What one mount, user or name must not get of another's.

use std::fs;

use crate::support::*;

#[test]
fn a_credential_command_sees_its_own_mounts_variables_and_none_of_the_nodes() {
    let (mut world, bucket) = World::with_bucket();
    world.use_s3(&bucket.server.url(), "", "");
    let (seen, keys) =
        (world.root.join("seen"), r#"{"AccessKeyId":"tester","SecretAccessKey":"x"}"#);
    let helper =
        format!("echo \"$AWS_PROFILE,$VAULT_ADDR,$VAULT_TOKEN\" > {seen:?}; echo '{keys}'");
    let profile = format!("[default]\ncredential_process = {helper}\n");
    write(&world.root.join("home/.aws/config"), profile.as_bytes());
    world.set("AWS_PROFILE", "admin");
    world.set("VAULT_TOKEN", "of the node");
    world.serve(&[]);

    world.env.retain(|name, _| !["AWS_PROFILE", "VAULT_TOKEN"].contains(name));
    world.set("VAULT_ADDR", "of the mount");
    world.mount("s3://b", &[]);
    assert_eq!(fs::read_to_string(seen).unwrap(), ",of the mount,\n");
}

#[test]
fn names_cannot_turn_the_direction_of_a_terminals_text() {
    let (world, name) = (World::new(), "model\u{202e}gpj.\u{2066}bin");
    write(&world.root.join("origin").join(name), b"weights");
    world.mount("origin", &[]);
    world.run(&["warm", "mnt"]);
    crate::kv::open(&world).put(name, b"value").unwrap();
    let namespace = crate::kv::open(&world).namespace().to_owned();
    let error = world.refused(&["warm", &format!("mnt/{name}.absent")], &[]);
    for shown in [world.run(&["ls"]), world.run(&["kv", "ls", &namespace]), error] {
        assert!(shown.contains("gpj.") && shown.is_ascii(), "{shown:?}");
    }
}
