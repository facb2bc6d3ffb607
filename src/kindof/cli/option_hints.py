"""Error messages for the options of other detectors that have another name in kindof."""

from cyclopts import CycloptsError, UnknownOptionError

from kindof.errors import KindofError

_EQUIVALENT_OPTIONS = {
    **dict.fromkeys(["--conf", "--conf-thres", "--confidence"], "--threshold"),
    **dict.fromkeys(["--imgsz", "--img-size", "--img"], "--size"),
}


def format_usage_error(error: CycloptsError) -> str:
    """Return the message of `error`, which names the command's equivalent of an unknown option."""
    if isinstance(error, UnknownOptionError):
        option = (error.token.keyword or error.token.value).partition("=")[0]
        equivalent = _EQUIVALENT_OPTIONS.get(option)
        if equivalent and any(equivalent in argument.names for argument in error.argument_collection):
            return f"Unknown option: {option}. Use {equivalent}."
    return f"{KindofError(str(error))} See --help."
