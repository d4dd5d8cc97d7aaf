"""The frameworks' environment, here and in the tests. Set it before importing any of them."""

# Or vLLM loads its kernels for AVX-512 whatever the CPU has, even when SGLang imports it.
ON_CPU = {"VLLM_TARGET_DEVICE": "cpu"}
OFFLINE = {
    # No usage reports.
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_NO_USAGE_STATS": "1",
    # Or they learn their own address by aiming a socket at a public one.
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
