"""Upload a Python project to a sandbox, run its tests, and download the result.

eval "$(berth env)"
pip install e2b
python examples/main_job.py
"""

from e2b import Sandbox

PROJECT: dict[str, str] = {
    "slug.py": """
import re

def slug(title):
    return "-".join(re.findall(r"[a-z0-9]+", title.lower()))
""",
    "test_slug.py": """
import unittest
from slug import slug

class SlugTest(unittest.TestCase):
    def test_words_are_joined(self):
        self.assertEqual(slug("Hello World"), "hello-world")

    def test_punctuation_is_dropped(self):
        self.assertEqual(slug("What? Yes!"), "what-yes")
""",
}


def main() -> None:
    with Sandbox.create() as sandbox:  # Leaving the block kills the sandbox.
        for name, source in PROJECT.items():
            sandbox.files.write(f"project/{name}", source)

        # A failing test makes this raise.
        sandbox.commands.run("python3 -m unittest -v 2> result.txt", cwd="project")

        print(sandbox.files.read("project/result.txt"), end="")


if __name__ == "__main__":
    main()
