from sandbox_core.system.locks import try_lock


def test_a_lock_has_one_holder_until_its_block_ends(tmp_path):
    path = tmp_path / "lock"
    with try_lock(path) as first:
        with try_lock(path) as second:
            assert (first, second) == (True, False)
        with try_lock(path) as after_a_failed_try:
            assert not after_a_failed_try
    with try_lock(path) as afterwards:
        assert afterwards
