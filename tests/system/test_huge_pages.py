import random

from inference.system.huge_pages import cache_file, file_writer


def test_a_written_file_has_every_byte_in_order(tmp_path):
    path, generator = tmp_path / "data", random.Random(0)
    pieces = [generator.randbytes(size) for size in (5, 0, (2 << 20) - 5, 2 << 20, 1, (5 << 20) + 3)]
    with file_writer(path) as append:
        for piece in pieces:
            append(piece)
            assert path.stat().st_size % (2 << 20) == 0
    cache_file(path)
    assert path.read_bytes() == b"".join(pieces)
