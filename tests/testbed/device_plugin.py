"""`python device_plugin.py RUN_FOLDER`: eight stand-in GPUs and TPUs for each node's kubelet.

A container that asks for GPUs gets a driver where GKE mounts it, and one that asks for TPUs gets
device files. While a node's folder has a file named `no-device`, it gets neither.
"""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc


def field(number, *parts):
    """Encode a field of text or of a message, which is all of protobuf that this API needs."""
    data = b"".join(part if isinstance(part, bytes) else str(part).encode() for part in parts)
    size = [len(data)] if len(data) < 128 else [len(data) % 128 + 128, len(data) // 128]
    return bytes([number << 3 | 2, *size]) + data


def grant(resource, count, driver):
    if resource == "nvidia.com/gpu":
        variable = field(1, field(1, "STAND_IN_GPUS"), field(2, count))
        return [variable, field(2, field(1, "/usr/local/nvidia"), field(2, driver))]
    paths = (f"/dev/vfio/{number}" for number in range(count))
    return [field(3, field(1, path), field(2, "/dev/null"), field(3, "rw")) for path in paths]


def serve(node, resource, driver):
    def list_and_watch(*_):
        yield b"".join(field(1, field(1, f"chip-{n}"), field(2, "Healthy")) for n in range(8))
        threading.Event().wait()

    def allocate(request, _):
        if (node / "no-device").exists():
            return field(1)
        return field(1, *grant(resource, request.count(b"chip-"), driver))

    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    folder, socket = node / "lib/kubelet/device-plugins", f"{resource.partition('/')[2]}.sock"
    server.add_insecure_port(f"unix:{folder / socket}")
    server.start()
    with grpc.insecure_channel(f"unix:{folder}/kubelet.sock") as kubelet:
        register = kubelet.unary_unary("/v1beta1.Registration/Register")
        register(field(1, "v1beta1") + field(2, socket) + field(3, resource), wait_for_ready=True)
    return server


def build_driver(folder):
    (folder / "lib64").mkdir(parents=True, exist_ok=True)
    for name in ("libcuda", "libnvidia-ml"):
        source, library = Path(__file__).with_name(f"{name}.c"), folder / "lib64" / f"{name}.so.1"
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    return folder


if __name__ == "__main__":
    run = Path(sys.argv[1])
    driver = build_driver(run / "driver")
    resources = ("nvidia.com/gpu", "google.com/tpu")
    servers = [serve(node, each, driver) for node in run.glob("node*") for each in resources]
    threading.Event().wait()
