import errno

import pyseccomp
import pytest

from kernelhone.harness.confine import files, probe, syscalls, trial

pytestmark = pytest.mark.skipif(not files.landlock_abi(), reason="this kernel has no Landlock")
EVERYTHING = ["files", "file metadata", "network", "signals", "other processes", "process group"]


def probe_where(calls, error):
    """Probe as if inside a container or on a kernel that answers these calls with an error."""
    outer = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    for call in calls:
        outer.add_rule(pyseccomp.ERRNO(error), call)
    outer.load()
    return probe()


def test_everything_is_in_force_on_every_landlock_version(confined, forked):
    assert forked(probe) == trial.Confinement(EVERYTHING, None)


def test_no_namespace_or_mount_is_needed(forked):
    assert forked(lambda: probe_where(["unshare", "mount", "setns"], errno.EPERM)).in_force == EVERYTHING


@pytest.mark.parametrize("error", [errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM])
def test_without_landlock_the_rest_holds_and_the_remedy_is_given(forked, error):
    landlock_create_ruleset = 444
    found = forked(lambda: probe_where([landlock_create_ruleset], error))
    assert "files" not in found.in_force and {"network", "signals"} <= set(found.in_force)
    assert "Linux 5.13" in found.problem and "--unconfined" in found.problem


def test_without_libseccomp_the_network_is_reported_open(monkeypatch):
    monkeypatch.setattr(syscalls, "seccomp", None)
    found = probe()
    assert "files" in found.in_force and "network" not in found.in_force
    assert "libseccomp2" in found.problem


def test_a_failure_to_confine_is_a_problem(monkeypatch):
    monkeypatch.setattr(trial, "confine", lambda *_, **__: 1 / 0)
    found = probe()
    assert not found.in_force and "fails here" in found.problem
