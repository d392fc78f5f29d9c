"""The keys that every rig file has: how the rig is controlled, and what identifies it."""

import operator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import Field, model_validator

from ..backends import DEMO_DRIVERS, get_backend_label
from ..config import Config


class RigIdentity(NamedTuple):
    """Distinguishes one rig from every other. Correcting the geometry, port or camera in its file leaves it equal."""

    name: str
    connection: str
    """`hardware`, or the driver's `module:Class`."""
    simulated: bool

    def __str__(self) -> str:
        return f"{self.name!r} ({'simulated, ' if self.simulated else ''}{self.connection})"


class RigConnection(Config):
    """Base class of rig files. A subclass defines the keys `name` and `hardware`."""

    if TYPE_CHECKING:
        name: str
        hardware: Any

    driver: str | None = Field(None, pattern=r"^\w+(\.\w+)*:\w+$")
    """module:Class of a custom driver."""
    driver_folder: Path | None = Field(Path(), exclude=True)
    """Directory that is searched first for the driver. A stored rig has None, and its driver is never imported."""
    simulated: bool = Field(False, exclude_if=operator.not_)
    """The driver or hardware is itself a simulation, not a physical rig. Every output is then labeled as simulated."""
    twin_of: str | None = Field(None, max_length=200, exclude_if=operator.not_)
    """In the twin of a rig: `hardware`, or that rig's driver. With `name`, it identifies the rig."""

    @property
    def is_twin(self) -> bool:
        return self.hardware is None and self.driver is None

    @property
    def is_physical(self) -> bool:
        return not (self.is_twin or self.simulated)

    @property
    def backend_label(self) -> str:
        """`twin`, `simulated rig` or `hardware`."""
        return get_backend_label("twin" if self.is_twin else "hardware", self.simulated)

    @property
    def identity(self) -> RigIdentity | None:
        """The rig that this file controls or is the twin of. None for a twin that models no particular rig."""
        connection = "hardware" if self.hardware else self.driver or self.twin_of
        return RigIdentity(self.name, connection, self.simulated) if connection else None

    def as_twin(self) -> Self:
        """Return the twin of this rig, which keeps its `identity`."""
        twin_of = self.identity and self.identity.connection
        return self.model_copy(update={"hardware": None, "driver": None, "driver_folder": Path(), "twin_of": twin_of})

    @model_validator(mode="before")
    @classmethod
    def _derive_identity_fields(cls, values: Any) -> Any:
        """Clear `twin_of` if the rig has a connection. Version 0.4.0 stored the demo rig without `simulated`."""
        if not (isinstance(values, dict) and (values.get("hardware") or values.get("driver"))):
            return values
        return values | {"twin_of": None} | ({"simulated": True} if values.get("driver") in DEMO_DRIVERS else {})

    @model_validator(mode="after")
    def _validate_connection(self) -> Self:
        if self.hardware and self.driver:
            raise ValueError("hardware and driver are mutually exclusive: remove one")
        return self
