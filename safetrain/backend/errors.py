"""What an error of torch, CUDA, NCCL, Gloo or the operating system means.

Messages hold paths and transcripts, so an error is judged by its type, its error number and the state of the GPU.
Where torch gives only a RuntimeError, the words with which torch itself begins the message decide.
"""

import enum
import errno
import re
import sys
import traceback


class Kind(enum.Enum):
    DEAD_CONTEXT = enum.auto()  # Every later CUDA call in this process fails too.
    OUT_OF_MEMORY = enum.auto()
    EXHAUSTED = enum.auto()  # There are no more files, threads or processes to be had.
    GPU_BUSY = enum.auto()  # Another process has the GPU to itself.
    GPU_CALL = enum.auto()  # One call has failed, and the GPU still works.
    PEER = enum.auto()  # Another rank has gone, or does not answer.
    NETWORK = enum.auto()  # NCCL has failed on this rank.
    SHARED_MEMORY = enum.auto()
    LOADER_WORKER = enum.auto()
    OTHER = enum.auto()


# These match the beginnings of torch's messages. The first that matches decides.
_OPENINGS = {
    Kind.OUT_OF_MEMORY: re.compile(
        r"CUDA( (driver )?error:)? out of memory|(CUDA|cuDNN|cuFFT) error: \w+_ALLOC(ATION)?_FAILED|std::bad_alloc"
        r"|(\[enforce fail at alloc_cpu\.cpp:\d+\][^:]*)?DefaultCPUAllocator: (can't allocate|not enough) memory"
        r"|unable to mmap \d+ bytes from file <filename not specified>"
    ),
    Kind.EXHAUSTED: re.compile(
        r"can't start new thread|Too many open files\. Communication|received 0 items of ancdata"
        r"|unable to open shared memory object <\S+> in [\w-]+ mode: Too many open files"
    ),
    Kind.SHARED_MEMORY: re.compile(r"unable to [\w ()]+ </torch_\d|DataLoader worker \(pid \d+\) .* signal: Bus error"),
    Kind.LOADER_WORKER: re.compile(r"DataLoader worker \(pid|DataLoader timed out|Pin memory thread exited"),
    Kind.PEER: re.compile(
        r"(Gloo connectFullMesh failed with )?\[\S*gloo/\S+\] .*"
        r"(closed by peer|reset by peer|Timed out|Broken pipe|Socket closed|Read error|Read timeout)"
        r"|Application timeout caused pair closure|NCCL communicator was aborted"
    ),
    Kind.NETWORK: re.compile(r"NCCL [eE]rror"),
    Kind.GPU_BUSY: re.compile(r"CUDA error: (all )?CUDA-capable device"),
    Kind.GPU_CALL: re.compile(r"(CUDA|CUDA driver|cuDNN|cuFFT) error"),
}
# This is used only where there is no GPU to probe, as when the very first allocation on it has failed.
_FATAL_OPENING = re.compile(
    r"CUDA error: (an illegal|device-side assert|misaligned address|unspecified launch failure|uncorrectable"
    r"|the launch timed out|hardware stack error|invalid program counter|unknown error)"
    r"|(CUDA|cuDNN) error: \w+_EXECUTION_FAILED|\s*Some bad things happened"
)
_NCCL_LOST_PEER = re.compile(
    r"ncclRemoteError|remote (peer|process)|(Watchdog caught|Caught) collective operation timeout"
)
_TIMED_OUT = re.compile(r"[Tt]imed out|operation timeout")
_CUDA_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation

# torch raises a loader worker's or TorchScript's error again, with the real message after a traceback.
_RERAISED = re.compile(
    r"Caught \w+ in (DataLoader worker|pin memory|replica)|The following operation failed in the Torch"
)
_REAL_MESSAGE = re.compile(r"^[\w.]+Error: ", re.MULTILINE)
# These begin text that follows a message and says nothing of the error. lhotse's "extra info" holds whole manifests.
_FOOTER = re.compile(
    r"Search for `cudaError|CUDA kernel errors might be|For debugging consider passing|Compile with `TORCH_USE_CUDA"
    r"|If reserved (but unallocated )?memory is|Exception raised from |frame #\d+: |\[extra info\]"
)

_STORAGE_ERRNOS = {
    errno.EIO,
    errno.ESTALE,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOSPC,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETUNREACH,
}
# lhotse keeps only the text of each audio backend's error.
_LHOTSE_ERRNO = re.compile(r"^Exception #\d+ \(<[^>]*>\): <class '\w+'>: \[Errno (\d+)\]", re.MULTILINE)


def kind_of(error: BaseException) -> Kind:
    """Return what `error` means, by it and the errors that led to it. On a GPU, this waits for the work under way."""
    if dead_context(error) is not None:
        return Kind.DEAD_CONTEXT
    kinds = [_kind_of_link(link) for link in chain(error)]
    if Kind.SHARED_MEMORY in kinds:  # torch reports the worker's death on top of its cause.
        return Kind.SHARED_MEMORY
    return next((kind for kind in kinds if kind is not Kind.OTHER), Kind.OTHER)


