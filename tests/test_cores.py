import math
import os
import subprocess
import sys

import pytest

from serrate.cores import quota_in_cores

V1 = "4:memory:/pod\n3:cpu,cpuacct:/pod/box\n0::/\n"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "150000 100000"}, 2),
        ("0::/\n", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/box\n", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        ("0::/as/the/host/names/it\n", {"cpu.max": "400000 100000"}, 4),
        (V1, v1("cpu,cpuacct/pod/box", 300000), 3),
        (V1, v1("cpu,cpuacct", -1), math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_a_group_and_those_above_it(tmp_path, groups, files, cores):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}".strip() + "\n")
    assert quota_in_cores(tmp_path) == cores


UNDER_A_QUOTA = """
import serrate.cores
serrate.cores.quota_in_cores = lambda: 1
{first}
import pyarrow, torch
print(torch.get_num_threads(), pyarrow.cpu_count())
"""


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs more cores than the quota")
@pytest.mark.parametrize(
    ("first", "expected"),
    [("serrate.cores.follow_quota()", "1 1"), ("import serrate.kernels.cpu.launcher", "1 ")],
)
def test_threads_follow_the_quota(first, expected):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    line = [sys.executable, "-c", UNDER_A_QUOTA.format(first=first)]
    assert subprocess.check_output(line, env=environment, text=True).startswith(expected)
