"""`check_resume` on kernels that do not give the same result twice."""

import pytest

import airflow_provider_kinetic as kinetic

pytestmark = pytest.mark.usefixtures("gpu_jobs")


def train(loads_optimizer):
    import torch

    torch.manual_seed(0)
    weights = torch.randn(64, 32, device="cuda", requires_grad=True)
    rows = torch.randint(64, (2**18,), device="cuda")
    targets = torch.randn(2**18, 32, device="cuda")
    optimizer = torch.optim.SGD([weights], lr=20, momentum=0.9)
    saved, done = kinetic.output_dir() / "state.pt", 0
    if saved.exists():
        done, weights.data, state = torch.load(saved)
        if loads_optimizer:
            optimizer.load_state_dict(state)
    for step in range(done + 1, 21):
        optimizer.zero_grad()
        # The gradient of index_select is added up atomically, in no fixed order.
        loss = (weights.index_select(0, rows) - targets).square().mean()
        loss.backward()
        optimizer.step()
        kinetic.log_metrics(step, loss=loss)
        if (must_stop := kinetic.preempted()) or step == 20:
            torch.save((step, weights.data, optimizer.state_dict()), saved)
            kinetic.commit()
        if must_stop:
            return


@pytest.fixture
def gpu_task():
    pytest.importorskip("torch")
    pytest.importorskip("airflow.sdk")
    return kinetic.run(accelerator="gpu-l4")(train)


def test_noise_of_the_kernels_passes(gpu_task):
    with pytest.warns(UserWarning, match="did not count"):
        kinetic.testing.check_resume(gpu_task, True)


def test_forgotten_optimizer_is_found_in_that_noise(gpu_task):
    with pytest.raises(AssertionError, match=r"loss at step 1[23] is"):
        kinetic.testing.check_resume(gpu_task, False)
