import io
import math

import pytest
import torch

from unpause.optim import hold_then_decay, warmup_constant, warmup_cosine, warmup_linear

SCHEDULES = [
    (warmup_constant, (4,), [0.25, 0.5, 0.75, 1, 1, 1]),
    (warmup_constant, (0,), [1, 1, 1]),
    (warmup_linear, (2, 6), [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]),
    (warmup_linear, (0, 2, 0.5), [1, 0.75, 0.5, 0.5]),
    (warmup_linear, (4, 2), [0.25, 0.5, 0.75, 1, 0]),
    (warmup_cosine, (1, 4, 0.2), [1, 1, 0.8, 0.4, 0.2, 0.2, 0.2]),
    (hold_then_decay, (2, 3), [1, 1, 0.75, 0.5, 0.25, 0, 0]),
]


def new_optimizer(lr=1.0):
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr)


def rates(scheduler, count):
    seen = []
    for _ in range(count):
        seen.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize(("schedule", "arguments", "expected"), SCHEDULES)
def test_schedule_gives_these_rates(schedule, arguments, expected):
    assert rates(schedule(new_optimizer(), *arguments), len(expected)) == pytest.approx(expected, abs=1e-12)


def test_cosine_without_warm_up_agrees_with_torch():
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(new_optimizer(0.3), 50, eta_min=0.03)
    assert rates(warmup_cosine(new_optimizer(0.3), 0, 50, 0.1), 51) == pytest.approx(rates(theirs, 51))


@pytest.mark.parametrize(("schedule", "arguments", "expected"), SCHEDULES)
def test_schedule_resumes_from_a_file_read_without_pickled_code(schedule, arguments, expected):
    first, second = schedule(new_optimizer(), *arguments), schedule(new_optimizer(), *arguments)
    rates(first, 2)
    file = io.BytesIO()
    torch.save([first.optimizer.state_dict(), first.state_dict()], file)
    optimizer_state, scheduler_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.optimizer.load_state_dict(optimizer_state)
    second.load_state_dict(scheduler_state)
    assert rates(second, 6) == rates(first, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((1, -1), "total"), ((1, math.inf), "total"), ((0.1, 100), "not a fraction"), ((1, 5, 2), "floor")],
)
def test_senseless_lengths_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        warmup_cosine(new_optimizer(), *arguments)
