"""Platform check: serial ports, cameras and the emulator's pseudo-terminal use Linux-only system calls."""

import importlib
import sys

from ...errors import UserError

UNIX_MODULES = ("fcntl", "termios", "resource")


def require_linux(feature: str) -> None:
    """Raise a `UserError` that names `feature` on other platforms. Call before importing a Linux-only module."""
    error = UserError(f"{feature} needs Linux. The twin, stored data and a custom `driver:` work on this platform.")
    if sys.platform != "linux":
        raise error
    try:
        for name in UNIX_MODULES:
            importlib.import_module(name)
    except ImportError:
        raise error from None
