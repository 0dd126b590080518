import logging
import sys

from unpause.runs.output import kept_in


def test_log_keeps_what_a_handler_sends_to_standard_output_and_lines_with_windows_ends(tmp_path, monkeypatch):
    logger, handler = logging.getLogger("talkative"), logging.StreamHandler(sys.stdout)
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(logger, "propagate", False)
    with kept_in(tmp_path / "launch.log", shown=True):
        logger.warning("from the handler")
        sys.stdout.write("a line\r\n")
        sys.stdout.write("\r50%")
    assert (tmp_path / "launch.log").read_text() == "from the handler\na line\n"
    assert handler.stream is sys.stdout
