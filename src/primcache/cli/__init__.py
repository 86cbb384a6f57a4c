"""The ``primcache`` command. Commands import torch only when they run, if at all."""

import click

from primcache.cli import check, doctor, report, run


@click.group()
@click.version_option(package_name="primcache")
def main() -> None:
    """Explain oneDNN cache misses, and check primcache on this machine."""


main.add_command(report.report)
main.add_command(run.run)
main.add_command(check.check)
main.add_command(doctor.doctor)
