import dataclasses

import pytest

from shardmill.knn import multiply
from shardmill.machine_code import host_features

NATIVE = [isa for isa in multiply.INSTRUCTION_SETS if isa.needs <= host_features()]


@pytest.mark.parametrize("isa", NATIVE, ids=lambda isa: isa.name)
def test_a_kernel_that_multiplies_wrongly_is_passed_over(isa, monkeypatch):
    broken = dataclasses.replace(isa, name="broken", step=lambda code, sums, left, right: sums)
    monkeypatch.setattr(multiply, "INSTRUCTION_SETS", (broken, isa))
    assert multiply.best_instruction_set() == isa
