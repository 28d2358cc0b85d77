from pytest_reeval.cli.main import COMMANDS
from pytest_reeval.common.errors import Code, WarningCode


def test_capabilities_lists_every_command_and_code(ask):
    data = ask("capabilities")[1]["data"]

    assert [command["name"] for command in data["commands"]] == list(COMMANDS)
    assert {row["code"] for row in data["exitCodes"]} == {0, 1, 2, 3, 130, 143}
    assert {row["code"]: row["retryable"] for row in data["errorCodes"]} == {
        code.name: code.retryable for code in Code
    }
    assert len(data["warningCodes"]) == len(WarningCode)
