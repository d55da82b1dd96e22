"""Serves prompts in a real vLLM: `python vllm_engine.py JOB OUT`, both JSON. It registers no back end itself."""

import json
import sys
from pathlib import Path

from fabench.models.loopback import keep_store_in_memory

keep_store_in_memory()  # on import, for the further process that vLLM may spawn


def main(job, out):
    from vllm import LLM, SamplingParams

    llm = LLM(**job["arguments"])
    prompts = [{"prompt_token_ids": tokens} for tokens in job["prompts"]]
    results = []
    # Asking for a prompt's log-probabilities turns the prefix cache off, so the second pass does not.
    for prompt_logprobs in (0, None):
        usual = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": 0}
        sampling = [SamplingParams(max_tokens=n, prompt_logprobs=prompt_logprobs, **usual) for n in job["new_tokens"]]
        for request in llm.generate(prompts, sampling, use_tqdm=False):
            answer = request.outputs[0]
            read = zip(request.prompt_token_ids[1:], (request.prompt_logprobs or [])[1:], strict=False)
            results.append(
                {
                    "tokens": [*request.prompt_token_ids, *answer.token_ids],
                    "prompt": [each[token].logprob for token, each in read],
                    "new": [each[token].logprob for token, each in zip(answer.token_ids, answer.logprobs, strict=True)],
                    "cached": request.num_cached_tokens,
                }
            )
    out.write_text(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
