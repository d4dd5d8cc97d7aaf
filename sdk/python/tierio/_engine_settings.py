"""An adapter's settings."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self

from ._errors import InvalidArgument


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keys of an adapter's configuration, which are the same in every framework."""

    namespace: str
    cache_dir: str | os.PathLike[str] | None = None
    start: bool = True
    timeout: float = 10.0
    model_id: str | None = None

    @classmethod
    def parse(cls, given: object, default_namespace: str | None) -> Self:
        if not isinstance(given, Mapping):
            raise InvalidArgument(f"tierio's settings must be a mapping, not {given!r}")
        known = sorted(field.name for field in dataclasses.fields(cls))
        for name in given:
            if name not in known:
                raise InvalidArgument(f"tierio has no setting {name!r}; it has {', '.join(known)}")
        values: dict[str, Any] = {"namespace": default_namespace, **given}
        return cls(**values)

    @property
    def starts_node(self) -> bool:
        """A tenant can only wait for its node."""
        is_tenant = self.cache_dir is None and bool(os.environ.get("TIERIO_SOCKET"))
        return self.start and not is_tenant

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, wanted: str) -> None:
            if not holds:
                value = getattr(self, name)
                raise InvalidArgument(f"tierio's {name} must be {wanted}, not {value!r}")

        # The node would refuse a bad name too, but it may not be there yet.
        name, seconds = self.namespace, self.timeout
        is_name = isinstance(name, str) and name.isprintable() and 1 <= len(name.encode()) <= 255
        require("namespace", is_name, "1 to 255 bytes of text")
        require("cache_dir", isinstance(self.cache_dir, str | os.PathLike | None), "a path")
        require("start", isinstance(self.start, bool), "true or false")
        require("timeout", type(seconds) in (int, float) and seconds > 0, "seconds above 0")
        is_id = self.model_id is None or (isinstance(self.model_id, str) and self.model_id != "")
        require("model_id", is_id, "some text")
