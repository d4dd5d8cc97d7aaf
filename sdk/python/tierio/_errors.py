"""Why a call failed. A miss is not a failure."""


class Error(Exception):
    """Any failure of tierio."""


class InvalidArgument(Error, ValueError):
    """An argument makes no sense. Nothing has changed."""


class TooLarge(InvalidArgument):
    """A key, value, name or batch is past its limit. Nothing has changed."""


class BufferTooSmall(InvalidArgument):
    """A value does not fit its buffer."""


class Unavailable(Error, ConnectionError):
    """No node answers. A later call tries again."""


class DiskError(Error, OSError):
    """The node's disk did not take what had to be written."""


class DeviceError(Error, RuntimeError):
    """An accelerator or its driver failed. Buffers that were being filled may hold anything."""
