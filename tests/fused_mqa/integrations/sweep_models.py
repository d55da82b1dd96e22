"""Every causal language model of the installed transformers, or those named, through `model_checks`.

Prints the table of docs/transformers.md, and exits 1 on a fault. Without a GPU, attention runs on the library's PyTorch
path, or with TRITON_INTERPRET=1 on the portable kernels.
"""

import argparse
import collections
import json
import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.fused_mqa.integrations import model_checks
from tests.fused_mqa.integrations.model_checks import CHECKS, FAULTS, check_model, first_line
from tests.fused_mqa.integrations.tiny_models import tiny_config

_COLUMNS = {
    "Our kernels": [model_checks.KERNELS],
    "Other code, with a warning": [model_checks.ELSEWHERE],
    "No attention": [model_checks.NO_ATTENTION],
    "Refused": [model_checks.REFUSED],
    "No reference": [model_checks.INAPPLICABLE],
    "Wrong or crashed": FAULTS,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--log", type=Path, help="a JSON line for each model; those that it has are not run again")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    lines = arguments.log.read_text().splitlines() if arguments.log and arguments.log.exists() else []
    results = {result["model"]: result for result in map(json.loads, lines)}
    for name in arguments.models:
        if name not in results:
            results[name] = _run(name)
            if arguments.log:
                with arguments.log.open("a") as log:
                    print(json.dumps(results[name]), file=log)
    return _report([results[name] for name in arguments.models])


def _run(name):
    try:
        outcomes = check_model(tiny_config(name), "cuda" if torch.cuda.is_available() else "cpu")
    except Exception as error:
        return {"model": name, "unbuilt": first_line(error)}
    return {"model": name, "checks": {check: outcome._asdict() for check, outcome in outcomes.items()}}


def _report(results):
    built, faults = [result for result in results if "checks" in result], 0
    for result in results:
        if "unbuilt" in result:
            print(f"{result['model']} cannot be built tiny: {result['unbuilt']}")
        for check, outcome in result.get("checks", {}).items():
            if outcome["kind"] in FAULTS:
                faults += 1
                print(f"FAULT in {result['model']}, {check}: {outcome}")
    print(f"\n{len(built)} of {len(results)} model types of transformers {transformers.__version__}\n")
    print(f"| | {' | '.join(_COLUMNS)} |\n|---|{'--:|' * len(_COLUMNS)}")
    for check in CHECKS:
        counts = collections.Counter(result["checks"][check]["kind"] for result in built)
        print(f"| {check} | {' | '.join(str(sum(counts[kind] for kind in kinds)) for kinds in _COLUMNS.values())} |")
    return int(faults > 0 or not built)


if __name__ == "__main__":
    sys.exit(main())
