"""However a job is interrupted, it restores and leaves what an uninterrupted run would have.

The oracle is one plain directory, in which the same program runs once with nothing in its way.
"""

import itertools
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from airflow_provider_kinetic.core.monitor import last_commit
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores import Stores
from tests.hosts import Host, Killed, MortalStore
from tests.jobs import new_record

pytestmark = pytest.mark.slow

NAMES = ["model", "shard-0", "shard-1", "ckpt/a", "ckpt/deep/b", "latest"]


class Action(NamedTuple):
    verb: str
    name: str
    hosts: set
    text: str = ""
    mode: int = 0o644


def new_program(chance, length, commit_steps, hosts, writers):
    """Return each step's actions.

    Between two commits a name has one writer, as nothing else orders the writes of two hosts.
    """
    steps, has_written = [], {name: set() for name in NAMES}
    for number in range(1, length + 1):
        if number == 1 or number - 1 in commit_steps:
            writer = {name: chance.choice(writers) for name in ["step", *NAMES]}
        actions = [Action("write", "step", {writer["step"]}, str(number))]
        names = chance.sample(NAMES, chance.randint(0, 4))
        if chance.random() < 0.15:
            names = [name for name in names if "/" not in name]
            actions.append(Action("remove tree", "ckpt", set(range(hosts))))
            has_written |= {name: set() for name in NAMES if "/" in name}
        for name in names:
            host, others = writer[name], set(range(hosts)) - has_written[name]
            some_others = {other for other in others if chance.random() < 0.5}
            verb = chance.choice(["write", "write", "write", "delete", "delete a copy"])
            if verb == "delete":
                actions.append(Action(verb, name, has_written[name] | some_others))
                has_written[name] = set()
            elif verb == "delete a copy":  # Only a restart gives these hosts anything to delete.
                actions.append(Action(verb, name, some_others))
            elif name == "latest":
                actions.append(Action("link", name, {host}, chance.choice(["model", "ckpt"])))
                has_written[name].add(host)
            else:  # Few texts, so that a file often returns to content that an older commit had.
                mode = chance.choice([0o644, 0o600, 0o755])
                actions.append(Action(verb, name, {host}, chance.choice("xyz"), mode))
                has_written[name].add(host)
        if chance.random() < 0.2:
            actions.append(Action("make folder", f"empty-{number}", {chance.choice(writers)}))
        steps.append(actions)
    return steps


def carry_out(action, folder, step):
    path = folder / action.name
    if action.verb == "write":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(action.text)
        path.chmod(action.mode)
        os.utime(path, (step, step))
    elif action.verb == "link":
        path.unlink(missing_ok=True)
        path.symlink_to(action.text)
        os.utime(path, (step, step), follow_symlinks=False)
    elif action.verb == "make folder":
        path.mkdir(exist_ok=True)
    elif action.verb == "remove tree":
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def exactly(folder):
    def describe(path):
        if path.is_symlink():
            return "link", str(path.readlink())
        if path.is_dir():
            return "folder"
        return path.read_text(), path.stat().st_mode, path.stat().st_mtime

    found = (Path(top, name) for top, folders, files in os.walk(folder) for name in folders + files)
    return {str(path.relative_to(folder)): describe(path) for path in found}


def as_downloaded(folder):
    walk = os.walk(folder, followlinks=True)
    found = (Path(top, name) for top, folders, files in walk for name in folders + files)
    there = (path for path in found if path.exists())
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in there}


def run_uninterrupted(program, folder):
    """Return the folder as it was after each step, and as it was left."""
    folder.mkdir()
    states = [exactly(folder)]
    for step, actions in enumerate(program, 1):
        for action in actions:
            if action.verb != "delete a copy":
                carry_out(action, folder, step)
        states.append(exactly(folder))
    return states, as_downloaded(folder)


def live(host, program, first_step, commits, fails_at, committed):
    """Run one host's share, yielding wherever another host may overtake it."""
    for step, actions in list(enumerate(program, 1))[first_step:]:
        for action in actions:
            if host.folder.host in action.hosts:
                carry_out(action, host.path, step)
        yield
        if step == fails_at:
            host.write(debris="of a failed attempt").fail()
            return
        if step in commits:
            host.commit(all_hosts=commits[step] == "all")
            committed.append(step)
    yield
    host.succeed()


@pytest.mark.parametrize("seed", range(150))
def test_restores_and_outputs_are_those_of_an_uninterrupted_run(tmp_path, seed):
    chance = random.Random(seed)
    count = chance.randint(1, 4)
    leader = chance.randrange(count) if chance.random() < 0.25 else None
    length, writers = chance.randint(1, 6), range(count) if leader is None else [leader]
    commit_steps = [step for step in range(1, length + 1) if chance.random() < 0.8]
    program = new_program(chance, length, commit_steps, count, writers)
    states, expected = run_uninterrupted(program, tmp_path / "oracle")

    store = Stores().open(str(tmp_path / "store"))
    files = JobFiles(store, "job-1")
    outputs = Stores().open(chance.choice([files.default_output_uri, str(tmp_path / "shared")]))
    outputs.write("by hand", b"not the provider's")
    attempts, safe_step = chance.randint(1, 5), 0
    for attempt in range(1, attempts + 1):
        is_last = attempt == attempts
        lives = itertools.count() if is_last else iter(range(chance.randrange(25 * count)))
        mortal = {"store": MortalStore(store, lives), "outputs": MortalStore(outputs, lives)}
        hosts = [
            Host(path=tmp_path / f"{attempt}-{n}", attempt=attempt, host=n, hosts=count, **mortal)
            for n in range(count)
        ]
        committed = [[] for _ in hosts]
        with suppress(Killed):
            for host in hosts:
                host.restore()
            step_file = hosts[0].path / "step"
            step = int(step_file.read_text()) if step_file.exists() else 0
            assert step >= safe_step
            assert [exactly(host.path) for host in hosts] == [states[step]] * count

            running = []
            for n, host in enumerate(hosts):
                commits = dict.fromkeys(commit_steps, "all" if leader is None else "alone")
                commits = commits if leader in (None, n) else {}
                fails_at = 0 if is_last or chance.random() < 0.7 else chance.randint(1, 6)
                running.append(live(host, program, step, commits, fails_at, committed[n]))
            while running:
                if next(turn := chance.choice(running), "ended") == "ended":
                    running.remove(turn)
        needed = committed if leader is None else [committed[leader]]
        safe_step = max(safe_step, min(max(steps, default=0) for steps in needed))
        if not is_last and chance.random() < 0.5:
            last_commit.export(files, new_record(attempt=attempt, hosts=count), outputs, print)

    saved = as_downloaded(outputs.root)
    of_hosts = {name: saved.pop(name) for name in list(saved) if name.startswith("hosts")}
    assert saved == expected | {"by hand": "not the provider's"}
    # Beside them is only what a host wrote under a name that another host wrote later.
    writes = (action for actions in program for action in actions if action.verb == "write")
    written = {(f"hosts/{min(each.hosts)}/{each.name}", each.text) for each in writes}
    assert {(name, text) for name, text in of_hosts.items() if text} <= written
