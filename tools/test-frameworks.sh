#!/usr/bin/env bash
# Runs tests/frameworks on both ends of the supported releases, which tools/install-frameworks.sh has
# put into the first argument. The second, unless it is empty, chooses tests as pytest's -k does.
# With TIERIO_SERVERS_ONCE set, the slow tests of each engine's server run on one end only.
set -euo pipefail
prefix=$1
only=$2
cd "$(dirname "$0")/../tests/frameworks"
root=$(realpath ../..)

# The first argument is the frameworks' directories, in the order of the search path.
run() {
    local frameworks=$1 outcome=0 said
    shift
    said=$(PYTHONPATH=$prefix/${frameworks//:/:$prefix/}:$root "$prefix/python/bin/python" -m pytest \
        --quiet -p no:cacheprovider --disable-warnings --ignore test_compile_caches.py \
        -k "$only" "$@" 2>&1) || outcome=$?
    printf 'Frameworks: %s\n%s\n' "$frameworks" "$said"
    # 5 means that no test was chosen.
    [[ $outcome == 0 || ($outcome == 5 && -n $only) ]]
}

# An engine keeps one core busy, so the two ends run at once. This one leaves out what needs the
# real CPU build of vLLM, or a vLLM that LMCache's connectors fit.
run newest --ignore test_guide.py --ignore test_lmcache_serve.py \
    ${TIERIO_SERVERS_ONCE:+--ignore test_sglang_server.py} &
newest=$!
status=0
# And this one what uses none of the three frameworks, or needs the newest transformers.
run oldest --ignore test_identity.py --ignore test_memcache.py --ignore test_mounts_llama_cpp.py \
    --ignore test_hub_cache.py --ignore test_transformers.py \
    ${TIERIO_SERVERS_ONCE:+--ignore test_vllm_serve.py} || status=1
run newest-lmcache:oldest test_lmcache_serve.py || status=1
wait "$newest" || status=1
exit "$status"
