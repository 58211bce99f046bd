"""What a bundled image is made of, with the credentials that its build needs kept apart."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.config.env_vars import JobVariables
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.packaging.archive import bootstrap_zip
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.bootstrap import BUILD_REPORT
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Launch, Result
from airflow_provider_kinetic.runtime.install.image_build import SECRET_ID, ImageContents
from airflow_provider_kinetic.runtime.process.masking import SECRET_PARAMETER

SECRET_VARIABLE = "KINETIC_BUILD_SECRET"
SECRET_OPTION = f"--secret=id={SECRET_ID},env={SECRET_VARIABLE}"

_INSTALLER_SETTINGS = ("UV_*", "PIP_*", "*_PROXY", "*_proxy", "SSL_CERT_FILE")
_REFERENCE = re.compile(r"\$\{(\w+)\}")
# A URL's user and password, or a signature or token in its query.
_CREDENTIALS = re.compile(rf"(://)([^/\s]+)(?=@)|({SECRET_PARAMETER})([^&#\s]+)")
_LITERAL = re.compile(r"\$\{\w+\}|((?:(?!\$\{)[^:])+)")
# Mounted, so that nothing but the packages is left in a layer. Any user may be the image's.
_DOCKERFILE = f"""FROM {{base}}
RUN --mount=type=bind,target=/run/kinetic --mount=type=secret,id={SECRET_ID},mode=0444 \\
    python3 /run/kinetic/bootstrap.zip build /run/kinetic/contents.json
"""


@dataclass(frozen=True)
class Recipe:
    repository: str
    base: str
    contents: ImageContents
    secrets: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, repository: str, base: str, launch: Launch, given: JobVariables) -> Recipe:
        lines = [*launch.requirements, *launch.constraints]
        env = _settings(launch.runner_env | launch.function_env, lines, given)
        outside = set(_REFERENCE.findall(_without_credentials(" ".join(lines))))
        inside = set(_REFERENCE.findall(" ".join(lines))) - outside
        hidden = inside.union(launch.masked_names)
        secrets = {
            name: value
            for name, value in env.items()
            if name in hidden or "@" in value or _CREDENTIALS.search(value)
        }

        def public_part(name: str) -> str:
            if name not in secrets:
                return env[name]
            # Only what it points to: a new password is no reason to build again.
            points = name in outside or "://" in env[name]
            return digest(_without_credentials(env[name])) if points else ""

        def refer_to(literal: re.Match[str]) -> str:
            if not literal[1]:
                return literal[0]
            secrets[name := f"KINETIC_CREDENTIAL_{len(secrets)}"] = literal[1]
            return f"${{{name}}}"

        def set_aside(found: re.Match[str]) -> str:
            return (found[1] or found[3]) + _LITERAL.sub(refer_to, found[2] or found[4])

        contents = ImageContents(
            python=launch.python,
            requirements=[_CREDENTIALS.sub(set_aside, line) for line in launch.requirements],
            constraints=[_CREDENTIALS.sub(set_aside, line) for line in launch.constraints],
            requirements_origin=launch.requirements_origin,
            env={name: public_part(name) for name in env},
        )
        return cls(repository, base, contents, secrets)

    @property
    def tag(self) -> str:
        contents = self.contents
        inputs = contents.requirements, sorted(contents.constraints), sorted(contents.env.items())
        return digest(_DOCKERFILE, self.repository, self.base, contents.python, *inputs)[:20]

    @property
    def image(self) -> str:
        return f"{self.repository}/kinetic:{self.tag}"

    @property
    def secret(self) -> str:
        return json.dumps(self.secrets)

    def context(self) -> dict[str, bytes]:
        return {
            "Dockerfile": _DOCKERFILE.format(base=self.base).encode(),
            "bootstrap.zip": bootstrap_zip(),
            "contents.json": self.contents.to_json(),
        }


def failure_in(log: Sequence[str], otherwise: str) -> Failure:
    """Return what the build's own step reported, or else why the builder says that it failed."""
    for line in reversed(log):
        try:
            if failure := Result.from_json(line.partition(BUILD_REPORT)[2]).failure:
                return failure
        except KineticError:
            continue
    said = " ".join(" ".join(log[-3:]).split())[-500:].rstrip(".")
    remedy = "see the build's log, and check the connection's base_image and image_repository"
    why = ": ".join(filter(None, [otherwise, said]))
    return Failure(Cause.ENVIRONMENT, f"The image could not be built ({why}); {remedy}.")


def _settings(env: Mapping[str, str], lines: Iterable[str], given: JobVariables) -> dict[str, str]:
    patterns = [*_INSTALLER_SETTINGS, *_REFERENCE.findall(" ".join(lines))]
    for name in given.from_cluster:
        if env_vars.matches_any(name, patterns):
            raise ConfigurationError(
                f"Building the image needs {name}, and a build cannot read a Kubernetes Secret; "
                "use SecretRef.variable or SecretRef.connection, or container_image='prebuilt'."
            )
    return {name: env[name] for name in sorted(env) if env_vars.matches_any(name, patterns)}


def _without_credentials(text: str) -> str:
    return _CREDENTIALS.sub(r"\1\3", text)
