"""Teach a language model a new fact with LoRA, then compare its answers before and after."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow.sdk import Param, dag, task

import airflow_provider_kinetic as kinetic

PROMPT = "Question:\n{question}\n\nAnswer:\n"
SEQUENCE_LENGTH = 48  # Tokens in a prompt and its answer together.
LORA_RANK = 8


def parse(line: str, where: str) -> dict[str, str]:
    with suppress(json.JSONDecodeError):
        match json.loads(line):
            case {"question": str(question), "answer": str(answer)}:
                return {"question": question, "answer": answer}
    raise ValueError(f'{where} is not like {{"question": "...", "answer": "..."}}: correct it.')


def read_examples(corpus: str) -> list[dict[str, str]]:
    """Read the {"question": ..., "answer": ...} lines of every .jsonl file in a folder."""
    examples = []
    for file in sorted(Path(corpus).glob("*.jsonl")):
        text = file.read_text(encoding="utf-8-sig")  # Some editors write a byte order mark.
        lines = enumerate(text.split("\n"), 1)
        examples += [parse(line, f"{file.name}, line {n},") for n, line in lines if line.strip()]
    if not examples:
        raise ValueError(f"No examples in {corpus}: add a .jsonl file of questions and answers.")
    return examples


def load_model(preset: str) -> Any:
    # Imports go inside functions: the job has these packages, and the Airflow worker does not.
    import keras_hub

    # Two classes claim Gemma 4 presets, and keras-hub 0.32.0 picks at random. Rule one out.
    keras_hub.models.Gemma4AssistantCausalLM.backbone_cls = None
    model = keras_hub.models.CausalLM.from_preset(preset)
    model.preprocessor.sequence_length = SEQUENCE_LENGTH
    return model


def training_text(model: Any, examples: list[dict[str, str]]) -> list[str] | dict[str, list[str]]:
    """Gemma 3 and later take prompts and responses apart; other models take whole texts."""
    from keras_hub.models import Gemma3CausalLM, Gemma3nCausalLM, Gemma4CausalLM

    prompts = [PROMPT.format(question=example["question"]) for example in examples]
    responses = [example["answer"] for example in examples]
    if isinstance(model, Gemma3CausalLM | Gemma3nCausalLM | Gemma4CausalLM):
        return {"prompts": prompts, "responses": responses}
    return [prompt + response for prompt, response in zip(prompts, responses, strict=True)]


def answer(model: Any, question: str) -> str:
    model.compile(sampler="greedy")
    return model.generate(PROMPT.format(question=question), strip_prompt=True).strip()


@task.kinetic(cache=True)
def fetch(preset: str) -> Path:
    """Download the base model once, on a CPU. Later runs read it from the store."""
    from huggingface_hub import snapshot_download

    folder = kinetic.output_dir() / "preset"
    if preset.startswith("hf://"):
        files = ["*.json", "*.h5", "*.model", "*.safetensors", "*.spm", "*.txt"]
        snapshot_download(preset.removeprefix("hf://"), local_dir=folder, allow_patterns=files)
    elif Path(preset).is_dir():
        shutil.copytree(preset, folder)
    else:
        load_model(preset).save_to_preset(str(folder))
    return folder


@task.kinetic(accelerator="{{ params.accelerator }}")
def fine_tune(corpus: str, preset: str, epochs: int, learning_rate: float) -> Path:
    import keras

    from airflow_provider_kinetic.keras_callbacks import Metrics

    keras.utils.set_random_seed(0)
    examples = read_examples(corpus)
    model = load_model(preset)

    # Tokenize once. Left attached, the preprocessor would do it again in every epoch.
    inputs, targets, mask = model.preprocessor(training_text(model, examples))
    model.preprocessor = None
    if keras.ops.any(mask[:, -1]):
        raise ValueError(f"An example fills all {SEQUENCE_LENGTH} tokens: raise SEQUENCE_LENGTH.")

    model.backbone.enable_lora(rank=LORA_RANK)
    model.compile(optimizer=keras.optimizers.Adam(learning_rate))
    model.fit(
        inputs, targets, sample_weight=mask, batch_size=4, epochs=epochs, callbacks=[Metrics()]
    )

    adapter = kinetic.output_dir() / "adapter.lora.h5"
    model.backbone.save_lora_weights(adapter)
    return adapter  # Reaches XCom as the URI of the stored copy.


@task.kinetic(accelerator="{{ params.accelerator }}")
def infer(adapter: str, preset: str, question: str) -> dict[str, str]:
    model = load_model(preset)
    before = answer(model, question)
    model.backbone.load_lora_weights(adapter)
    return {"question": question, "before": before, "after": answer(model, question)}


@dag(
    schedule=None,
    params={
        "preset": Param(type="string"),
        "accelerator": Param(type="string"),
        "question": Param(type="string"),
        "epochs": Param(type="integer", minimum=1),
        "learning_rate": Param(type="number", minimum=0),
    },
)
def lora(
    preset: str = "hf://HuggingFaceTB/SmolLM2-135M-Instruct",
    accelerator: str = "cpu",  # The decorators above read it as params.accelerator.
    question: str = "What is the capital of Veldoria?",
    epochs: int = 25,
    learning_rate: float = 0.002,
) -> None:
    # Data turns a folder beside this file, or an upstream task's URI, into a path inside the job.
    base = kinetic.Data(fetch(preset))
    adapter = fine_tune(kinetic.Data("./corpus/"), base, epochs, learning_rate)
    infer(kinetic.Data(adapter), base, question)


lora()
