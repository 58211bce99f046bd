import os

REGION = os.environ.get("WORKER_REGION", "nowhere")
BUCKET = f"models-{REGION}"
