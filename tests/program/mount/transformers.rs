//! The main job, on a real model from the Hub.

use crate::support::*;

const MODEL: &str = "openai-community/gpt2";

#[test]
fn gpt2_gives_the_logits_of_a_download_and_loads_again_without_fetching() {
    let mut world = World::new();
    for name in ["HF_ENDPOINT", "SSL_CERT_FILE", "SSL_CERT_DIR", "HTTPS_PROXY", "https_proxy"] {
        world.set(name, std::env::var(name).unwrap_or_default());
    }
    world.env.retain(|_, value| !value.is_empty());
    let logits = |source: &str| {
        let script = "import hashlib, sys, torch\n\
            from transformers import AutoModelForCausalLM, AutoTokenizer\n\
            tokens = AutoTokenizer.from_pretrained(sys.argv[1])('A cache is', return_tensors='pt')\n\
            with torch.no_grad(): logits = AutoModelForCausalLM.from_pretrained(sys.argv[1])(**tokens).logits\n\
            print(logits.shape[-1], hashlib.sha256(logits.numpy().tobytes()).hexdigest())";
        let quiet =
            ["HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "OMP_NUM_THREADS"].map(|name| (name, "1"));
        let mut command = python(script);
        command.arg(source).envs(quiet);
        succeed(command.env("HF_HOME", world.root.join("download")))
    };
    let downloaded = logits(MODEL);
    assert!(downloaded.starts_with("50257 "));

    let (origin, mnt) = (format!("hf://{MODEL}"), world.mnt.to_str().unwrap());
    world.mount(&origin, &[]);
    assert_eq!(logits(mnt), downloaded);
    world.unmount();

    world.mount(&origin, &[]);
    assert_eq!(logits(mnt), downloaded);
    assert_eq!(world.stat("/mounts/0/origin/fetched_bytes"), 0);
}
