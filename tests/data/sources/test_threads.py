import time
from functools import partial

import pytest

from serrate.data.sources.threads import in_order


def test_results_and_errors_come_in_the_order_of_the_jobs():
    def job(number):
        time.sleep(0.002 * (number % 3 == 0))
        if number >= 30:
            raise ValueError(number)
        return number

    results = in_order(partial(job, number) for number in range(40))
    assert [next(results) for _ in range(30)] == list(range(30))
    with pytest.raises(ValueError, match="30"):
        next(results)
