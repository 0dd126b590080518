"""The base of every config section."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        populate_by_name=True,
        protected_namespaces=(),
        defer_build=True,
        # Or a default of 16 would come back from a run's own file as 16.0, and count as a change.
        validate_default=True,
    )
