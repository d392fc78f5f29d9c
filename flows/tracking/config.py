"""Tracking configuration from mlflow.yaml, with MLflow's environment variables as the fallback."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from pydantic import Field

from ...components.config import Config, read_config, validate_config
from ...components.errors import UserError
from ..workspace import Workspace

SQLITE_PREFIX = "sqlite:///"
SUPPORTED_URI = re.compile(r"https?://[^/]|sqlite:///.|(postgresql|mysql|mssql)(\+\w+)?://")
URI_VARIABLE, EXPERIMENT_VARIABLE = "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"


class TrackingConfig(Config):
    """The keys of mlflow.yaml."""

    tracking_uri: str | None = Field(None, repr=False)
    experiment: str = Field("griplab", min_length=1, max_length=250, coerce_numbers_to_str=True)
    artifact_location: str | None = None
    registry_name: str = Field("griplab", pattern=r"^[^/:@]+$", max_length=100)
    ui_port: int = Field(5000, ge=1, le=65535)

    def get_uri(self, workspace: Workspace) -> str:
        """Return the tracking URI, including any credentials. A relative SQLite path starts at `workspace`."""
        database = self.get_database_path(workspace)
        return f"{SQLITE_PREFIX}{_escape_path(database)}" if database else str(self.tracking_uri)

    def get_database_path(self, workspace: Workspace) -> Path | None:
        """Return the SQLite file of `workspace`, or None for any other backend store."""
        if self.tracking_uri is None:
            return workspace.state_directory / "mlflow" / "mlflow.db"
        return (
            workspace.root / self.tracking_uri.removeprefix(SQLITE_PREFIX)
            if self.tracking_uri.startswith(SQLITE_PREFIX)
            else None
        )

    def get_artifact_location(self, workspace: Workspace) -> str | None:
        """Return the artifact URI for a new experiment, or None to use the tracking server's default.

        With a database, MLflow's default is the working directory, so `workspace` provides one.
        """
        if self.artifact_location and len(urlsplit(self.artifact_location).scheme) > 1:  # One letter is a drive.
            return self.artifact_location
        if self.artifact_location:
            return (workspace.root / Path(self.artifact_location).expanduser()).as_uri()
        return None if self.is_server else (workspace.state_directory / "mlflow" / "artifacts").as_uri()

    @property
    def is_server(self) -> bool:
        """Whether `tracking_uri` is an HTTP tracking server."""
        return (self.tracking_uri or "").startswith("http")

    @property
    def public_uri(self) -> str:
        """`tracking_uri` without user, password and query. URL parsers fail on unescaped passwords."""
        uri = self.tracking_uri or ""
        if uri.startswith(SQLITE_PREFIX):
            return uri
        scheme, separator, remainder = uri.partition("://") if re.match(r"[\w+.-]+://", uri) else ("", "", uri)
        credentials, _, address = remainder.rpartition("@")
        if re.search(r"\?\w+=", credentials):  # The @ may be part of a password in the query.
            return f"{scheme}{separator}..."
        return scheme + separator + address.partition("?")[0]

    def redact_error(self, error: BaseException) -> str:
        """Return `error` as one line, without the credentials that libraries repeat from a URI."""
        text = str(error).replace(self.tracking_uri, self.public_uri) if self.tracking_uri else str(error)
        text = re.sub(r"(?<=://)\S*@|(?<=\S)\?\S+=\S*", "", text)
        line = next(iter(text.strip().splitlines()), type(error).__name__)[:400]
        return "".join(character for character in line if character.isprintable()).rstrip(".")


def read_tracking_config(workspace: Workspace) -> TrackingConfig:
    """Read the configuration of `workspace`. Raise UserError if a key or the tracking URI is invalid."""
    path = workspace.root / "mlflow.yaml"
    config = read_config(TrackingConfig, path) if path.exists() else TrackingConfig()
    source = f"{path}: tracking_uri"
    values = config.model_dump(exclude_unset=True)
    if "experiment" not in values and (name := os.environ.get(EXPERIMENT_VARIABLE)):
        values["experiment"] = name
    if "tracking_uri" not in values and (uri := os.environ.get(URI_VARIABLE)):
        # Match MLflow: the value is URL-encoded, and its path is relative to the working directory.
        database = Path(unquote(uri.removeprefix(SQLITE_PREFIX))).absolute()
        values["tracking_uri"], source = (
            f"{SQLITE_PREFIX}{database}" if uri.startswith(SQLITE_PREFIX) else uri,
            URI_VARIABLE,
        )
    config = validate_config(TrackingConfig, values, EXPERIMENT_VARIABLE)
    _check_uri(config, source)
    return config


def _check_uri(config: TrackingConfig, source: str) -> None:
    """This is not a pydantic validator, because pydantic's message would include the password."""
    if (uri := config.tracking_uri) is None:
        return
    if not SUPPORTED_URI.match(uri):
        raise UserError(
            f"{source}: expected a server as http://HOST:PORT, or a database such as sqlite:///runs.db or "
            f"postgresql://HOST/NAME (got {config.public_uri!r:.80})."
        )
    credentials = uri.partition("://")[2].rpartition("@")[0]
    if not uri.startswith(SQLITE_PREFIX) and re.search(r"[/?#@\[\]]" if config.is_server else "@", credentials):
        raise UserError(
            f"{source}: percent-encode special characters in the password, such as %40 for @ and %23 for #."
        )


def _escape_path(path: Path) -> str:
    """Percent-encode the characters of `path` that SQLAlchemy would parse as URL syntax."""
    return "".join(quote(character) if character in "%?#" else character for character in str(path))
