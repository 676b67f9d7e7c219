"""Pack a training split, then a test split under the same fit.

    python examples/kfp/pack_splits.py TRAIN TEST                  runs it on this machine
    kfp dsl compile --py examples/kfp/pack_splits.py --function pack_splits --output pipeline.yaml

For a cluster, set FEATPACK_IMAGE to an image that has `featpack[kfp]` installed.
"""

import os
import sys

from kfp import dsl, local

from featpack.pipeline.orchestrators.kubeflow import apply_component, pack_component

IMAGE = os.environ.get("FEATPACK_IMAGE", "featpack:latest")
pack_features, apply_fit = pack_component(IMAGE), apply_component(IMAGE)
COLUMNS = {"id": "id", "label": "label"}


@dsl.pipeline
def pack_splits(train: str, test: str) -> str:
    train_files = dsl.importer(train, dsl.Dataset)
    test_files = dsl.importer(test, dsl.Dataset)
    packed_train = pack_features(data=train_files.output, options={**COLUMNS, "bits": 4})
    packed_test = apply_fit(
        data=test_files.output, fit=packed_train.outputs["packed"], options={**COLUMNS, "max_clipped": 0.1}
    )
    return packed_test.outputs["manifest"]


if __name__ == "__main__":
    local.init(local.SubprocessRunner(use_venv=False), pipeline_root="out/kfp")
    print(pack_splits(train=os.path.abspath(sys.argv[1]), test=os.path.abspath(sys.argv[2])).output)
