# A job image with Keras, JAX for one kind of accelerator, and the storage client.
#
#   docker build --build-arg ACCELERATOR=tpu -t IMAGE docker/
#
# BASE must have the Python minor version of the Airflow workers. A slim one lacks git, and the C
# compiler that torch.compile needs.
ARG BASE=python:3.11
FROM ${BASE}

# cpu, gpu or tpu
ARG ACCELERATOR=cpu
# The store's client: google-cloud-storage, boto3 for S3, or both
ARG STORAGE=google-cloud-storage
# More requirements, or pins of those below, separated by spaces
ARG PACKAGES=""

# The job's user owns the environment, so that a job can add its requirements at start.
RUN /usr/sbin/useradd --create-home --uid 1000 kinetic && install -d -o kinetic /opt/venv
USER 1000
ENV PATH=/opt/venv/bin:/usr/local/nvidia/bin:${PATH} \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    KERAS_BACKEND=jax

RUN case "${ACCELERATOR}" in \
        cpu) jax="jax" ;; \
        gpu) jax="jax[cuda12]" ;; \
        tpu) jax="jax[tpu]" ;; \
        *) echo "ACCELERATOR must be cpu, gpu or tpu" >&2; exit 1 ;; \
    esac \
    && python3 -m venv /opt/venv \
    && pip install --no-cache-dir uv \
    && set -f \
    && uv pip install --python /opt/venv --no-cache --system-certs --compile-bytecode \
        "${jax}" keras ${STORAGE} ${PACKAGES}

WORKDIR /home/kinetic
