import pytest

from myelin.trainer.reporting import meter


@pytest.mark.parametrize(("untimed", "warm_up"), [(0, 0), (1, 10), (3, 12)])
def test_queued_work_counts_for_its_steps_and_pauses_for_none(monkeypatch, untimed, warm_up):
    clock, queued = [0], []
    monkeypatch.setattr(meter.time, "monotonic", lambda: sum(clock))
    timed = meter.Meter(lambda: clock.extend(queued) or queued.clear(), untimed)
    timed.start()
    rates = []
    for durations in ([10], [1, 1, 1, 1]):
        for seconds in durations:
            queued.append(seconds)
            timed.count_step()
        with timed.paused("saving"):
            rates.append(timed.recent_steps_per_s())
            queued.append(100)
    assert rates == [0.1, 1]
    assert [timed.seconds[on] for on in ("warm-up", "training", "saving")] == [
        warm_up,
        14 - warm_up,
        200,
    ]
    assert timed.steps["training"] == 5 - untimed
