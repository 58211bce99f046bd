import os
from pathlib import Path

from dotenv import dotenv_values
from pydantic_settings import BaseSettings, SettingsConfigDict

PREFIX = "WORKER_"
ZONE = os.getenv(f"{PREFIX}REGION", "nowhere")
RAW = dotenv_values(Path(__file__).with_name(".env"))


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="APP_", env_file=Path(__file__).with_name(".env"))

    rate: float = 0.1
    epochs: int = 1


settings = Settings()
