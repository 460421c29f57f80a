"""The commands, and the exit status: 0 done, 2 bad input, 1 anything else."""

import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

import shardmill
from shardmill.cli import (
    cifar,
    datasets,
    demo,
    deploy,
    forget,
    gc,
    icgan,
    init,
    knn,
    run,
    serve,
    similar,
    view,
)
from shardmill.errors import InputError, ShardmillError

app = App(
    name="shardmill",
    help=shardmill.__doc__,
    version=shardmill.__version__,
    help_format="plaintext",  # loading a Markdown parser would be a third of the time of --help
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
for command in (
    run.run,
    serve.serve,
    deploy.deploy,
    init.init,
    demo.demo,
    datasets.inspect,
    view.view,
    similar.similar,
    datasets.diff,
    datasets.verify,
    datasets.export,
    datasets.pin,
    gc.gc,
    forget.forget,
    knn.knn,
    icgan.app,
    cifar.cifar,
):
    app.command(command)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _run(arguments)
    except CycloptsError:
        sys.exit(2)  # cyclopts has said what is wrong
    except KeyboardInterrupt:
        print(
            "shardmill: stopped. A run's finished parts are kept; run again to go on.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)  # an ordinary exit would wait for the tasks' threads
    except InputError as error:
        _fail(error, 2)
    except Exception as error:
        from_outside = isinstance(error, OSError) or type(error).__module__.startswith("botocore")
        if not (from_outside or isinstance(error, ShardmillError)):
            raise
        _fail(error, 1)


def _run(arguments: Sequence[str] | None) -> None:
    try:
        app(arguments, exit_on_error=False)
    except OSError:
        from shardmill.store.disk import explain_full_disk  # here, to keep --help quick

        with explain_full_disk():
            raise


def _fail(error: Exception, status: int) -> None:
    from shardmill.store.files import redact

    print(f"shardmill: {redact(str(error))}", file=sys.stderr)
    sys.exit(status)
