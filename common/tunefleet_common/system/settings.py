"""Settings from the environment and from `.env` in the current folder."""

import getpass
import os
import re
import secrets
from pathlib import Path

import platformdirs
from dotenv import dotenv_values
from filelock import FileLock
from pydantic import ByteSize, Field, PositiveFloat, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from tunefleet_common.errors import InputError

PREFIX = "TUNEFLEET_"
STORE_VARIABLES = ("AWS_", "GOOGLE_", "FSSPEC_")
_LIBRARY_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "HF_",
    "USE_HUB_KERNELS",
    "KERNELS_CACHE",
    "MLFLOW_",
    "TENSORBOARD_",
    "WANDB_",
    *STORE_VARIABLES,
)
"""Names or prefixes of variables."""
_FOLDER_VARIABLES = (
    "HF_HOME",
    "KERNELS_CACHE",
    "TENSORBOARD_LOGGING_DIR",
    "WANDB_DIR",
    "GOOGLE_APPLICATION_CREDENTIALS",
)
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_file=".env", env_ignore_empty=True, extra="ignore")

    home: Path = Field(default_factory=lambda: platformdirs.user_data_path("tunefleet"))
    url: str | None = None
    token: SecretStr | None = None
    user: str = Field(default_factory=getpass.getuser)
    redis_url: str | None = None
    store: str | None = None
    shm_dir: Path = Path("/dev/shm")
    shm_budget: ByteSize | None = None
    live_budget: ByteSize | None = None
    lease_seconds: PositiveFloat = 30
    stall_seconds: PositiveFloat = 1800

    @field_validator("home", "shm_dir", mode="before")
    @classmethod
    def _absolute(cls, value: str | Path) -> Path:
        if "://" in str(value):
            raise ValueError("it must be a folder, not a URL")
        return Path(value).expanduser().absolute()

    @field_validator("store")
    @classmethod
    def _folder_or_url(cls, value: str | None) -> str | None:
        if value is None or ("://" in value and not value.startswith("file://")):
            return value and re.sub(r"(?<=[^:/])/+$", "", value)
        return str(Path(value.removeprefix("file://")).expanduser().absolute())

    @property
    def store_url(self) -> str:
        return self.store or str(self.home / "store")

    @property
    def cache_dir(self) -> Path:
        return self.home / "cache"

    def require_redis_url(self) -> str:
        if self.redis_url is None:
            raise InputError(
                "TUNEFLEET_REDIS_URL is not set. Set it to the fleet's Redis, such as redis://localhost:6379/0, "
                "or use `tunefleet up`, which starts a Redis of its own."
            )
        return self.redis_url

    def api_token(self) -> str:
        """TUNEFLEET_TOKEN, or else the home's token file, which is created on first use with owner-only access."""
        if self.token:
            return self.token.get_secret_value()
        path = self.home / "token"
        with FileLock(self.home / "token.lock"):
            path.touch(mode=0o600)
            if not path.read_text():
                path.write_text(secrets.token_urlsafe(32))
            return path.read_text().strip()

    def environment(self) -> dict[str, str]:
        """The environment in which a child process has these settings, whatever its current folder."""
        environment = library_variables() | dict(os.environ) | NO_TELEMETRY
        for name, value in self:
            if value is not None:
                text = value.get_secret_value() if isinstance(value, SecretStr) else str(value)
                environment[PREFIX + name.upper()] = text
        for name in filter(environment.get, _FOLDER_VARIABLES):
            environment[name] = str(Path(environment[name]).expanduser().absolute())
        if (uri := environment.get("MLFLOW_TRACKING_URI", "")).startswith("sqlite:///"):
            environment["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path(uri.removeprefix('sqlite:///')).absolute()}"
        return environment


def library_variables() -> dict[str, str]:
    """The other libraries' variables that tunefleet honours, and the webhooks. The environment wins over `.env`."""
    values = dotenv_values(".env") | dict(os.environ)
    honoured = [name for name in values if name.startswith(_LIBRARY_VARIABLES) or "WEBHOOK" in name.upper()]
    return {name: value for name in honoured if (value := values[name]) is not None}


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        lines = [
            f"{PREFIX}{str(problem['loc'][0]).upper()}={problem['input']}: {problem['msg']}. Correct or unset it."
            for problem in error.errors()
        ]
        raise InputError("\n".join(lines)) from None
