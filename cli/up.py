"""The `up` command, which serves the Prefect and MLflow UIs and runs schedules."""

import logging
import signal
import threading
from typing import Annotated, Any

from cyclopts import Parameter, validators

from ..components.errors import to_printable
from ..components.signals import get_stop_signals
from .options import DEFAULT_OPTIONS, CommonOptions
from .output import print_lines

Port = Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65535))]
logger = logging.getLogger("griplab")


def serve_lab(*, prefect_port: Port = None, mlflow_port: Port = None, common: CommonOptions = DEFAULT_OPTIONS) -> None:
    """Serve the Prefect and MLflow UIs on loopback, and run schedules.yaml, until Ctrl-C.

    Args:
        prefect_port: The port of the Prefect UI. Default: 4200. 0 selects a free port.
        mlflow_port: The port of the MLflow UI. Default: ui_port in mlflow.yaml, or 5000. 0 selects a free port.
    """
    from ..flows.lab.serve import open_lab

    with open_lab(common.open_workspace(), prefect_port, mlflow_port) as lab:
        stop_event = threading.Event()
        for signal_number in (signal.SIGINT, *get_stop_signals()):
            if signal.getsignal(signal_number) is not signal.SIG_IGN:
                signal.signal(signal_number, lambda *_: stop_event.set())
        common.print_result(lab.urls | {"key": lab.key, "schedules": lab.describe_timings()}, _print_lab_summary)
        lab.serve_until(stop_event)
        logger.info("Stopping. Runs that this process started are canceled.")


def _print_lab_summary(lab: dict[str, Any]) -> None:
    lines = [f"MLflow     {lab['mlflow']}", f"Prefect    {lab['prefect']}"]
    lines += [to_printable(f"Schedule   {name}: {timing}") for name, timing in lab["schedules"].items()]
    if not lab["schedules"]:
        lines.append("Schedules  none. Define them in schedules.yaml, which is reloaded when it changes.")
    print_lines(*lines, "Ctrl-C stops everything.")
