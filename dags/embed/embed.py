"""Embed every line of a folder of documents. A later run embeds only the new and changed files."""

import shutil
from pathlib import Path

from airflow.sdk import Param, dag, task

import airflow_provider_kinetic as kinetic


@task.kinetic(cache=True, requirements=["huggingface-hub==2.9.0"])
def fetch(model_name: str) -> Path:
    """Download the model once, on a CPU. The workers read it from the store."""
    from huggingface_hub import snapshot_download

    folder, files = kinetic.output_dir() / "model", ["*.json", "*.safetensors", "*.txt"]
    snapshot_download(model_name, local_dir=folder, allow_patterns=files)
    shutil.rmtree(folder / ".cache")  # Its times would make the same model look like a new one.
    return folder


@task.kinetic(accelerator="{{ params.accelerator }}", workers=2, cache=True)
def embed(model_dir: str, documents: kinetic.Shards) -> Path:
    import numpy as np
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(model_dir)  # Once for each worker.

    def embed_file(file: Path, out: Path) -> int:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
        np.save(out / "vectors.npy", model.encode(lines))
        return len(lines)

    documents.map(embed_file)
    return kinetic.output_dir()


@dag(
    schedule=None,
    params={
        "accelerator": Param("cpu", type="string"),
        "model_name": Param("sentence-transformers/all-MiniLM-L6-v2", type="string"),
        "documents": Param("documents", type="string"),
    },
)
def embed_documents() -> None:
    model = fetch("{{ params.model_name }}")
    embed(kinetic.Data(model), kinetic.Shards("{{ params.documents }}", "*.txt"))


embed_documents()
