import pytest
import transformers
from references import stepped

from config.arguments import OptimArguments
from config.defaults import Rates
from optim.schedules import build_schedule, build_scheduler


def shares(steps, warmup_steps=0, decay_steps=None, **settings):
    schedule = build_schedule(
        OptimArguments(**settings), Rates(steps, 1, warmup_steps, decay_steps)
    )
    return [schedule(update) for update in range(1, steps + 1)]


def test_noam_is_the_curve_of_attention_is_all_you_need():
    dim, warmup = 512, 40
    rates = [(dim * warmup) ** -0.5 * s for s in shares(200, schedule="noam", warmup_steps=warmup)]
    assert rates == pytest.approx(
        [dim**-0.5 * min(s**-0.5, s * warmup**-1.5) for s in range(1, 201)]
    )


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_decay_after_the_warm_up_is_that_of_transformers(name):
    expected = stepped(lambda optimizer: transformers.get_scheduler(name, optimizer, 4, 20), 20)
    assert shares(20, schedule=name, warmup_steps=4) == pytest.approx(
        [0.25, 0.5, 0.75, 1, *expected[4:]]
    )


def test_the_sixth_of_ten_linear_updates_has_half_the_rate():
    assert shares(10, schedule="linear")[5] == 0.5


def test_wsd_holds_then_decays_towards_its_floor():
    found = shares(10, schedule="wsd", warmup_steps=2, decay_steps=4, min_lr_ratio=0.2)
    assert found == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4])


@pytest.mark.parametrize("name", ["noam", "cosine", "linear", "wsd", "constant"])
@pytest.mark.parametrize("steps", [1, 2, 50])
def test_a_schedule_peaks_at_one_and_wastes_no_update(name, steps):
    found = shares(steps, schedule=name, warmup_steps=1, decay_steps=1)
    assert max(found) == 1 and min(found) > 0


def test_a_scheduler_can_start_at_any_step():
    schedule = build_schedule(OptimArguments(schedule="cosine"), Rates(10, 1, 2, None))

    def resumed(optimizer):
        optimizer.param_groups[0]["initial_lr"] = 1.0
        return build_scheduler(optimizer, schedule, done=4)

    assert stepped(resumed, 6) == shares(10, schedule="cosine", warmup_steps=2)[4:]


def test_the_cool_down_takes_noam_to_its_floor():
    bare = shares(100, schedule="noam", warmup_steps=10)
    cooled = shares(100, schedule="noam", warmup_steps=10, decay_steps=20)
    assert cooled == pytest.approx([s * min(1, (100 - n) / 20) for n, s in enumerate(bare)])
