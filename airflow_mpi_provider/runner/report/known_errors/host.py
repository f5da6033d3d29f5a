"""Errors about what a pod has: its memory, limits, disks and software."""

from airflow_mpi_provider.runner.report.known_errors.advice import ENTRY_POINT, MORE_MEMORY
from airflow_mpi_provider.runner.report.known_errors.matching import KnownError

SHARED_MEMORY = (
    KnownError(
        r"insufficient shared memory|out of shared memory|creating shared memory segment"
        r"|failed to extend /dev/shm/"
        r"|unable to (?:write to|resize|allocate shared memory\(shm\) for) file </torch_",
        "/dev/shm is full",
        "Raise `pod.shm_size`, or use fewer data-loader processes.",
        explains_crash=True,
    ),
)

LIMITS = (
    KnownError(
        r"Too many open files|received 0 items of ancdata",
        "the process has too many open files",
        "Raise the limit with `ulimit -n` in `setup`. A data loader keeps a file open for each tensor that "
        "it passes on, so copy the tensors that the program keeps, or use fewer loader processes.",
    ),
    KnownError(
        r"can't start new thread|pthread_create failed|Thread creation failed",
        "no further thread could be started",
        "The pod may have reached its limit on processes. Set OMP_NUM_THREADS in `env_vars`, and use fewer "
        "data-loader processes.",
        explains_crash=True,
    ),
    KnownError(
        r"unable to mmap \d{1,20} bytes from file .{0,500}Cannot allocate memory",
        "a file or a shared tensor could not be mapped into memory",
        "The process may hold more mappings than the node's vm.max_map_count allows, so copy the tensors "
        "that it keeps from a data loader. A large file may need a node with more memory.",
    ),
)

MEMORY = (
    KnownError(
        r"MemoryError|std::bad_alloc|Cannot allocate memory"
        r"|DefaultCPUAllocator: (?:can't allocate|not enough) memory",
        "memory ran out",
        MORE_MEMORY,
    ),
)

DISKS = (
    KnownError(
        r"No space left on device|Disk quota exceeded",
        "a disk is full",
        "Write large files to a volume from `mounts`, and check that it has room.",
    ),
    KnownError(
        r"\[Errno 30\] Read-only file system",
        "the program wrote to a read-only folder",
        "Write to a volume from `mounts` that is not `read_only`. Point caches there too, with HOME or "
        "XDG_CACHE_HOME in `env_vars`.",
    ),
    KnownError(
        r"Stale file handle",
        "a file on a network volume was removed or replaced while in use",
        "Have only one rank write each file, and keep caches that every rank writes on the pod's own disk.",
    ),
)

SOFTWARE = (
    KnownError(
        r"No module named '?\w{1,200}\.\w",
        "a Python module is missing",
        "Its package was found, and lacks it. For a library, check the version that the image or "
        "`requirements` has. For your own package, check that .gitignore does not leave the module out, and "
        "whether the log's first lines name another copy of the package in the image.",
    ),
    KnownError(
        r"No module named",
        "a Python module is missing",
        "If it is a library's, neither the image nor `requirements` has that library for this Python. Your "
        "own modules are found at the top of `code` and in its `src` folder, unless .gitignore leaves them "
        "out or the command replaces PYTHONPATH. Add any other folder to PYTHONPATH in `env_vars`.",
    ),
    KnownError(
        r"error while loading shared libraries|cannot open shared object file",
        "a shared library is missing",
        f"Install it in the image, or add its folder to LD_LIBRARY_PATH in `env_vars`. {ENTRY_POINT}",
    ),
    KnownError(
        r"[Ee]xec format error",
        "the program was built for another processor",
        "Build the image for the nodes' architecture, or pick nodes with `pod.node_selector`.",
    ),
    KnownError(
        r"(?:ImportError|OSError|symbol lookup error): .{0,500}undefined symbol: "
        r"|version `(?:GLIBC|GLIBCXX|CXXABI)_[\d.]{1,12}' not found",
        "a library was built for another version of one that it needs",
        "Build extensions against the image's own PyTorch and system libraries, and check that "
        "`requirements` does not replace the image's PyTorch.",
    ),
    KnownError(
        r"No working C\+\+ compiler found|Failed to find C compiler",
        "the image has no compiler",
        "`torch.compile` and Triton compile code as the job runs. Install gcc and g++ in the image.",
    ),
)