def dead_context(error: BaseException) -> BaseException | None:
    """If the CUDA context is dead after `error`, return the error that shows it."""
    if is_hardware_error(error):  # Even if the next call works, the GPU's memory is not to be trusted.
        return error
    if "torch" in sys.modules:
        from safetrain.backend import devices

        if devices.gpus_in_use():
            return devices.probe()
    return next((link for link in chain(error) if is_fatal_on_the_gpu(link)), None)


def _kind_of_link(error: BaseException) -> Kind:
    """Return what one error of a chain means by itself."""
    name = type(error).__name__
    if isinstance(error, MemoryError) or name == "OutOfMemoryError" or errno.ENOMEM in _error_numbers(error):
        return Kind.OUT_OF_MEMORY
    if name == "AcceleratorError" and getattr(error, "error_code", None) == _CUDA_OUT_OF_MEMORY:
        return Kind.OUT_OF_MEMORY
    if _error_numbers(error) & {errno.EMFILE, errno.ENFILE} or _is_refused_fork(error):
        return Kind.EXHAUSTED
    if isinstance(error, (EOFError, OSError)) and _is_from_fetching_a_tensor(error):
        return Kind.LOADER_WORKER
    if name in ("DistNetworkError", "DistStoreError"):
        return Kind.PEER
    message = _torch_message(error)
    by_type = {"DistBackendError": Kind.NETWORK, "AcceleratorError": Kind.GPU_CALL}.get(name, Kind.OTHER)
    kind = next((kind for kind, opening in _OPENINGS.items() if opening.match(message)), by_type)
    return Kind.PEER if kind is Kind.NETWORK and _NCCL_LOST_PEER.search(message) else kind


def _is_refused_fork(error: BaseException) -> bool:
    """Whether the system has refused a new process to multiprocessing or to subprocess."""
    if not isinstance(error, BlockingIOError):
        return False
    frames = traceback.extract_tb(error.__traceback__)
    return bool(frames) and frames[-1].name in ("_launch", "_execute_child")


def _is_from_fetching_a_tensor(error: BaseException) -> bool:
    """A loader worker hands its tensors over through a socket, unless it has died or has no file left to open."""
    return any(frame.f_code.co_name == "rebuild_storage_fd" for frame, _ in traceback.walk_tb(error.__traceback__))


def names_the_gpu(message: str) -> bool:
    """Whether the memory that an error says has run out is the GPU's."""
    return bool(re.search("CUDA|cuDNN|cuFFT", message))


def is_hardware_error(error: BaseException) -> bool:
    """Whether the GPU itself has reported a defect."""
    return any(_torch_message(link).startswith("CUDA error: uncorrectable") for link in chain(error))


def _torch_message(error: BaseException) -> str:
    """Return the message that torch first gave the error. It is empty for a type that torch does not raise."""
    if not isinstance(error, RuntimeError):
        return ""
    message = str(error)
    if not _RERAISED.match(message):
        return message
    last_traceback = message.rpartition("Traceback")[2]
    return _REAL_MESSAGE.split(last_traceback, 1)[-1]


def _error_numbers(error: BaseException) -> set[int | None]:
    if type(error).__name__ == "AudioLoadingError":
        return set(map(int, _LHOTSE_ERRNO.findall(str(error))))
    return {error.errno} if isinstance(error, OSError) else set()


def is_storage_error(error: BaseException) -> bool:
    """Whether the disk or the network failed, which says nothing of the file that was being read."""
    return any(
        isinstance(link, (TimeoutError, ConnectionError)) or _error_numbers(link) & _STORAGE_ERRNOS
        for link in chain(error)
    )


def is_read_error(error: BaseException) -> bool:
    """Whether a file could not be opened or read, as opposed to holding something wrong."""
    return is_storage_error(error) or any(_error_numbers(link) - {None} for link in chain(error))


def is_timeout(error: BaseException) -> bool:
    """Whether this rank gave up waiting for the others, as opposed to losing its connection to them."""
    lost = (link for link in chain(error) if _kind_of_link(link) is Kind.PEER)
    return any(_TIMED_OUT.search(str(link)) for link in lost)


def watchdog_error(last_words: list[str]) -> RuntimeError | None:
    """If these are the last lines of a process that NCCL's watchdog aborted, return the error that it had met."""
    uncaught = "\n".join(last_words).partition("what():")[2]
    said = uncaught.partition("watchdog thread terminated with exception:")[2]
    if not said:
        return None
    if said.strip().startswith("CUDA error"):
        return RuntimeError(said.strip().splitlines()[0])
    return RuntimeError(f"NCCL error:{said}")


def is_fatal_on_the_gpu(error: BaseException) -> bool:
    """Whether the error's words alone say that the CUDA context is dead."""
    return bool(_FATAL_OPENING.match(_torch_message(error)))


def without_footer(message: str) -> str:
    """Return the message without the general advice and the dumps that torch and lhotse append."""
    return _FOOTER.split(message, 1)[0]


def chain(error: BaseException | None) -> list[BaseException]:
    """Return `error`, and then the errors that led to it."""
    links: list[BaseException] = []
    while error is not None and error not in links:
        links.append(error)
        error = error.__cause__ or error.__context__
    return links
