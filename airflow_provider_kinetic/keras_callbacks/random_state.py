"""The state of the generators that Keras shuffles with, as values that JSON can hold."""

from __future__ import annotations

import random
import sys
from typing import Any

import keras
import numpy as np


def get() -> dict[str, Any]:
    state = {"numpy": np.random.get_state(legacy=False), "python": random.getstate()}
    if keras.backend.backend() == "torch":
        state["torch"] = sys.modules["torch"].get_rng_state().numpy()
    return state


def restore(state: dict[str, Any]) -> None:
    np.random.set_state(state["numpy"])
    version, words, next_gaussian = state["python"]
    random.setstate((version, tuple(words), next_gaussian))
    if "torch" in state and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.tensor(state["torch"], dtype=torch.uint8, device="cpu"))
