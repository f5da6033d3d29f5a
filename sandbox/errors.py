"""The one error that the command line prints without a traceback."""


class SandboxError(Exception):
    """The sandbox could not be installed, started or reached."""
