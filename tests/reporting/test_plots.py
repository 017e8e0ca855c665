import flax_clm
from tests.helpers import records


def test_runs_are_drawn_from_their_records(cli, flags, tmp_path, out):
    cli(*flags, "--do_eval", "--eval_steps", 3).ok()
    cli(out, "--output", tmp_path / "a.png", command="plot").ok()
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    named = out.rename(tmp_path / "$a_$")
    loss, rate, _ = flax_clm.plot(named, records(named)[:2], path=tmp_path / "b.svg").axes
    assert loss.lines[1].get_xydata().tolist() == [[r["step"], r["eval_loss"]] for r in records(named, "eval_loss")]
    assert [len(line.get_xdata()) for line in rate.lines] == [6, 2]
    cli(tmp_path, command="plot").refused("no records")
    cli(named, "--output", tmp_path / "a.docx", command="plot").refused("docx")
