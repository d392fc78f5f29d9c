"""Labels for the backend that executed a run's steps. A simulated rig is never labeled as hardware."""

from collections.abc import Mapping

DEMO_DRIVER = "griplab.components.rig.demo:DemoRig"
DEMO_MODEL_DRIVER = "griplab.components.rig.demo:DemoModelRig"
DEMO_DRIVERS = (DEMO_DRIVER, DEMO_MODEL_DRIVER)
DEMO_NAME_PREFIX = "simulated-demo-"
"""Followed by the object kind, or by the name of a built-in rig with `model:`."""


def get_backend_label(venue: str, simulated: bool) -> str:
    """Return `twin`, `gym`, `simulated rig` or `hardware`.

    Args:
        venue: `twin`, `gym`, or `hardware` for any rig with `hardware:` or `driver:`.
        simulated: Whether no physical rig executed the steps.
    """
    return "simulated rig" if venue == "hardware" and simulated else venue


def is_simulated_run(tags: Mapping[str, str]) -> bool:
    """Return whether no physical rig executed the steps of the run with these MLflow `tags`.

    Runs of version 0.4.0 have no `simulated` tag, so the rig name identifies those on the demo rig.
    """
    is_demo = tags.get("rig", "").startswith(DEMO_NAME_PREFIX)
    return tags.get("venue") != "hardware" or tags.get("simulated") == "true" or is_demo
