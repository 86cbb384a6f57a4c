"""The ``primcache`` command. Commands import torch only when they run, if at all."""

import click


@click.group()
@click.version_option(package_name="primcache")
def main() -> None:
    """Explain oneDNN cache misses, and check primcache on this machine."""
