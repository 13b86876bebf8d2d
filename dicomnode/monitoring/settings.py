"""The `[monitoring]` table of the configuration file."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


class Monitoring(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    alerts: bool = True
    tolerance_mm: Annotated[float, Field(gt=0, le=20)] = 2.0
    drift_threshold: Annotated[float, Field(ge=2, le=100)] = 11.0
