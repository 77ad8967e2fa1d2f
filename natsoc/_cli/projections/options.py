"""The arguments and options that only the commands about projections take."""

from typing import Annotated

import typer

ProjectionName = Annotated[str, typer.Argument(metavar="NAME", help="The projection's name.")]
BucketName = Annotated[
    str | None, typer.Option(help="The checkpoints' bucket, if it is not the default one.")
]
