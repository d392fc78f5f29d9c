"""Process setup that precedes the slow imports."""

import gc
import os


def speed_up_imports() -> None:
    """Disable work that slows the import of torch, Prefect and MLflow."""
    # These imports allocate a million objects, which the garbage collector would scan repeatedly.
    gc.set_threshold(50_000)
    # To find plug-ins, pydantic reads the metadata of every installed package. griplab uses none.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
