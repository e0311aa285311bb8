"""The manual agrees with the code and the tests. Sphinx checks its links, and test_guide.py its commands."""

import re
import subprocess

import testtools

from tests.fullstack.guide_support import pages
from tools import reference

ROOT = reference.ROOT
_TEST_LINK = re.compile(r'\((?:\.\./)*(tests/\S+/test_\w+\.py)(?: "(\w+)")?\)')


def claims():
    """Each item of the guarantees, and of the README's reasons."""
    reasons = (ROOT / "README.md").read_text().partition("## Why choose it")[2].partition("\n## ")[0]
    for text in (reasons, (ROOT / "docs/reference/guarantees.md").read_text()):
        items = re.findall(r"(?m)^- .*(?:\n  .*)*", text)
        assert items
        yield from items


class ManualTest(testtools.TestCase):
    def test_the_generated_pages_are_current(self):
        for path, text in reference.pages().items():
            self.assertEqual(text, path.read_text(), "run python -m tools.reference")

    def test_each_claim_names_tests_that_exist(self):
        for claim in claims():
            self.assertTrue(links := _TEST_LINK.findall(claim), f"no test is named in: {claim}")
            for path, name in links:
                self.assertRegex((ROOT / path).read_text(), rf"\b{name}\(" if name else r"\btest_\w+", path)

    def test_the_guide_has_l3agents_commands_only_where_they_are_run(self):
        for page in pages.GUIDE.glob("*.md"):
            for block in re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text()):
                self.assertNotRegex(block, r"(?m)(^|\s)l3agent\s+[a-z]", page.name)
            self.assertNotEqual([], pages.steps(page.stem), page.name)

    def test_the_pages_that_the_code_names_exist(self):
        pattern, places = r"docs/[a-z/-]*\.md", ["l3agent", "lab", "tests", "tools", "etc"]
        named = subprocess.check_output(["grep", "-rhoI", pattern, *places], cwd=ROOT, text=True).split()
        self.assertEqual([], [page for page in set(named) if not (ROOT / page).exists()])

    def test_output_that_differs_from_a_page_is_noticed(self):
        shown = "ready\nROUTER    SYNCED\n7e2cfac9  1 s ago\n"
        self.assertEqual([], pages.differences(shown, "ready\nROUTER SYNCED\n0b5e1d7c 12 s ago"))
        self.assertEqual(["+ failed"], pages.differences(shown, f"{shown}failed"))
        self.assertEqual([], pages.differences("ready ...\n...", "ready now\nmore"))
        self.assertEqual(["- ready", "+ not ready"], pages.differences("ready\n...", "not ready"))
