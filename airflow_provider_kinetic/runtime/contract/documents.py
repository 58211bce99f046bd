"""Reading and writing dataclasses as versioned JSON."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from airflow_provider_kinetic import exceptions


class UnreadableDocument(exceptions.KineticError):
    """A stored document is damaged, or of a newer format."""


class NewerFormatVersion(UnreadableDocument, exceptions.ConfigurationError):
    """A stored document was written by a later release."""


@dataclass(frozen=True, kw_only=True)
class Document:
    """A dataclass that is kept as JSON beside its format version."""

    VERSION: ClassVar[int] = 1

    def to_dict(self) -> dict[str, Any]:
        return {"version": self.VERSION, **dataclasses.asdict(self)}

    def to_json(self) -> bytes:
        return json.dumps(self.to_dict(), allow_nan=False).encode()

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        if (version := fields.get("version")) != cls.VERSION:
            raise NewerFormatVersion(
                f"A stored {cls.__name__} has format version {version!r} and this installation "
                f"reads version {cls.VERSION}; upgrade airflow-provider-kinetic on every "
                "worker and triggerer."
            )
        # Unknown fields are passed over, so adding an optional one needs no new version.
        names = {known.name for known in dataclasses.fields(cls)}
        return cls(**cls._nested({name: fields[name] for name in names & fields.keys()}))

    @classmethod
    def from_json(cls, data: bytes | str, uri: str = "") -> Self:
        try:
            return cls.from_dict(json.loads(data))
        except NewerFormatVersion as error:
            raise NewerFormatVersion(f"{uri}: {error}" if uri else str(error)) from None
        except (ValueError, TypeError, AttributeError, KeyError, OverflowError) as error:
            name = uri or f"A stored {cls.__name__}"
            raise UnreadableDocument(
                f"{name} is damaged ({error}); clear the task to start a new job."
            ) from None

    @classmethod
    def _nested(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields
