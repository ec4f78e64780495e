"""The options that hold for the whole process. `%config Inspector.<name>` sets them."""

from dataclasses import dataclass


@dataclass
class Settings:
    device: str | None = None
    max_compilations: int = 200


settings = Settings()
