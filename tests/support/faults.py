"""Running commands under injected faults."""

from random import Random

from support.forked import run_command


def run_successfully(command_line, directory, **options):
    result = run_command(command_line, directory, **options)
    assert (result.exit_code, result.connections) == (0, []), result.output
    return result


def run_expecting_error(command_line, directory, **options):
    result = run_command(command_line, directory, **options)
    assert result.exit_code == 1 and "Traceback" not in result.output, result.output
    return result.output.splitlines()[-1]


def read_files(directory):
    """Map relative paths to bytes, excluding `logs` and `.passes`, which contain timestamps."""
    files = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {str(f): (directory / f).read_bytes() for f in files if f.parts[0] not in ("logs", ".passes")}


def flip_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def choose_kill_points(run_baseline, command_line, count):
    """Return a seeded write index in each of `count` parts of the run, and one in its final writes."""
    random = Random(command_line)
    total = run_baseline(command_line)[1].write_count
    early = [random.randrange(total * n // count, total * (n + 1) // count) for n in range(count)]
    return [*early, total - random.randint(4, 7)]
