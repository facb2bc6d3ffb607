"""Processing many images, distributed across worker processes."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from kindof.config.migration import dump_format_1
from kindof.config.model_spec import WEIGHTS_FILE
from kindof.errors import KindofError
from kindof.inference.detector import Detector
from kindof.system import distributed
from kindof.system.cache import compute_cache_key
from kindof.system.filesystem import PathLike, compute_file_digest
from kindof.system.progress import log, track_progress

Item = TypeVar("Item")
Result = TypeVar("Result")

ModelLike = PathLike | Detector | Callable[[], Detector]


def load_detector(model: ModelLike) -> Detector:
    """Return the detector for `model`: a `Detector`, a factory, or an argument for `Detector.load`."""
    if callable(model):
        return model()
    return model if isinstance(model, Detector) else Detector.load(model)


def compute_settings_key(detector: Detector, *options: object) -> str:
    """Return a digest of `detector`'s settings and `options`. Raise `KindofError` if workers differ."""
    paths = detector.model_directory / WEIGHTS_FILE, detector.namer_path
    digests = [compute_file_digest(path) for path in paths if path]
    # Outputs that were written with a format 1 model stay resumable after its migration.
    spec_json = dump_format_1(detector.spec) or detector.spec.model_dump_json()
    input_settings = detector.size, detector.tiles, detector.precision
    taxonomy = detector.taxonomy.groups, detector.taxonomy.senses
    if detector.prompt_key:
        options += (detector.prompt_key,)
    if detector.crops:
        options += ("crops", detector.crops)
    key = compute_cache_key(digests, spec_json, input_settings, taxonomy, options)
    worker_keys = distributed.gather_results(lambda: key)
    if ranks := [str(rank) for rank, worker_key in enumerate(worker_keys) if worker_key != worker_keys[0]]:
        raise KindofError(
            f"the workers' models or options differ (rank {', '.join(ranks)} from rank 0);"
            " give every machine the same ones"
        )
    return key


def map_images(
    function: Callable[[Item], Result],
    images: Sequence[Item],
    description: str,
    errors: list[str],
    thread_count: int = 1,
) -> Generator[Result, None, None]:
    """Yield `function(image)` in input order on every worker process, each of which computes one shard.

    If `function` raises `KindofError`, the image is skipped and the message is appended to `errors`.
    """

    def try_function(image: Item) -> Result | KindofError:
        try:
            return function(image)
        except KindofError as error:
            return error

    results = distributed.map_distributed(try_function, images, thread_count)
    for result in track_progress(results, description, len(images)):
        if isinstance(result, KindofError):
            log.warning("Skipped %s", result)
            errors.append(str(result))
        else:
            yield result
