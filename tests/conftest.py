import gc
import importlib.util
import itertools
import os
import tempfile

import pytest

from tests.loopback_hub import LoopbackHub

# Before any test imports JAX or huggingface_hub, which read these once. Slow tests need the Hub and its cache.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "1")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")

_scratch = tempfile.TemporaryDirectory(prefix="flax_clm-tests-")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _scratch.name)


_hub = LoopbackHub()


def pytest_configure(config):
    if config.option.markexpr == "not slow and not cuda":
        _hub.start()
        os.environ.update(HF_ENDPOINT=_hub.url, HF_HOME=_scratch.name, HF_HUB_DISABLE_XET="1", HF_HUB_OFFLINE="0")
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"):
            os.environ.pop(name, None)


@pytest.fixture
def hub(monkeypatch):
    """An empty Hub on loopback, which the real client talks to."""
    if _hub.url is None:
        pytest.skip("slow tests are selected, and they use the real Hub")
    from huggingface_hub.constants import ENDPOINT

    assert _hub.url == ENDPOINT, "huggingface_hub was imported before its address was set"
    monkeypatch.setattr("flax_clm.hub.repository.RETRY_SECONDS", (0.01, 0.01))
    _hub.reset()
    return _hub


# Triton exists only for Linux, and its interpreter needs PyTorch.
_NEED_TRITON = ["ops/test_triton.py", "test_compilers.py", "test_kernels.py"]
collect_ignore = [] if all(map(importlib.util.find_spec, ("triton", "torch"))) else _NEED_TRITON

_tests_run = itertools.count(1)


@pytest.fixture(autouse=True)
def _free_compiled_programs():
    """Each holds hundreds of memory maps, and Linux allows a process 65,530."""
    yield
    if next(_tests_run) % 20 == 0:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture
def interpreted_triton(monkeypatch):
    from tests.triton_without_a_gpu import interpret

    monkeypatch.setattr("flax_clm.ops.gpu.launch.triton_call", interpret)


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setattr("flax_clm.ops.gpu.not_installed", lambda: "jax-triton isn't installed")


@pytest.fixture
def cli(capsys):
    """Runs `flax-clm` in this process, and returns its exit status and what it printed."""
    from flax_clm.cli import main
    from tests.helpers import Outcome

    def run(*argv, command="train"):
        capsys.readouterr()
        status = main([command, *map(str, argv)])
        printed = capsys.readouterr()
        return Outcome(status, printed.out, printed.err)

    return run


@pytest.fixture
def text_file(tmp_path):
    from tests.helpers import sample_text

    path = tmp_path / "train.txt"
    path.write_text(sample_text(0, 400))
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def flags(text_file, out):
    """A run of 6 steps on a tiny model with dropout. Flags added after these take precedence."""
    from tests.helpers import TINY_GPT2, TOKENIZER

    return [
        *("--model_type", "gpt2", "--config_overrides", TINY_GPT2, "--tokenizer_name", TOKENIZER),
        *("--train_file", text_file, "--block_size", 16, "--output_dir", out, "--do_train"),
        *("--per_device_train_batch_size", 4, "--learning_rate", 1e-2, "--max_steps", 6),
        *("--save_steps", 2, "--logging_steps", 1),
    ]


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    from tests.helpers import TOKENIZER

    return AutoTokenizer.from_pretrained(TOKENIZER)


@pytest.fixture(scope="session")
def chat_tokenizer(tmp_path_factory):
    """The folder of a tokenizer whose template ends a reply with another token than its end token."""
    from transformers import AutoTokenizer

    from tests.helpers import CHATML, TOKENIZER

    tokenizer, folder = AutoTokenizer.from_pretrained(TOKENIZER), tmp_path_factory.mktemp("chat_tokenizer")
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    return folder
