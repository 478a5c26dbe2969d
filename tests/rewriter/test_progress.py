from synthetic import make_model

import onnx_qmoe
from onnx_qmoe.progress import Forecast, Phase


def test_the_time_left_counts_the_phases_to_come():
    states, now = [], [0.0]
    forecast = Forecast(states.append, lambda: now[0])
    forecast.expect([("first", 2), ("left out", 1), ("last", 4)])
    Phase(forecast, "unforeseen")
    now[0] = 100
    first = Phase(forecast, "first", 10)
    now[0] = 105
    first.advance(5)
    now[0] = 110
    Phase(forecast, "last", 10)
    assert [state.seconds_left for state in states] == [None, None, 5 + 25, 20]


def test_quantizing_ends_with_the_validation_still_ahead(out):
    for no_validate in (True, False):
        states = []
        onnx_qmoe.rewrite(make_model(), out, no_validate=no_validate, force=True, progress=states.append)
        assert ([state for state in states if state.phase == "quantizing"][-1].seconds_left > 0) != no_validate
