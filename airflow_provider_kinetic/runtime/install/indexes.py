"""The variables that tell uv and pip which package indexes to ask, and in what order.

pip takes the highest version on any index, so a stranger's package on PyPI can replace a private
one. uv is told to take the first index with a version that fits, and to ask PyPI last.
"""

from __future__ import annotations

import configparser
import os
import re
import ssl
import sys
from collections.abc import Mapping, Sequence

from airflow_provider_kinetic.runtime.install.uv_settings import expand

# uv's and pip's variables for the same setting. Either one works with both installers.
_EQUIVALENT_VARIABLES = (
    ("UV_DEFAULT_INDEX", "PIP_INDEX_URL"),
    ("UV_INDEX_URL", "PIP_INDEX_URL"),
    ("UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL"),
    ("UV_INSECURE_HOST", "PIP_TRUSTED_HOST"),
    ("SSL_CLIENT_CERT", "PIP_CLIENT_CERT"),
    ("ALL_PROXY", "PIP_PROXY"),
)
_PLAIN_HTTP_HOST = re.compile(r"(?<!\S)http://(?:[^/\s]*@)?([^/\s]+)")
_PYPI = re.compile(r"https?://pypi(\.python)?\.org/")
_PIP_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")


def for_both_installers(given: Mapping[str, str]) -> dict[str, str]:
    """Return the variables, with each setting of one installer also in the other's terms."""
    env = dict(given)
    for uv_name, pip_name in _EQUIVALENT_VARIABLES:
        if value := given.get(uv_name) or given.get(pip_name):
            env = {uv_name: value, pip_name: value} | env
    # uv uses an index on plain HTTP as it is. pip, which fetches uv, must be told to.
    indexes = (env.get(name, "") for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"))
    if hosts := _PLAIN_HTTP_HOST.findall(" ".join(indexes)):
        env["PIP_TRUSTED_HOST"] = " ".join([*env.get("PIP_TRUSTED_HOST", "").split(), *hosts])
    # By default uv trusts only its bundled CA certificates.
    if ca_file := env.get("PIP_CERT") or ssl.get_default_verify_paths().cafile:
        env.setdefault("SSL_CERT_FILE", ca_file)
    return env


def pip_conf(env: Mapping[str, str]) -> dict[str, str]:
    """Return the settings in the image's pip.conf files, as pip's variables."""
    if env.get("PIP_CONFIG_FILE") == os.devnull:  # This is pip's way to turn them off.
        return {}
    files = (*_PIP_FILES, f"{sys.prefix}/pip.conf", env.get("PIP_CONFIG_FILE", ""))
    parser = configparser.RawConfigParser(strict=False)
    parser.read(map(os.path.expanduser, files), "utf-8")
    return {
        f"PIP_{key.upper().replace('-', '_')}": " ".join(value.split())
        for section in filter(parser.has_section, ("global", "install"))
        for key, value in parser.items(section)
    }


def extra_indexes(lines: Sequence[str], env: Mapping[str, str]) -> list[str]:
    return [*env.get("PIP_EXTRA_INDEX_URL", "").split(), *_values("--extra-index-url", lines)]


def order(lines: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make uv ask the extra indexes, then the default one, then PyPI."""
    if not (extras := extra_indexes(lines, env)):
        return {}
    variables = {"UV_INDEX_STRATEGY": env.get("UV_INDEX_STRATEGY", "unsafe-first-match")}
    if any(map(_PYPI.match, extras)):  # uv would ask it before the default index.
        default = env.get("PIP_INDEX_URL", "").split() or _values("--index-url", lines)
        private = [expand(url, env) for url in (*extras, *default) if not _PYPI.match(url)]
        variables["UV_INDEX"] = " ".join([*env.get("UV_INDEX", "").split(), *private])
    return variables


def _values(option: str, lines: Sequence[str]) -> list[str]:
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{option} ")]
