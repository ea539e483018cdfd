import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from kernelhone.agent.budget import Budget, OutOfBudget
from kernelhone.records.exchange import Usage


@pytest.mark.parametrize("seed", range(5))
def test_calls_in_many_threads_use_the_budgets_up_and_never_overrun_them(seed):
    total = Budget(100, 1)
    tasks = [Budget(60, 1, parent=total) for _ in range(2)]

    def caller(index):
        draw, budget, spent = random.Random(f"{seed} {index}"), tasks[index % 2], 0
        with suppress(OutOfBudget):
            while True:
                with budget.holding(Usage(cost_usd=10)):
                    time.sleep(draw.random() / 1000)
                    budget.spend(Usage(cost_usd=(cost := draw.randint(1, 10))))
                    spent += cost
        return spent

    with ThreadPoolExecutor(16) as pool:
        spent = list(pool.map(caller, range(16)))
    assert 90 < sum(spent) <= 100
    assert max(sum(spent[::2]), sum(spent[1::2])) <= 60


def test_tokens_bound_only_the_unpriced_calls():
    budget = Budget(1, 100)
    budget.spend(Usage(input_tokens=500, cost_usd=0.5))
    budget.spend(Usage(input_tokens=60, cost_usd=None))
    assert budget.affords(Usage(output_tokens=40, cost_usd=None), Usage(output_tokens=900, cost_usd=0.5))
    assert not budget.affords(Usage(output_tokens=41, cost_usd=None))
    assert not budget.affords(Usage(cost_usd=0.51))


def test_no_money_means_no_call_of_unknown_price():
    assert not Budget(0, 100).affords(Usage(output_tokens=1, cost_usd=None))


def test_no_call_begins_after_the_time_is_up():
    with pytest.raises(OutOfBudget, match="--max-time"), Budget(1, 1, 1e-9).holding(Usage()):
        pass
