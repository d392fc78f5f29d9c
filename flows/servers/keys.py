"""Access keys, which exclude the machine's other accounts from a workspace's servers."""

import hashlib
import secrets
from urllib.parse import urlsplit

from filelock import FileLock

from ..workspace import Workspace

KEY_VARIABLE = "GRIPLAB_SERVER_KEY"
KEY_HEADER = "X-Griplab-Key"


def generate_key() -> str:
    """Return a random 128-bit key in hexadecimal."""
    return secrets.token_hex(16)


def get_workspace_key(workspace: Workspace) -> str | None:
    """Read or create the key of `workspace`. Return None if another account owns the key file.

    The key persists across restarts of `griplab up`, so that links and running commands stay valid.
    """
    path = workspace.make_state_directory() / "key"
    try:
        with FileLock(path.with_suffix(".lock")):
            path.touch(mode=0o600)
            path.chmod(0o600)  # A copy of the workspace may have lost the mode.
            if not path.read_text().strip():
                path.write_text(generate_key())
            return path.read_text().strip()
    except PermissionError:
        return None


def derive_key(key: str, purpose: str) -> str:
    """Derive a key for `purpose` from which `key` cannot be recovered."""
    return hashlib.sha256(f"{purpose}:{key}".encode()).hexdigest()[:32]


def format_authorized_url(url: str, key: str) -> str:
    """Return `url` with `key` as its query."""
    parts = urlsplit(url)
    return parts._replace(path=parts.path or "/", query=f"key={key}").geturl()
