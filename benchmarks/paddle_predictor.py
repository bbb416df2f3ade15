"""Runs a Fluid model in Paddle's predictor for `suites/ragged.py`, in an environment that has Paddle.

Its arguments are the model's folder, an `.npz` file with `ids` and `lengths`, and the number of threads. Each line of
input asks for one run, which is answered by a line with the tags if it says "tags", and else by an empty one.
"""

import sys

import numpy as np
import numpy.random  # Importing it after Paddle 2.6 can fail in zlib.
from paddle import inference


def main(folder: str, batch: str, threads: str) -> None:
    config = inference.Config(folder)
    config.disable_gpu()
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(int(threads))
    predictor = inference.create_predictor(config)
    source = predictor.get_input_handle(predictor.get_input_names()[0])
    result = predictor.get_output_handle(predictor.get_output_names()[0])
    with np.load(batch) as arrays:
        ids, offsets = arrays["ids"], [0, *np.cumsum(arrays["lengths"]).tolist()]
    for request in sys.stdin:
        source.copy_from_cpu(ids)
        source.set_lod([offsets])
        predictor.run()
        tags = result.copy_to_cpu()
        print(*(tags.reshape(-1) if request.strip() == "tags" else ()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
