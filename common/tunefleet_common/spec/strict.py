"""The base of every model in a spec, and the digest by which such models are compared."""

import hashlib
import json
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

FOR_A_DIGEST = "for a digest"
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Name = Annotated[str, Field(min_length=1)]


def digest(*parts: Any) -> str:
    """A short, stable hash of JSON values and models. A field that a later release adds does not change the hash."""

    def dumped(model: BaseModel) -> Any:
        return model.model_dump(mode="json", exclude_defaults=True, context=FOR_A_DIGEST)

    text = json.dumps(parts, sort_keys=True, default=dumped)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)
