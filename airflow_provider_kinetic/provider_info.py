"""The provider's metadata for Airflow. Every Airflow process imports this, so keep it light."""

from __future__ import annotations

from typing import Any

_PACKAGE = "airflow_provider_kinetic"

# The connection form: each extra field's label and help.
CONNECTION_FIELDS = {
    "target": ("Target", "The worker's own machine (local), any Kubernetes cluster, or GKE."),
    "store": (
        "Store",
        "For code, logs and outputs: gs:// or s3://bucket[/prefix], or a directory for local.",
    ),
    "namespace": ("Namespace", "Where pods run."),
    "service_account": ("Service account", "The Kubernetes service account of the pods."),
    "kubernetes_conn_id": (
        "Kubernetes connection",
        "For kubernetes. Default: in-cluster, else KUBECONFIG.",
    ),
    "gcp_conn_id": ("Google Cloud connection", "For gke, and for Airflow's requests to gs://."),
    "aws_conn_id": ("AWS connection", "For Airflow's requests to s3://."),
    "project": ("Project", "For gke."),
    "zone": ("Zone or region", "For gke."),
    "cluster": ("Cluster", "For gke."),
    "base_image": ("Base image", "Default: Docker Hub's image of the job's Python."),
    "image_repository": (
        "Image repository",
        "If set, requirements are built into an image here once, not installed at each start.",
    ),
    "env": (
        "Environment",
        'Variables for every job, as JSON: {"NAME": "value"}. Airflow masks the text under a name '
        'with TOKEN in it, so write a flag or a number bare: {"TOKENIZERS_PARALLELISM": false}.',
    ),
    "node_labels": (
        "Node labels",
        "gke (the default), karpenter, eks-auto, nvidia, or a JSON map of selectors.",
    ),
    "pod_override": ("Pod override", 'Merged into every pod, as JSON: {"spec": {...}}.'),
    "cache_volume": (
        "Cache volume",
        "Where pods keep inputs and packages for later jobs, as JSON: "
        '{"hostPath": {"path": "/var/cache/kinetic"}, "size": "100Gi"}.',
    ),
    "prices": ("Prices", 'The price of an hour, by accelerator, as JSON: {"gpu-l4": 0.7}.'),
}
# Fields stored as JSON objects. Airflow masks secrets by key, and cannot see keys inside a string.
OBJECT_FIELDS = ("env", "pod_override", "cache_volume", "prices")
# The operators that run a job, as Airflow's database names them.
JOB_OPERATORS = ("KineticOperator", "KineticCommandOperator", "_KineticDecoratedOperator")
TARGETS = ("local", "kubernetes", "gke")
HIDDEN_FIELDS = ["host", "port", "schema", "login", "password"]
# The [kinetic] section of Airflow's configuration. Each switch is on by default.
_SWITCHES = {
    "deferrable": (
        "Whether a task that does not set ``deferrable`` may wait in a triggerer. If not, it holds "
        "its worker until its job ends. ``[operators] default_deferrable`` has no effect on it."
    ),
    "downloads": ("Whether the Kinetic tab offers downloads of a job's outputs, commits and log."),
    "sweeper": (
        "Whether each triggerer runs the sweeper, which stops the jobs that no task waits for."
    ),
}


def _schema(field: str) -> dict[str, Any]:
    if field == "target":
        # As it cannot be null, the form marks its section and is not saved without it.
        return {"type": "string", "enum": list(TARGETS), "section": "Where jobs run"}
    return {"type": ["object" if field in OBJECT_FIELDS else "string", "null"]}


def _switch(description: str) -> dict[str, Any]:
    return {
        "description": description,
        "type": "boolean",
        "default": "True",
        "example": None,
        "version_added": None,
    }


def get_provider_info() -> dict[str, Any]:
    """Return the metadata. Airflow calls this through the package's entry point."""
    return {
        "package-name": "airflow-provider-kinetic",
        "name": "Kinetic",
        "description": "Run an Airflow task on a TPU, a GPU or this machine with one decorator.",
        "integrations": [{"integration-name": "Kinetic", "tags": ["software"]}],
        "plugins": [{"name": "kinetic", "plugin-class": f"{_PACKAGE}.ui.plugin.KineticPlugin"}],
        "config": {
            "kinetic": {
                "description": "The Kinetic provider's switches for the whole site.",
                "options": {name: _switch(text) for name, text in _SWITCHES.items()},
            }
        },
        "task-decorators": [
            {"name": "kinetic", "class-name": f"{_PACKAGE}.decorators.kinetic_task"}
        ],
        "operators": [{"integration-name": "Kinetic", "python-modules": [f"{_PACKAGE}.operators"]}],
        "hooks": [{"integration-name": "Kinetic", "python-modules": [f"{_PACKAGE}.hooks"]}],
        "triggers": [
            {
                "integration-name": "Kinetic",
                "python-modules": [
                    f"{_PACKAGE}.triggers.{name}" for name in ("job", "node_pool", "duplicate_call")
                ],
            }
        ],
        "cli": [f"{_PACKAGE}.cli.definition.get_commands"],
        "extra-links": [f"{_PACKAGE}.links.OutputsLink", f"{_PACKAGE}.links.WorkloadLink"],
        "connection-types": [
            {
                "connection-type": "kinetic",
                "hook-class-name": f"{_PACKAGE}.hooks.KineticHook",
                "hook-name": "Kinetic",
                "conn-fields": {
                    name: {"label": label, "description": text, "schema": _schema(name)}
                    for name, (label, text) in CONNECTION_FIELDS.items()
                },
                "ui-field-behaviour": {"hidden-fields": HIDDEN_FIELDS, "relabeling": {}},
            }
        ],
    }
