import re

import pytest

from tests import processes


@pytest.mark.parametrize("ranks", [2, 3])
def test_econtrol_on_real_processes(ranks):
    done = processes.succeed("-m", "tests.distributed.econtrol_ranks", ranks=ranks)
    assert done.stdout.count("checked") == ranks


def test_the_hook_on_real_processes():
    assert processes.succeed("-m", "tests.distributed.hook_ranks", ranks=2).stdout.count("ok") == 2


def test_the_example_on_two_ranks():
    out = processes.succeed("-m", "examples.econtrol", ranks=2).stdout
    after, zeros = re.search(r"2 rank\(s\): loss \S+ -> (\S+) with (\d+)%", out).groups()
    assert float(after) < 0.6 and int(zeros) > 40
    assert "sent 19,200 bytes, where whole gradients have 780,000" in out
