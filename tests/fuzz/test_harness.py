import pytest
from fuzz import faults
from fuzz.harness import REFUSED, WORKED


@pytest.mark.parametrize(
    ("data", "caps", "outcome"),
    [
        (b"refuse", {}, REFUSED),
        (b"ramble", {}, "unclear message"),
        (b"raise", {}, "KeyError"),
        (b"crash", {}, "crash with status -11"),
        (b"spin", {"cpu_seconds": 0.1}, "hang"),
        (b"wait", {"clock_seconds": 0.1}, "hang"),
        (b"swell", {}, "out of memory"),
        (b"swell and refuse", {}, "out of memory"),
    ],
)
def test_the_harness_names_each_fault_and_goes_on(sandbox, data, caps, outcome):
    assert sandbox.run(faults.parse, data, valid=b"", **caps).splitlines()[0] == outcome
    assert sandbox.run(faults.parse, b"fine", valid=b"") == WORKED
