"""The `init` section: weights to start from."""

from pydantic import Field

from unpause.config.section import Section


class Init(Section):
    source: str = Field(alias="from")
