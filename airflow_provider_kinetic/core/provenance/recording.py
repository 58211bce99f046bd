"""Writing a job's provenance when it is submitted."""

from __future__ import annotations

import inspect
import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from airflow_provider_kinetic.core.aio import threads
from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.config.data import Data, path_in_word
from airflow_provider_kinetic.core.payload.build import Payload
from airflow_provider_kinetic.core.payload.call.packing import Call, CommandCall
from airflow_provider_kinetic.core.payload.inputs import staging
from airflow_provider_kinetic.core.provenance import arguments, documents, git, producers
from airflow_provider_kinetic.core.provenance.arguments import Leaf, Mask
from airflow_provider_kinetic.core.provenance.documents import (
    Code,
    InputSource,
    Provenance,
    ShardSet,
)
from airflow_provider_kinetic.runtime.contract import secrets
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.process.masking import MASK, Masker, mask_urls
from airflow_provider_kinetic.runtime.stores import Stores, is_bucket_uri
from airflow_provider_kinetic.runtime.user.shards import Shards

# So many plain paths are looked up, as an argument may list a data set's every file.
_MOST_PATHS = 100


def begin(payload: Payload, files: JobFiles, stores: Stores) -> Callable[[Submission], None]:
    """Start to ask git about a payload. Return the function that stores its provenance."""
    sent = payload.selection.sent.values()
    asking = threads("kinetic-git").submit(git.state, payload.sources.bundle, sent)

    def save(submission: Submission) -> None:
        launch, mask = submission.launch, _masker(payload)
        call = _masked_call(payload, mask)
        texts, leaves = _arguments(payload, mask)
        commit, changed = asking.result()
        code = Code(
            source_digest=launch.source_digest,
            bundle_version=call.bundle_version,
            commit=commit,
            changed=changed,
            unsent={name: mask(text) for name, text in _unsent(payload).items()},
        )
        provenance = replace(
            Provenance.of_record(submission.record),
            image=submission.image if launch.has_container else None,
            python=launch.python,
            function=None if isinstance(call, CommandCall) else _name_of(call.function),
            command=arguments.as_text(getattr(call, "words", ()), mask),
            arguments=texts,
            call_digest=launch.call_digest,
            code=code,
            earlier_code=_earlier_code(files, code) if submission.record.attempt > 1 else [],
            inputs=_inputs(payload, leaves, launch.output_uri, files, stores, mask),
        )
        documents.write(files, provenance)

    return save


def of_cache_hit(payload: Payload, record: JobRecord) -> Provenance:
    """Return a hit's provenance. Its arguments may name other paths than its origin's did."""
    texts, _ = _arguments(payload, _masker(payload))
    return replace(Provenance.of_record(record), arguments=texts)


def _masked_call(payload: Payload, mask: Mask) -> Call:
    call = payload.request.call
    if isinstance(call, CommandCall):
        return replace(call, words=arguments.masked_words(call.words, mask))
    return call


def _arguments(payload: Payload, mask: Mask) -> tuple[dict[str, str], list[Leaf]]:
    """Return the masked texts of the arguments' leaves, and the leaves themselves."""
    texts: dict[str, str] = {}
    leaves: list[Leaf] = []
    # A command is masked first, as a part of a word may become a name.
    for name, value in arguments.named(_masked_call(payload, mask), with_defaults=True).items():
        found = arguments.flatten(name, value, payload.packed.context.fetched)
        texts |= arguments.describe(name, found, mask)
        leaves += found
    return texts, leaves


def _name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _unsent(payload: Payload) -> dict[str, str]:
    """Return the code that only the pickled call has, by a file's name."""
    call, modules = payload.request.call, payload.packed.context.modules
    if isinstance(call, CommandCall) or call.dag_zip:
        return {}
    if payload.request.identity.owner.get("script") == "interactive":
        with suppress(OSError, TypeError):
            return {"interactive.py": inspect.getsource(call.function)}
    own = filter(None, (modules.main, modules.get(getattr(call.function, "__module__", ""))))
    texts = {payload.sources.relative(each.source.filename): each.source.text for each in own}
    sent = payload.selection.sent
    return {name: text for name, text in texts.items() if name and text and name not in sent}


