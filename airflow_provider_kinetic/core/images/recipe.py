"""The description of a bundled image, and the parsing of a failed build's log."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider_kinetic.core.archive import bootstrap_zip
from airflow_provider_kinetic.core.config import env_vars
from airflow_provider_kinetic.core.config.env_vars import JobVariables
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.bootstrap import BUILD_REPORT
from airflow_provider_kinetic.runtime.contract.protocol import (
    Cause,
    Failure,
    Result,
)
from airflow_provider_kinetic.runtime.contract.secrets import SECRET_PARAMETER, index_tokens
from airflow_provider_kinetic.runtime.install.image_build import (
    DEFAULT_STORES,
    SECRET_ID,
    ImageContents,
)
from airflow_provider_kinetic.runtime.install.uv_settings import REFERENCE, map_texts, texts

SECRET_VARIABLE = "KINETIC_BUILD_SECRET"
SECRET_OPTION = f"--secret=id={SECRET_ID},env={SECRET_VARIABLE}"

# Environment variables that affect installation, and so are passed to the build.
_INSTALLER_SETTINGS = ("UV_*", "PIP_*", "*_PROXY", "*_proxy", "SSL_CERT_FILE")
# A URL's user and password, or a signature or token in its query.
_CREDENTIALS = re.compile(rf"(://)([^/\s]+)(?=@)|({SECRET_PARAMETER})([^&#\s]+)")
# Within a credential: a ${NAME} reference, or (group 1) literal text up to a colon or reference.
_LITERAL = re.compile(r"\$\{\w+\}|((?:(?!\$\{)[^:])+)")
# The inputs are mounted, so only the packages end up in a layer. The secret is world-readable
# because the image may run as any user.
_DOCKERFILE = f"""FROM {{base}}
RUN --mount=type=bind,target=/run/kinetic --mount=type=secret,id={SECRET_ID},mode=0444 \\
    python3 /run/kinetic/bootstrap.zip build /run/kinetic/contents.json
"""


@dataclass(frozen=True)
class Recipe:
    """Everything needed to build a bundled image.

    Credentials are kept in ``secrets``, apart from ``contents``, so they reach neither the image
    nor its tag.
    """

    repository: str
    base: str
    contents: ImageContents
    secrets: dict[str, str] = field(repr=False)

    @classmethod
    def of(
        cls,
        repository: str,
        base: str,
        wanted: ImageContents,
        variables: JobVariables,
        masked: Iterable[str],
    ) -> Recipe:
        """Return the recipe for an image, with the credentials in its URLs moved to ``secrets``.

        :param wanted: The contents with their credentials, and with all of the job's variables.
        :param masked: The names of the variables that are secrets.
        """
        lines = [*wanted.requirements, *wanted.constraints, *texts(wanted.uv_settings)]
        env = _build_env(wanted.env, lines, variables)
        plain_refs = set(REFERENCE.findall(_without_credentials(" ".join(lines))))
        credential_refs = set(REFERENCE.findall(" ".join(lines))) - plain_refs
        secret_names = credential_refs.union(masked)
        secret_names.update(name for name, value in env.items() if index_tokens(f"{name}={value}"))
        secrets = {
            name: value
            for name, value in env.items()
            if name in secret_names or "@" in value or _CREDENTIALS.search(value)
        }

        def public_part(name: str) -> str:
            if name not in secrets:
                return env[name]
            # Hash only the address, so that a new password does not cause a rebuild.
            is_address = name in plain_refs or "://" in env[name]
            return digest(_without_credentials(env[name])) if is_address else ""

        def replace_with_reference(literal: re.Match[str]) -> str:
            if not literal[1]:
                return literal[0]
            name = f"KINETIC_CREDENTIAL_{len(secrets)}"
            secrets[name] = literal[1]
            return f"${{{name}}}"

        def extract(match: re.Match[str]) -> str:
            prefix, credential = match[1] or match[3], match[2] or match[4]
            return prefix + _LITERAL.sub(replace_with_reference, credential)

        def public_text(text: str) -> str:
            text = _CREDENTIALS.sub(extract, text)
            for token in index_tokens(text):
                # It counts in the tag, as it may be all that tells two indexes apart.
                secrets[name := f"KINETIC_CREDENTIAL_{digest(token)[:16]}"] = token
                text = text.replace(token, f"${{{name}}}")
            return text

        def public(value: Any) -> Any:
            return map_texts(value, public_text)

        contents = replace(
            wanted,
            uv_settings=public(wanted.uv_settings),
            requirements=public(wanted.requirements),
            constraints=public(wanted.constraints),
            env={name: public_part(name) for name in env},
        )
        return cls(repository, base, contents, secrets)

    @property
    def tag(self) -> str:
        """The image's tag: a hash of the inputs that decide what the image contains."""
        contents = self.contents
        inputs: list[object] = [contents.requirements, sorted(contents.constraints)]
        inputs.append(sorted(contents.env.items()))
        if contents.uv_settings:
            inputs.append(contents.uv_settings)
        if contents.stores != DEFAULT_STORES:
            inputs.append(contents.stores)
        return digest(_DOCKERFILE, self.repository, self.base, contents.python, *inputs)[:20]

    @property
    def image(self) -> str:
        return f"{self.repository}/kinetic:{self.tag}"

    @property
    def secret(self) -> str:
        """The credentials as JSON, for the build to mount as a secret."""
        return json.dumps(self.secrets)

    def context(self) -> dict[str, bytes]:
        """Return the files of the build context, by name."""
        return {
            "Dockerfile": _DOCKERFILE.format(base=self.base).encode(),
            "bootstrap.zip": bootstrap_zip(),
            "contents.json": self.contents.to_json(),
        }


def parse_build_failure(log: Sequence[str], otherwise: str) -> Failure:
    """Return the failure that the install step reported in a build's log.

    If there is none, return one made of the builder's message ``otherwise`` and the last lines.
    """
    for line in reversed(log):
        with suppress(KineticError):
            if failure := Result.from_json(line.partition(BUILD_REPORT)[2]).failure:
                return failure
    log_tail = " ".join(" ".join(log[-3:]).split())[-500:].rstrip(".")
    remedy = "see the build's log, and check the connection's base_image and image_repository"
    why = ": ".join(filter(None, [otherwise, log_tail]))
    return Failure(Cause.ENVIRONMENT, f"The image could not be built ({why}); {remedy}.")


def _build_env(
    env: Mapping[str, str], lines: Iterable[str], job_env: JobVariables
) -> dict[str, str]:
    """Return the variables that the build needs: installer settings and those in ``lines``."""
    patterns = [*_INSTALLER_SETTINGS, *REFERENCE.findall(" ".join(lines))]
    for name in job_env.from_cluster:
        if env_vars.matches_any(name, patterns):
            raise ConfigurationError(
                f"Building the image needs {name}, and a build cannot read a Kubernetes Secret; "
                "use SecretRef.variable or SecretRef.connection, or container_image='prebuilt'."
            )
    return {name: env[name] for name in sorted(env) if env_vars.matches_any(name, patterns)}


def _without_credentials(text: str) -> str:
    return _CREDENTIALS.sub(r"\1\3", text)
