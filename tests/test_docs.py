import re
import subprocess
import sys

from tests.helpers import ROOT, checkpoint_steps, sample_text


def test_the_python_examples_run(tmp_path):
    (tmp_path / "stdlib.txt").write_text(sample_text(0, 20_000))
    program = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S))
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{program}"], cwd=tmp_path, check=True
    )
    assert (tmp_path / "mine" / "model" / "model.safetensors").exists()


def test_the_quick_start_runs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stdlib.txt").write_text(sample_text(0, 5000))
    assert "tokens/s" in cli(ROOT / "examples" / "quick_start.yaml", "--stop_steps", 2).ok().log
    assert checkpoint_steps(tmp_path / "out") == [2]
