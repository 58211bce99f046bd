"""Fine-tune a chat model with TRL's SFTTrainer on a spot GPU, and ask it a question."""

from pathlib import Path

from airflow.sdk import Param, dag, literal, task

import airflow_provider_kinetic as kinetic

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\n' }}"
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}"
)


@task.kinetic(accelerator="{{ params.accelerator }}", spot=True)
def fine_tune(chats: str, chat_template: str, epochs: int) -> Path:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from airflow_provider_kinetic.integrations.transformers import KineticCallback, last_checkpoint

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = chat_template
    trainer = trl.SFTTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_json(chats),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
        args=trl.SFTConfig(
            output_dir=str(kinetic.output_dir() / "checkpoints"),
            save_total_limit=1,
            assistant_only_loss=True,
            num_train_epochs=epochs,
            per_device_train_batch_size=4,
            learning_rate=3e-3,
            logging_steps=5,
            use_cpu=not torch.cuda.is_available(),
            bf16=torch.cuda.is_available(),
        ),
        callbacks=[KineticCallback()],
    )
    trainer.train(resume_from_checkpoint=last_checkpoint())
    trainer.save_model(adapter := kinetic.output_dir() / "adapter")
    return adapter


@task.kinetic
def ask(adapter: str, question: str) -> str:
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32")
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    [tokens] = model.generate(**prompt, max_new_tokens=30, do_sample=False)
    return tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)


@dag(
    schedule=None,
    params={"accelerator": Param(type="string"), "epochs": Param(type="integer", minimum=1)},
)
def chat(accelerator: str = "gpu-l4", epochs: int = 6) -> None:
    adapter = fine_tune(kinetic.Data("chats.jsonl"), literal(CHAT_TEMPLATE), epochs)
    ask(kinetic.Data(adapter), "Where do I catch the train to Toffee Cross?")


chat()