def _earlier_code(files: JobFiles, code: Code) -> list[Code]:
    """Return the other code with which earlier tries may have made the job's commits."""
    with suppress(UnreadableDocument):
        if (before := documents.read(files)) and before.code and files.has_commits():
            codes = (*before.earlier_code, before.code)
            return [each for each in codes if each.source_digest != code.source_digest]
    return []


def _masker(payload: Payload) -> Mask:
    """Return a function that hides the secrets which the worker keeps out of the stored call."""
    stored = payload.stored_call
    variables = secrets.secrets_among((os.environ | payload.request.conn.env).items())
    sure = [*payload.known_secrets(), *(stored.variables[name] for name in stored.masked)]
    sure += [each[1] for each in (*payload.packed.secrets, *variables) if secrets.is_secret(*each)]
    sure = [value for value in sure if not arguments.is_setting(value)]
    doubtful = {value for value in stored.variables.values() if not arguments.is_setting(value)}
    hide_sure = Masker(sure)
    words = "|".join(map(re.escape, sorted(doubtful, key=len, reverse=True)))

    def mask(text: str) -> str:
        # With text_key="text", the path /corpus/text/ stays as it is.
        is_suspect = doubtful and (text in doubtful or secrets.SENSITIVE_NAME.search(text))
        text = hide_sure(text)
        if is_suspect:
            text = re.sub(rf"(?<![\w-])(?:{words})(?![\w-])", MASK, text)
        return mask_urls(text) if "://" in text else text

    return mask


def _inputs(
    payload: Payload,
    leaves: list[Leaf],
    output_uri: str,
    files: JobFiles,
    stores: Stores,
    mask: Mask,
) -> list[InputSource]:
    """Return each ``Data`` and ``Shards``, and each plain path or URI with another job's files."""
    request, bundle = payload.request, (payload.sources.root, payload.sources.bundle)
    others = [*(request.options.volumes or {}).items(), *payload.variables.values.items()]
    names: dict[str, list[str]] = defaultdict(list)
    is_data: dict[str, bool] = {}
    unnamed = [("", each) for each in (*payload.packed.inputs, payload.packed.shards)]
    of_shards = None
    for name, value in (*leaves, *others, *unnamed):
        text = arguments.path_in(value.source if isinstance(value, Data | Shards) else value) or ""
        if isinstance(value, Data | Shards) and (text := text.removeprefix("file://")):
            path = request.call.base_dir.absolute() / os.path.expanduser(text)  # noqa: PTH111
            text = text if "://" in text else os.path.normpath(path)
            is_data[text] = True
        elif len(names) < _MOST_PATHS and (text := path_in_word(text)) != output_uri:
            is_path = request.capabilities.shares_worker_files and text.startswith("/")
            if is_bucket_uri(text) or (is_path and os.path.exists(text)):  # noqa: PTH110
                is_data.setdefault(text, False)
        if isinstance(value, Shards):
            of_shards = text
        if name and (text in is_data or isinstance(value, Shards)):
            names[text].append(mask(name))
    shards, of_list = None, []
    if plan := payload.shards:
        shards = ShardSet(pattern=mask(plan.pattern), count=plan.count, listing=plan.listing)
        of_list = [] if plan.uri else [InputSource(source="a list", names=names[""], shards=shards)]
    return of_list + [
        InputSource(
            source=mask(staging.source_name(place, bundle)),
            names=names[place],
            made_by=makers,
            shards=shards if place == of_shards else None,
        )
        for place, ids in producers.find(is_data, files.store, stores, payload.makers).items()
        if (makers := [each for each in ids if each != files.job_id]) or is_data[place]
    ]
