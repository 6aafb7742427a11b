"""Judging the report of probes/promises.py."""

# What a file system may lack, so that it fails outside too.
OPTIONAL = {"attribute", "flags"}


def assert_kept(report, as_root=False):
    """Each way out works without a sandbox and fails within one, where everyday work succeeds."""
    assert len(report["inside"]) > 30
    # Root may make an empty one, which loses the bit at its first write.
    allowed = ["set-id file"] if as_root else []
    assert [name for name, outcome in report["inside"].items() if outcome == "ok"] == allowed
    idle = {name: why for name, why in report["outside"].items() if why != "ok"}
    assert idle.keys() <= OPTIONAL, idle
    failed = [name for name, outcome in report["work"].items() if outcome != "ok"]
    assert failed == (["unprivileged"] if as_root else []), report["work"]
    assert report["survivors"] == 0
