"""Profile the overhead of Prefect and MLflow, in an initialized workspace: `python benchmarks/overhead.py train valve`.

The overhead is smaller than the variance between two long runs, so this script samples the main thread's stack instead.
Each sample is attributed to the innermost frame of Prefect, MLflow or griplab. A library's time includes its imports
and, for Prefect, the server startup.
"""

import atexit
import sys
import threading
import time
from collections import Counter
from types import FrameType

SAMPLE_INTERVAL_S = 0.02
PACKAGE_BY_PATH_FRAGMENT = {
    "/site-packages/prefect/": "Prefect",
    "/flows/servers/": "Prefect",
    "/flows/engine/": "Prefect",
    "/site-packages/mlflow/": "MLflow",
    "/flows/tracking/": "MLflow",
    "/components/": "griplab",
    "/flows/": "griplab",
    "/cli/": "griplab",
}
"""The first matching fragment applies."""


def find_package(frame: FrameType | None) -> str:
    """Return the package to which the stack that ends in `frame` is attributed."""
    while frame:
        for fragment, package in PACKAGE_BY_PATH_FRAGMENT.items():
            if fragment in frame.f_code.co_filename:
                return package
        frame = frame.f_back
    return "griplab"


def sample_main_thread(elapsed_s: Counter[str]) -> None:
    """Accumulate the main thread's wall time by package in `elapsed_s`, until the process exits."""
    previous_s = time.monotonic()
    while True:
        time.sleep(SAMPLE_INTERVAL_S)
        now_s, frame = time.monotonic(), sys._current_frames().get(threading.main_thread().ident)
        elapsed_s[find_package(frame)] += now_s - previous_s
        previous_s = now_s


def main() -> None:
    elapsed_s = Counter[str]()
    atexit.register(lambda: print(", ".join(f"{name} {seconds:.1f} s" for name, seconds in elapsed_s.most_common())))
    threading.Thread(target=sample_main_thread, args=(elapsed_s,), daemon=True).start()
    from griplab.cli.main import main as run_cli  # Imported late, so that the profile includes the import.

    run_cli()


if __name__ == "__main__":
    main()
