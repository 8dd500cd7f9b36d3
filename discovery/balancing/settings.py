"""The settings that can be given globally and per service."""

from typing import Annotated

from msgspec import Meta, Struct


class BalancingSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    retries: Annotated[int, Meta(ge=0, le=100)] = 2
