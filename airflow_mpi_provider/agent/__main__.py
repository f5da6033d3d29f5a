"""``python -I -S agent.zip PROGRAM ARGUMENT...``: runs ``lead``, ``worker``, ``rank`` or ``rsh``."""

import os
import sys
import zipimport

_PROGRAMS = {
    "lead": ("agent.system.main", "lead"),
    "worker": ("agent.system.main", "worker"),
    "rank": ("agent.system.rank", "main"),
    "rsh": ("agent.system.rsh", "main"),
}


class _Importer(zipimport.zipimporter):
    def get_filename(self, fullname: str) -> str:
        """The inherited method compiles the module to answer this, so each would be compiled twice."""
        path = os.path.join(self.archive, *fullname.split("."))
        return os.path.join(path, "__init__.py") if self.is_package(fullname) else f"{path}.py"


if __name__ == "__main__":
    if sys.argv[1] in ("lead", "worker"):
        import signal

        # As a container's first process, it would lose a SIGTERM that came before its handler is there.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    sys.path_hooks[sys.path_hooks.index(zipimport.zipimporter)] = _Importer
    module, function = _PROGRAMS[sys.argv[1]]
    program = getattr(__import__(module, fromlist=[function]), function)
    os._exit(program(*sys.argv[2:]))
