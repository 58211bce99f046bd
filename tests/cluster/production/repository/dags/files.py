import threading
import time
from datetime import timedelta

from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic

MARKUP = "<img src=x onerror=alert(1)>"
in_a_pod = task.kinetic(kinetic_conn_id="pods", requirements=[], deferrable=True)


def save(name, text):
    path = kinetic.output_dir() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


with DAG("files"):

    @in_a_pod
    def export(label):
        for part in ("encoder", "decoder", "tokenizer", "vae"):
            for name in ("config.json", *(f"weights-{number}.bin" for number in range(6))):
                save(f"model/{part}/{name}", f"{part} {name}")
        save("model/serve.sh", "#!/bin/sh")
        save(f"model/{MARKUP}/{MARKUP}.html", "<script>alert(1)</script>")
        (kinetic.output_dir() / "model" / "serve.sh").chmod(0o755)
        (kinetic.output_dir() / "latest").symlink_to("model")
        (kinetic.output_dir() / "empty").mkdir()
        for number in range(3000):
            print(f"line {number} {MARKUP} {'.' * 500}")

    export("{{ params.label }}")

with DAG("moved_aside"):

    @in_a_pod
    def train(try_number):
        save(f"try-{try_number}/model", f"made in try {try_number}")
        if try_number != "3":
            raise ValueError("It diverged.")

    train.override(
        output_dir="s3://models/moved-aside/{{ run_id }}", retries=1, retry_delay=timedelta(0)
    )("{{ ti.try_number }}")

with DAG("hanging"):

    def report():
        while True:
            print("still training")
            time.sleep(1)

    @in_a_pod
    def silent():
        threading.Event().wait()  # <b>silently</b>

    @in_a_pod
    def printing():
        save("checkpoint/step", "100")
        kinetic.commit()
        save("checkpoint/step", "half-written")
        threading.Thread(target=report, daemon=True).start()
        threading.Event().wait()  # while a thread prints

    silent()
    printing()
