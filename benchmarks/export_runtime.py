"""Print the outputs and CPU-seconds of an exported model for each audio or .npz file, without torch or sser_hpc."""

import json
import os
import sys
import time
from importlib.util import find_spec

import numpy as np
import soundfile


def main() -> None:
    assert find_spec("torch") is None, "this environment must not have torch"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(sys.argv[1], options)
    results = []
    for path in sys.argv[2:]:
        inputs = (
            dict(np.load(path)) if path.endswith(".npz") else {"waveform": soundfile.read(path, dtype="float32")[0]}
        )
        start = time.process_time()
        [outputs] = session.run(None, inputs)
        results.append({"outputs": outputs.tolist(), "seconds": time.process_time() - start})
    print(json.dumps(results))


if __name__ == "__main__":
    main()
