"""Prints flags.md, the page of flags, from the argument classes."""

import re

from flax_clm.arguments import FLAGS
from flax_clm.arguments.command_line import ABOUT_FLAGS, placeholder, shows_default
from flax_clm.arguments.fields import takes_several


def flags_page() -> str:
    lines = ["# Flags", "", "<!-- Made from the argument classes by `python docs/make_flags.py`. -->", "", ABOUT_FLAGS]
    for field in FLAGS.values():
        if "heading" in field.metadata:
            lines += ["", f"## {field.metadata['heading']}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        usage = f"--{field.name} {placeholder(field)}{'...' * takes_several(field)}".strip().replace("|", r"\|")
        meaning = re.sub(r"--\w+", r"`\g<0>`", field.metadata["help"])
        lines.append(f"| `{usage}` | {field.default if shows_default(field) else ''} | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(flags_page())
