"""Storage backends for SGLang's HiCache. docs/sglang.md has the configuration that loads each."""

import sglang

from ._versions import require_supported

# This comes first, since another release may lack what the backends import.
require_supported("SGLang", sglang.__version__)

from ._sglang.files import TierioFiles  # noqa: E402
from ._sglang.storage import TierioStorage  # noqa: E402

__all__ = ["TierioFiles", "TierioStorage"]
