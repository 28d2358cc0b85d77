import pytest

from pytest_reeval.provision.content.plugins import PluginFolder
from pytest_reeval.provision.content.prompts import prompts_of
from pytest_reeval.provision.content.tree import TreeEntry


@pytest.mark.parametrize(
    ("written", "placed"),
    [
        ("Run ${CLAUDE_PLUGIN_ROOT}/a.sh", "Run $HOME/.reeval/plugins/review/a.sh"),
        ("---\nmodel: opus\n---\nGo.", "---\n---\nGo."),
        (
            "---\nname: a\ndescription: |\n  One.\n\n  Two.\ntools: Read\n---\nGo.\n---\n",
            "---\ndescription: |\n  One.\n\n  Two.\n---\nGo.\n---\n",
        ),
        (
            "\ufeff---\r\ndescription: Café.\r\ntools: Read\r\n---\r\nGo.",
            "---\ndescription: Café.\r\n---\r\nGo.",
        ),
    ],
)
def test_a_prompt_keeps_its_description_and_its_text(written, placed):
    files = {
        "commands/git/push.md": TreeEntry(written.encode()),
        "commands/notes.txt": TreeEntry(b""),
    }
    plugin = PluginFolder("review", files, ("commands",), skills={}, servers={}, build=None)

    prompts = prompts_of(plugin, "commands")

    assert {name: item.read().decode() for name, item in prompts.items()} == {
        "review:git:push": placed
    }
