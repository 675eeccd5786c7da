"""A build worker's loop. It imports no more than its backend needs, to start quickly."""

import contextlib
import json
import os
import traceback
from collections.abc import Callable

from aiogpu._backends.artifacts import Target
from aiogpu._backends.registry import descriptor_of
from aiogpu._building.message import GREETING, Message, reader, receive, send
from aiogpu._building.records import pack_error, unpack_target
from aiogpu._errors import BuildError, Error

_BEGUN = Message({}).encode()


def serve(requests: int, replies: int) -> None:
    """Answers each request twice: when it is taken up, and with the result."""
    read, tasks = reader(requests), None
    # Only the parent's death breaks the pipes.
    with contextlib.suppress(EOFError, BrokenPipeError):
        send(replies, GREETING)
        while True:
            request = receive(read)
            with contextlib.suppress(OSError):
                os.ftruncate(2, 0)  # what a crash shows is of this request alone
            send(replies, _BEGUN)
            _leave_deleted_folder()
            if "PATH" in request.fields:
                os.environ["PATH"] = request.fields["PATH"]
            try:
                if tasks is None:
                    tasks, reply = _open(unpack_target(request.fields["target"])), Message({})
                elif request.fields["do"] == "python":
                    reply = _translate(request)
                else:
                    task: Callable[[Message], Message] = getattr(tasks, request.fields["do"])
                    reply = task(request)
            except Error as error:
                reply = pack_error(error)
            except Exception as error:
                message = f"the build worker failed: {type(error).__name__}: {error}"
                reply = pack_error(BuildError(message, traceback.format_exc()))
            send(replies, reply.encode())


def _translate(message: Message) -> Message:
    from aiogpu._languages.python import translation
    from aiogpu._languages.python.request import unpack_request

    request = unpack_request(json.loads(message.blobs[0]))
    if message.fields["wanted"] == "type":
        return Message({"type": translation.result_type(request)})
    return Message(vars(translation.translate(request)))


def _leave_deleted_folder() -> None:
    """A worker outlives the working directory that it began in, and compilers ask for theirs."""
    try:
        os.getcwd()
    except OSError:
        os.chdir(os.environ["TMPDIR"])


def _open(target: Target) -> object:
    language = descriptor_of(target.backend).toolchain.driver_language
    if language == "cuda":
        from aiogpu._building.cuda_tasks import CudaTasks

        return CudaTasks(target)
    if language == "opencl":
        from aiogpu._building.opencl_tasks import OpenCLTasks

        return OpenCLTasks(target)
    from aiogpu._building.vulkan_tasks import VulkanTasks

    return VulkanTasks(target)
