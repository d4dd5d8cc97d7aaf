#!/usr/bin/env bash
# Runs tests/frameworks on both ends of the supported releases, which tools/install-frameworks.sh has
# put into the first argument. The second, unless it is empty, chooses tests as pytest's -k does.
set -euo pipefail
prefix=$1
only=$2
cd "$(dirname "$0")/../tests/frameworks"
root=$(realpath ../..)
status=0

# The first argument is the frameworks' directories, in the order of the search path.
run() {
    local path=$prefix/${1//:/:$prefix/} outcome=0
    echo "Frameworks: $1"
    shift
    PYTHONPATH=$path:$root "$prefix/python/bin/python" -m pytest --quiet -p no:cacheprovider \
        --disable-warnings -k "$only" "$@" || outcome=$?
    # 5 means that no test was chosen.
    [[ $outcome == 0 || ($outcome == 5 && -n $only) ]] || status=1
}

# These need the real CPU build of vLLM, or a release that LMCache's connectors fit.
run newest --ignore test_guide.py --ignore test_lmcache_serve.py
run newest-lmcache:oldest test_lmcache_serve.py
# These use none of the three frameworks, or need the newest transformers.
run oldest --ignore test_identity.py --ignore test_memcache.py --ignore test_mounts_llama_cpp.py \
    --ignore test_transformers.py
exit "$status"
