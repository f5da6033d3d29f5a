from sandbox import conda


async def test_a_package_installs_from_inside_an_event_loop(tmp_path):
    """As it must when a benchmark is the first thing run in a new clone."""
    conda.install_into(tmp_path / "prefix", ("tzdata",))
    assert (tmp_path / "prefix/share/zoneinfo/UTC").is_file()
