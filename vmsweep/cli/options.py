"""Flags that several commands share."""

import click

allow_emulation = click.option(
    "--allow-emulation", is_flag=True, help="Run without KVM: slower, and with no promise of isolation."
)
images = click.option(
    "--image", "images", multiple=True, metavar="NAME=OTHER", help="Use another image, or an archive."
)
pass_env = click.option("--pass-env", multiple=True, metavar="NAME", help="Let compose files read this host variable.")
network = click.option("--network", metavar="none|public|HOST,...", help="What sandboxes may reach. Default: none.")
build_network = click.option(
    "--build-network", metavar="none|public|HOST,...", help="What Dockerfile builds may reach. Default: public."
)
