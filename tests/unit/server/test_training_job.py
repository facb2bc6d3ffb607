import os
from pathlib import Path

from kindof.server import training_job


def test_job_watches_its_parent_on_another_descriptor_than_standard_input():
    original_stdin = os.dup(0)
    read_end, write_end = os.pipe()
    os.dup2(read_end, 0)
    try:
        descriptor = training_job._detach_standard_input()
        assert os.path.samestat(os.fstat(0), Path(os.devnull).stat())
    finally:
        os.dup2(original_stdin, 0)
    os.write(write_end, b"x")
    assert os.read(descriptor, 1) == b"x"
    for opened in original_stdin, read_end, write_end, descriptor:
        os.close(opened)
