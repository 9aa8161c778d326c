"""Makes the logs of other trainers' failed runs, in PyTorch's message formats."""

import math

MIB, GIB = 2**20, 2**30

FORMATS = {
    "cached": "CUDA out of memory. Tried to allocate {request} (GPU 0; {capacity} total capacity; "
    "{allocated} already allocated; {free} free; {unused} cached)",
    "reserved": "CUDA out of memory. Tried to allocate {request} (GPU 0; {capacity} total "
    "capacity; {allocated} already allocated; {free} free; {reserved} reserved in total by "
    "PyTorch)",
    "misspelled": "CUDA out of memory. Tried to allocate {request}. GPU 0 has a total capacty of "
    "{capacity} of which {free} is free. Process 7 has {process} memory in use. Of the allocated "
    "memory {allocated} is allocated by PyTorch, and {unused} is reserved by PyTorch but "
    "unallocated.",
    "current": "CUDA out of memory. Tried to allocate {request}. GPU  has a total capacity of "
    "{capacity} of which {free} is free. Including non-PyTorch memory, this process has {process} "
    "memory in use. Of the allocated memory {allocated} is allocated by PyTorch, with 46.00 MiB "
    "allocated in private pools (e.g., CUDA Graphs), and {unused} is reserved by PyTorch but "
    "unallocated.",
    "asynchronous": "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
    "Currently allocated     : {allocated}\nRequested               : {request}\n"
    "Device limit            : {capacity}\nFree (according to CUDA): {free}",
}

BACKWARD = ("torch/autograd/__init__.py", "backward")
LOSS = ("torch/nn/functional.py", "cross_entropy")
EVALUATION = ("transformers/trainer.py", "evaluation_loop")


def printed(size):
    return f"{size / GIB:.2f} GiB" if size > GIB else f"{size / MIB:.2f} MiB"


def out_of_memory(request, form="current", capacity=44.35 * GIB, unused=200 * MIB, others=0):
    request = math.ceil(request / (2 * MIB)) * 2 * MIB
    free = min(request / 2, GIB)
    process = capacity - free - others
    reserved = process - 500 * MIB
    sizes = {"request": request, "capacity": capacity, "free": free, "process": process}
    sizes |= {"reserved": reserved, "unused": unused, "allocated": reserved - unused}
    texts = {name: printed(size) for name, size in sizes.items()}
    return "torch.OutOfMemoryError: " + FORMATS[form].format(**texts)


def traceback(error, *frames):
    lines = [f'  File "lib/{file}", line 12, in {function}' for file, function in frames]
    return "\n".join(["Traceback (most recent call last):", *lines, error, ""])


def launch(batch=2, length=6000, devices=4, model="meta-llama/Llama-3.1-8B", more=""):
    return (
        f"$ torchrun --nproc_per_node={devices} train.py --model_name_or_path {model} \\\n"
        f"  --per_device_train_batch_size {batch} --max_seq_length {length} {more}\n"
    )


def logits(tokens=12000):
    return tokens * 128256 * 4


def ranked(text, rank):
    return "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines())


def tokenizing(percent):
    return f"Map: {percent:3}%|###   | {percent}00/10000 [30:00<09:00, 3.39 examples/s]\n"


WATCHDOG = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum={}, OpType=ALLREDUCE)\n"
LAUNCHER = traceback("    raise ChildFailedError(\nerrors.ChildFailedError:\n  error_file: <N/A>")
STEP = "{'loss': 1.25, 'epoch': 0.1}\n"
