"""A prices file is read exactly or refused, since a price that is misread can turn a budget off."""

import pytest
from inspect_ai.model import ModelCost

from tests.driver.settings.test_sweep_settings import cells, sweep_from_command
from tests.support.common import TASKS, write
from vmsweep.common.errors import InputError
from vmsweep.driver.operations.operation import RunSweep

PRICES = "# Dollars per million tokens.\na/b: {input: 0.15, output: 010, input_cache_write: 0, input_cache_read: 1e-05}"


def read_prices(text, *flags):
    with sweep_from_command("t", "--model-cost-config", write("prices.yaml", text), *flags) as sweep:
        return RunSweep.of(sweep).prices


def test_prices_are_decimal_numbers():
    cost = ModelCost(input=0.15, output=10, input_cache_write=0, input_cache_read=1e-05)
    assert read_prices(PRICES, "--cost-budget", 5) == {"a/b": cost}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.15", "0,15", "the comma in 0,15 ends the value"),
        ("0.15", "'0,15'", "the input price of a/b is '0,15'"),
        *[("0.15", new, "the input price of a/b is") for new in ("-1", ".nan", "nan", ".inf", "1e999", "no", "$1", "")],
        ("0.15", "0.15, reasoning: 2", "Unknown key 'reasoning'"),
        ("output", "ouput", "Did you mean 'output'"),
        ("output: 010, ", "", "a/b has no output price"),
        ("output", "input", "input is given twice"),
    ],
)
def test_a_price_that_could_be_misread_is_refused_by_line(old, new, message):
    with pytest.raises(InputError, match=f"prices.yaml, line 2: .*{message}"):
        read_prices(PRICES.replace(old, new))


def test_a_budget_refuses_prices_per_token_and_takes_a_free_model():
    with pytest.raises(InputError, match=r"look like dollars per token.* input: 2\.5,"):
        read_prices(PRICES.replace("0.15", "2.5e-06").replace("010", "1e-05"), "--cost-budget", 5)
    assert read_prices(PRICES.replace("0.15", "0").replace("010", "0"), "--cost-budget", 5)["a/b"].output == 0


@pytest.mark.parametrize("in_file", [True, False])
def test_a_budget_names_the_prices_file_that_lacks_a_model_and_the_models_that_it_has(in_file):
    write("prices.yaml", PRICES)
    text = f"tasks: {TASKS}@arithmetic\nmodels: scripted/honest\ncost_budget: 5\n"
    with pytest.raises(InputError, match=r"prices of scripted/honest, and prices\.yaml has only those of a/b\."):
        if in_file:
            cells(text + "model_cost_config: prices.yaml")
        else:
            cells(text, "--model-cost-config", "prices.yaml")
