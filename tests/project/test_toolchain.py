"""The cache of compiled libraries."""

from njt_toolchain import is_intact, publish


def test_a_library_is_intact_only_as_it_was_published(tmp_path):
    built, cached = tmp_path / "built.so", tmp_path / "cached.so"
    built.write_bytes(b"a whole library")
    assert not is_intact(built) and not is_intact(cached)
    assert is_intact(publish(built, cached))
    cached.write_bytes(b"a whole")
    assert not is_intact(cached)
