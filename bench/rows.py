"""Times the start of a run on many rows: once to tokenize them, and once from the cache."""

import argparse
import functools
import json
import random
import resource
import tempfile
import time
from pathlib import Path

import workload
from workload import positive

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_rows(path: Path, count: int) -> None:
    generator = random.Random(0)
    letters = [chr(0x4E00 + number) for number in range(2000)]
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            question, answer = ("".join(generator.choices(letters, k=size)) for size in (6, 14))
            row = {"instruction": question, "input": "", "output": answer}
            print(json.dumps(row, ensure_ascii=False), file=file)


def start(data: Path) -> tuple[float, int]:
    """The seconds until there is a plan for the data, and the process's peak bytes."""
    import longtune

    began = time.perf_counter()
    longtune.plan(model_name_or_path=MODEL, dataset_name=data, use_peft=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * workload.KIB
    return time.perf_counter() - began, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=positive, nargs="*", default=[200_000, 2_000_000])
    for count in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "rows.json")
            write_rows(data, count)
            for turn in ("tokenized", "cached"):
                seconds, peak = workload.in_fresh_process(
                    functools.partial(start, data), {"XDG_CACHE_HOME": folder}
                )
                size = sum(path.stat().st_size for path in Path(folder).glob("longtune/tokens/*"))
                print(
                    f"{count:,} rows, {turn}: {seconds:.1f} s, "
                    f"peak {peak / workload.MIB:,.0f} MiB, "
                    f"cache {size / workload.MIB:,.0f} MiB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
