"""The command line: flags in, one call, a table out. JAX is imported only once a command runs."""

import atexit
import contextlib
import functools
import gc
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from jaxgcl.cache import get_cache_directory
from jaxgcl.cli import commands, compare, output, recommend
lazy from jaxgcl.ops.spill import describe_memory_limit

_UNREADABLE_ENTRY = r"Error reading persistent compilation cache entry for '([\w.-]+)'"

app = typer.Typer(
    help="Turn a graph into node embeddings, predictions, similar nodes and recommendations.\n\n"
    "Try `jaxgcl fit` for a demonstration, `jaxgcl fit cora` for a public graph, or "
    "`jaxgcl fit --edges edges.csv --nodes nodes.csv --out DIR` for your own.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (commands.fit, commands.embed, commands.similar, commands.settings):
    app.command()(command)
app.command()(recommend.recommend)
app.command()(compare.compare)


def main() -> None:
    """Run the command line. A failure is one line, and the exit status 1."""
    if "jax" not in sys.modules:  # Or else this is another program's process.
        _start_quickly()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # A console may lack a character.
    handler, log = output.Messages(), logging.getLogger("jaxgcl")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        app(prog_name="jaxgcl")
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        message = " ".join(str(error).splitlines())
        if isinstance(error, MemoryError) and "memory" not in message:
            message = f"The job needs more memory than {describe_memory_limit()}. {message}"
        print("Error:", output.for_the_terminal(message), file=sys.stderr)
        if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            sys.stdout.flush()
            os._exit(1)  # An orderly exit would wait for the processes that wait for this one.
        sys.exit(1)
    finally:
        log.removeHandler(handler)


def _start_quickly() -> None:
    """Keep compiled programs from one command to the next, unless the user has set JAX's cache."""
    gc.set_threshold(100_000)  # Imports and tracing make many objects, and little garbage.
    atexit.register(gc.freeze)  # Or Python would search them all once more as it ends.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(get_cache_directory() / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**28))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.02")
        warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
        warnings.filterwarnings("always", _UNREADABLE_ENTRY)
        warnings.showwarning = functools.partial(_remove_unreadable_entry, warnings.showwarning)


def _remove_unreadable_entry(show_warning: Callable[..., None], *arguments: Any) -> None:
    """Handle a warning. JAX replaces an entry of its cache only once that has been removed."""
    if not (match := re.match(_UNREADABLE_ENTRY, str(arguments[0]))):
        show_warning(*arguments)
        return
    for entry in Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob(f"{match[1]}-*-cache"):
        with contextlib.suppress(OSError):
            entry.unlink()
