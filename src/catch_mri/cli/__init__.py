"""The `catch` command: parse, call, print. Commands import heavy libraries only once they run."""

__lazy_modules__ = ["torch"]

import logging
import re
import sys

import torch
import typer

from catch_mri.cli import (
    cohort,
    compare,
    demo,
    info,
    inpaint,
    masks,
    neurolit,
    person,
    regions,
    score,
    study,
    train,
)
from catch_mri.cli.messages import print_error
from catch_mri.cli.options import Version
from catch_mri.cli.process import configure_process
from catch_mri.core.errors import CatchError, ConfigError

# torch raises a plain RuntimeError when the CPU or MPS allocator fails.
OUT_OF_MEMORY_PATTERN = re.compile("out of memory|can't allocate memory")

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # rich would take longer to import than the rest of the help
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.callback()
def catch(version: Version = False) -> None:
    """Replace a masked lesion in a brain MRI with plausible healthy tissue.

    The fill is an estimate for research pipelines. It is not for diagnosis.
    """


app.command()(inpaint.inpaint)
app.command(cls=person.PersonCommand)(person.person)
app.command()(cohort.batch)
app.command(cls=cohort.BidsCommand)(cohort.bids)
app.command()(cohort.review)
app.command()(demo.demo)
app.command()(neurolit.lit)
app.command()(regions.regions)
app.command()(train.train)
app.command()(train.pack)
app.command()(info.info)
app.command()(score.score)
app.command()(compare.compare)
app.command()(masks.masks)
app.command()(study.study)


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 if all was written, 2 for wrong usage, 3 for --fail-on, and 1 for an error."""
    logging.getLogger("nibabel.global").disabled = True  # it logs every header that it repairs
    if arguments is None:  # this is the whole process
        configure_process()
    try:
        app(arguments, prog_name="catch")
    except CatchError as error:
        print_error(str(error))
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        print_error("There is not enough memory for this input. On a GPU, try --device cpu.")
        sys.exit(1)


def _is_out_of_memory(error: Exception) -> bool:
    return (
        isinstance(error, MemoryError)
        or bool(OUT_OF_MEMORY_PATTERN.search(str(error)))
        or isinstance(error, torch.OutOfMemoryError)
    )
