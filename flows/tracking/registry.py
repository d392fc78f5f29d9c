"""MLflow's model registry: one registered model for each task and rig, whose alias `champion` marks the best policy."""

import re
from typing import TYPE_CHECKING

from mlflow import MlflowClient
from mlflow.entities import Run as RunRecord
from mlflow.entities.model_registry import ModelVersion, RegisteredModel

from ...components.backends import DEMO_NAME_PREFIX
from .pagination import iterate_results

if TYPE_CHECKING:
    from ...components.tasks.problem import ProblemSpec

CHAMPION, CHALLENGER = "champion", "challenger"


def format_model_name(registry_name: str, problem: ProblemSpec) -> str:
    """Return the registered model name for `problem`, with the prefix `registry_name`.

    A rig and its twin have different names, so that a simulated score cannot promote the real rig's champion.
    """
    parts = [registry_name, problem.layout.task]
    if rig := problem.rig:
        needs_label = rig.simulated and not rig.name.startswith(DEMO_NAME_PREFIX)  # That prefix includes "simulated".
        parts += [rig.name, "twin" if rig.is_twin else "simulated" if needs_label else "real"]
    # MLflow forbids some of these characters, and parses others as URI or filter syntax.
    return re.sub(r"""[\s/:@%?#'"\\]""", "_", "-".join(parts))


def register_policy(client: MlflowClient, name: str, record: RunRecord) -> ModelVersion:
    """Return the version of the model `name` that holds the policy of the run `record`, creating it if necessary."""
    if not _list_registered_models(client, name):
        client.create_registered_model(name)
    for version in client.search_model_versions(f"run_id = '{record.info.run_id}'"):
        if version.name == name:
            return version
    # Pass the location, because MLflow resolves a `models:/` source in a new database in the working directory.
    model = client.get_logged_model(record.data.tags["model_uri"].removeprefix("models:/"))
    tags = {"run": record.info.run_name}
    return client.create_model_version(name, model.artifact_location, record.info.run_id, tags, model_id=model.model_id)


def set_version_score(
    client: MlflowClient, name: str, version: str, metrics: dict[str, float], episode_count: int, backend: str
) -> None:
    """Store evaluation `metrics` as a tag and the description of `version`, which the registry's table displays."""
    key = "success_rate" if "success_rate" in metrics else "mean_return"
    client.set_model_version_tag(name, version, key, f"{metrics[key]:.4g}")
    score = f"{metrics[key]:.0%} success" if key == "success_rate" else f"Mean return {metrics[key]:.1f}"
    client.update_model_version(name, version, f"{score} in {episode_count} episodes ({backend})")


def get_champion(client: MlflowClient, name: str) -> ModelVersion | None:
    """Return the champion version of the model `name`, or None if it has none."""
    return next(iter(find_versions_by_alias(client, "", name, CHAMPION)), None)


def set_champion_alias(client: MlflowClient, name: str, version: str, instead_of: str | None) -> None:
    """Promote `version` of the model `name`, provided that the incumbent is still the version `instead_of`."""
    incumbent = get_champion(client, name)
    if (incumbent and str(incumbent.version)) == instead_of:
        client.set_registered_model_alias(name, CHAMPION, version)


def find_versions_by_alias(client: MlflowClient, registry_name: str, name: str, alias: str) -> list[ModelVersion]:
    """Return the versions with `alias` in the model `name` or, if `name` is empty, in all models of `registry_name`."""
    return [
        client.get_model_version_by_alias(model.name, alias)
        for model in _list_registered_models(client, name)
        if (name or model.name.startswith(f"{registry_name}-")) and alias in model.aliases
    ]


def _list_registered_models(client: MlflowClient, name: str) -> list[RegisteredModel]:
    """Return the model `name`, or every model if `name` is empty."""
    models = iterate_results(client.search_registered_models, max_results=1000)
    return [model for model in models if name in ("", model.name)]
