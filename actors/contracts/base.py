"""The base of every contract."""

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """Validated once, then passed down unchanged."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
