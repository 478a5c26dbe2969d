from synthetic import make_model

import onnx_qmoe
from onnx_qmoe.progress import Forecast, Phase


class Run:
    """A forecast on a clock that only the steps move."""

    def __init__(self, *expected):
        self.now, self.states = 0.0, []
        self.forecast = Forecast(self.states.append, lambda: self.now)
        self.forecast.expect(expected)

    def phase(self, name, total, seconds_of_steps):
        """Returns the time left at the start and after each step."""
        self.states.clear()
        phase = Phase(self.forecast, name, total)
        for seconds in seconds_of_steps:
            self.now += seconds
            phase.advance()
        return [state.seconds_left for state in self.states]


def test_the_time_left_counts_the_phases_to_come():
    run = Run(("first", 2), ("left out", 1), ("last", 4))
    assert run.phase("unforeseen", 0, [100]) == [None, None]
    assert run.phase("first", 4, [2, 2, 2, 2]) == [None, None, 4 + 20, 2 + 20, 20]
    assert run.phase("last", 4, []) == [16]


def test_compiling_kernels_is_not_taken_for_the_pace():
    run = Run(("first", 1), ("last", 1))
    assert run.phase("first", 4, [12, 1, 1, 1]) == [None, None, 2 + 4, 1 + 4, 4]
    assert run.phase("last", 4, [12, 2]) == [4, 3, 4]


def test_compiling_may_follow_steps_that_need_no_kernel():
    assert Run().phase("quantizing", 8, [1, 1, 12]) == [None, None, 6, 5]


def test_quantizing_ends_with_the_validation_still_ahead(out):
    for no_validate in (True, False):
        states = []
        onnx_qmoe.rewrite(make_model(), out, no_validate=no_validate, force=True, progress=states.append)
        assert ([state for state in states if state.phase == "quantizing"][-1].seconds_left > 0) != no_validate
