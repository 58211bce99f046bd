"""Names that the first release left in databases, stores, clusters, images and users' programs.

That release's own code wrote the fixture. Store keys are pinned by the stores beside it, and
Kubernetes labels by tpu-v6e-16.yaml.
"""

import dataclasses
import inspect
import json
import pickle
import pkgutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic import links, operators
from airflow_provider_kinetic.airflow_support.job_pointer import POINTER_KEY, JobPointer
from airflow_provider_kinetic.cli.definition import get_commands
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.gcp.provision import plan
from airflow_provider_kinetic.core.images.builds import BuildLease
from airflow_provider_kinetic.core.images.recipe import Recipe
from airflow_provider_kinetic.execution.identity import identity, save_slot
from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.protocol import Cursor
from airflow_provider_kinetic.runtime.install import environments
from airflow_provider_kinetic.runtime.install.image_build import ImageContents

STORED = json.loads((Path(__file__).parents[1] / "fixtures/format-1/names.json").read_text())
DOCUMENTS = {
    "JobRecord": protocol.JobRecord,
    "Result": protocol.Result,
    "Failure": protocol.Failure,
    "Activity": protocol.Activity,
    "Points": protocol.Points,
    "Sighting": protocol.SchedulingStatus,
    "Ending": protocol.FinalSummary,
    "Turn": BuildLease,
    "Cursor": Cursor,
    "Pointer": JobPointer,
    "Site": Site,
}


@pytest.mark.parametrize(("classpath", "arguments"), STORED["triggers"])
def test_deferred_trigger_loads_and_is_stored_again_as_it_was(classpath, arguments):
    trigger = pkgutil.resolve_name(classpath)(**arguments)
    assert trigger.serialize() == (classpath, arguments)


def test_trigger_for_a_duplicate_call_loads_by_its_first_name():
    arguments = {"key": "0f3a", "site": {"version": 1}, "deadline": 5.0, "worker_seconds": 2.0}
    trigger = pkgutil.resolve_name("airflow_provider_kinetic.triggers.twin.TwinTrigger")
    classpath, stored = trigger(**arguments).serialize()
    assert (pkgutil.resolve_name(classpath), stored) == (trigger, arguments)


def test_operators_keep_their_paths_arguments_and_resume_method():
    for path in STORED["operators"]:
        operator = pkgutil.resolve_name(path)
        assert f"{operator.__module__}.{operator.__name__}" == path
        assert {"context", "event"} <= set(inspect.signature(operator.execute_complete).parameters)
    for name, arguments in STORED["arguments"].items():
        accepted = inspect.signature(getattr(operators, name).__init__).parameters
        assert set(arguments) <= set(accepted)


def test_links_keep_their_paths_and_xcom_keys():
    found = {f"{type(k).__module__}.{type(k).__name__}": k.xcom_key for k in links.LINKS}
    assert found == STORED["links"]


def test_secret_reference_keeps_the_name_under_which_xcom_allows_it():
    stored = STORED["secret_ref_xcom"]["__classname__"]
    assert f"{kinetic.SecretRef.__module__}.SecretRef" == stored


@pytest.mark.slow
def test_stored_names_can_be_imported_first_thing_in_a_new_process():
    paths = [STORED["secret_ref_xcom"]["__classname__"], STORED["triggers"][1][0]]
    for module, _, name in (path.rpartition(".") for path in paths):
        subprocess.run([sys.executable, "-c", f"from {module} import {name}"], check=True)


@pytest.mark.parametrize(("name", "pickled"), STORED["pickled_names"].items())
def test_pickled_result_or_checkpoint_finds_the_public_name(name, pickled):
    assert pickle.loads(pickled.encode()) is getattr(kinetic, name)


def test_public_names_are_all_there():
    for module, names in STORED["public_names"].items():
        for name in names:
            assert pkgutil.resolve_name(f"{module}:{name}").__name__ == name


@pytest.mark.slow
def test_job_pickles_an_object_whose_module_pickle_must_search_for(jobs):
    source = """
        import pickle, scipy.special

        def main():
            return pickle.loads(pickle.dumps(scipy.special.expit))(0).item()
    """
    assert jobs.run(source) == 0.5


def test_commands_keep_their_flags():
    for line, flags in STORED["commands"].items():
        (command,) = get_commands()
        for word in line.split():
            (command,) = (each for each in command.subcommands if each.name == word)
        assert set(flags) <= {flag for argument in command.args for flag in argument.flags}


def test_places_are_described_in_the_same_words():
    for target, place in STORED["places"].items():
        assert Site(target=target, store="", cluster="c", namespace="ml").place == place


def test_documents_keep_their_fields_and_values():
    for name, fields in STORED["fields"].items():
        assert set(fields) <= {field.name for field in dataclasses.fields(DOCUMENTS[name])}
    assert set(STORED["causes"]) <= set(protocol.Cause)
    assert set(STORED["stages"]) <= set(protocol.Stage)


def test_task_instance_keeps_its_slot_job_ids_and_keys():
    state = {}
    context = {
        "ti": SimpleNamespace(
            dag_id="d", task_id="t", run_id="r", map_index=2, max_tries=1, try_number=1
        ),
        "dag_run": SimpleNamespace(start_date=datetime(2026, 1, 2, tzinfo=UTC)),
        "task_state_store": SimpleNamespace(set=state.__setitem__),
    }
    found = identity(context)
    save_slot(found, context)
    assert [found.job_id(), found.job_id(1)] == STORED["job_ids"]
    assert state == {STORED["task_state_key"]: STORED["slot"]}
    assert STORED["xcom_key"] == POINTER_KEY


def test_what_init_made_is_still_known_as_its_own():
    assert plan.is_made_by_init(STORED["init_label"])
    assert STORED["init_description"] == plan.MADE_BY_INIT_TEXT


def test_built_image_keeps_its_tag_and_folders():
    contents = ImageContents(
        python="3.11", requirements=["six"], constraints=[], requirements_origin="x", env={}
    )
    recipe = Recipe("registry.test/team", "python:3.11", contents, {})
    assert recipe.context()["Dockerfile"].decode() == STORED["dockerfile"]
    assert recipe.image == STORED["image"]
    folders = [environments.BUNDLED_PACKAGES, environments.BUNDLED_CLIENT]
    assert list(map(str, folders)) == STORED["image_folders"]
