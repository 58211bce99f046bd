import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_kinetic.core.config.accelerators import names, parse
from airflow_provider_kinetic.exceptions import ConfigurationError


@pytest.mark.parametrize(
    ("text", "name", "label", "topology", "hosts", "chips"),
    [
        (" CPU ", "cpu", "", "", 1, 0),
        ("gpu:l4", "gpu-l4", "nvidia-l4", "", 1, 1),
        ("a100x4", "gpu-a100x4", "nvidia-tesla-a100", "", 1, 4),
        ("gpu-a100-80gbx8", "gpu-a100-80gbx8", "nvidia-a100-80gb", "", 1, 8),
        ("GPU", "gpu", "", "", 1, 1),
        ("gpux3", "gpux3", "", "", 1, 3),
        ("a10gx4", "gpu-a10gx4", "", "", 1, 4),
        ("v5e-1", "tpu-v5litepod-1", "tpu-v5-lite-podslice", "1x1", 1, 1),
        ("tpu-v5litepod-2x4", "tpu-v5litepod-8", "tpu-v5-lite-podslice", "2x4", 1, 8),
        ("tpu-v6e-8", "tpu-v6e-8", "tpu-v6e-slice", "2x4", 2, 4),
        ("TPU-V6E-16", "tpu-v6e-16", "tpu-v6e-slice", "4x4", 4, 4),
        ("v5p-8", "tpu-v5p-8", "tpu-v5p-slice", "2x2x2", 2, 4),
        ("v4-4x4x12", "tpu-v4-4x4x12", "tpu-v4-podslice", "4x4x12", 48, 4),
        ("tpu7x-4", "tpu-tpu7x-4", "tpu7x", "2x2x1", 1, 4),
    ],
)
def test_name(text, name, label, topology, hosts, chips):
    found = parse(text)
    assert (found.name, found.label, found.topology) == (name, label, topology)
    assert (found.hosts, found.chips_per_host) == (hosts, chips)


def test_spot_suffix():
    assert parse("gpu-l4:spot").spot
    assert not parse("gpu-l4").spot


def test_hosts_settles_a_shape_that_exists_both_ways():
    assert parse("tpu-v6e-8", hosts=1).chips_per_host == 8
    assert parse("tpu-v5litepod-8", hosts=2).chips_per_host == 4
    assert parse("gpu-l4", hosts=3).hosts == 3
    with pytest.raises(ConfigurationError, match=r"has 4 host\(s\), not hosts=2"):
        parse("tpu-v6e-16", hosts=2)


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("tpu-v6e-7", "tpu-v6e-8"),
        ("tpu-v5lightpod-8", "tpu-v5litepod-8"),
        ("gpu-a100x3", "gpu-a100x4"),
        ("gpu-a100-4", "gpu-a100x4"),
        ("nvidia-l4", "gpu-l4"),
        ("tpu-l4", "gpu-l4"),
        ("h100-mega", "gpu-h100-megax8"),
        ("nvidia-l40s", "gpu-l40s"),
        ("cpus", "cpu"),
    ],
)
def test_wrong_name_suggests_the_nearest(wrong, right):
    with pytest.raises(ConfigurationError, match=f"did you mean '{right}'"):
        parse(wrong)


def test_every_listed_name_parses_to_itself():
    assert [parse(name).name for name in names()] == names()


@given(
    st.text() | st.from_regex(r"(tpu-|gpu-)?(v4|v6e|l4)[-x]\d{0,3}(x\d{1,2}){0,3}", fullmatch=True)
)
@pytest.mark.slow
def test_any_text_parses_or_suggests_a_real_name(text):
    try:
        found = parse(text)
    except ConfigurationError as error:
        assert re.search(r"did you mean '(.*)'\?$", str(error))[1] in names()  # noqa: PT017
    else:
        assert parse(found.name).chips_per_host == found.chips_per_host
