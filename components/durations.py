"""Duration formatting. This module has no imports, so commands that start no flow can use it cheaply."""


def format_duration(seconds: float) -> str:
    """Format `seconds` in s, min or h, such as "4.2 s" or "12.5 min"."""
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
